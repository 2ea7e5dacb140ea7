//! Why a call failed.

use std::path::{Path, PathBuf};

/// The result of a call of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// It converts to candle's error and back with nothing lost. So `Error::from` finds the
/// [culprit](Self::culprit) in an error that has come through a model's `forward`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A communicator or CUDA has failed, or refused a call.
    #[error(transparent)]
    Nccl(#[from] nccl::Error),

    /// An operation of candle's has failed.
    #[error(transparent)]
    Candle(candle_core::Error),

    /// A file cannot be read or written, or does not hold what is needed.
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        problem: String,
    },

    /// The call is not valid with these arguments, or has failed on another rank.
    #[error("{problem}")]
    #[non_exhaustive]
    Usage {
        /// What is wrong, and the remedy.
        problem: String,
    },
}

impl Error {
    /// The rank of the job whose failure caused this error, where one is known.
    pub fn culprit(&self) -> Option<usize> {
        match self {
            Self::Nccl(error) => error.culprit(),
            _ => None,
        }
    }

    pub(crate) fn usage(problem: impl ToString) -> Self {
        let problem = problem.to_string();
        Self::Usage { problem }
    }

    pub(crate) fn file(path: &Path, problem: impl ToString) -> Self {
        let (path, problem) = (path.to_owned(), problem.to_string());
        Self::File { path, problem }
    }
}

impl From<nccl::cudarc::driver::DriverError> for Error {
    fn from(error: nccl::cudarc::driver::DriverError) -> Self {
        Self::Nccl(error.into())
    }
}

impl From<gpucomm_mesh::Error> for Error {
    fn from(error: gpucomm_mesh::Error) -> Self {
        match error {
            gpucomm_mesh::Error::Nccl(error) => Self::Nccl(error),
            other => Self::usage(other),
        }
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        match error {
            candle_core::Error::Cuda(inner) => match inner.downcast() {
                Ok(ours) => *ours,
                Err(inner) => Self::Candle(candle_core::Error::Cuda(inner)),
            },
            other => Self::Candle(other),
        }
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(error) => error,
            // No other variant keeps both an error's type and its message.
            ours => Self::Cuda(Box::new(ours)),
        }
    }
}
