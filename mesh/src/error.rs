//! Why a call failed.

use cudarc::driver::DriverError;

/// The result of a call of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A communicator or CUDA has failed, or refused a call.
    #[error(transparent)]
    Nccl(#[from] nccl::Error),

    /// A mesh's shape does not fit its ranks, or differs between them.
    #[error("the mesh [{shape}] cannot be made of {ranks} ranks: {problem}")]
    #[non_exhaustive]
    Shape {
        /// The shape that was asked for.
        shape: String,
        /// The number of ranks.
        ranks: usize,
        /// What is wrong, and the remedy.
        problem: String,
    },

    /// The call is not valid with these arguments, on this rank or on another.
    #[error("{operation}: {problem}")]
    #[non_exhaustive]
    Usage {
        /// The call.
        operation: &'static str,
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

    pub(crate) fn usage(operation: &'static str, problem: impl Into<String>) -> Self {
        let problem = problem.into();
        Self::Usage { operation, problem }
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Nccl(error.into())
    }
}

impl From<gpucomm_buffer::Error> for Error {
    fn from(error: gpucomm_buffer::Error) -> Self {
        Self::Nccl(error.into())
    }
}

impl<B> From<nccl::WorkError<B>> for Error {
    fn from(error: nccl::WorkError<B>) -> Self {
        Self::Nccl(error.into())
    }
}
