//! Why a call failed.

use std::fmt::Display;

use nccl::cudarc::driver::DriverError;

/// The result of a call of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A communicator or CUDA has failed, or refused a call.
    #[error(transparent)]
    Nccl(#[from] nccl::Error),

    /// The ranks' arguments differ, or those of some rank are not valid. Every rank gets this error,
    /// and the communicator stays usable.
    #[error("{operation}: {problem}")]
    #[non_exhaustive]
    Usage {
        /// The call.
        operation: &'static str,
        /// What is wrong, and the remedy.
        problem: String,
    },

    /// burn could not compute a tensor, or give access to its elements.
    #[error("burn cannot provide a tensor: {reason}")]
    #[non_exhaustive]
    Tensor {
        /// burn's message.
        reason: String,
    },

    /// A data set, a metric or a checkpoint has failed in the learner. Every rank gets this error, and
    /// the communicator stays usable.
    #[error("the training failed on rank {rank}: {reason}")]
    #[non_exhaustive]
    Training {
        /// The lowest rank of the communicator on which it failed.
        rank: usize,
        /// burn's message.
        reason: String,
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

    pub(crate) fn tensor(reason: impl Display) -> Self {
        let reason = reason.to_string();
        Self::Tensor { reason }
    }

    /// A `From` would make `gpucomm-mesh` a part of this crate's API.
    pub(crate) fn from_mesh(operation: &'static str, error: gpucomm_mesh::Error) -> Self {
        match error {
            gpucomm_mesh::Error::Nccl(error) => Self::Nccl(error),
            other => {
                let problem = other.to_string();
                Self::Usage { operation, problem }
            }
        }
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Nccl(error.into())
    }
}
