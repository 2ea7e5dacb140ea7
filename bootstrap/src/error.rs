//! What can go wrong in a job.

use std::{io, sync::Arc, time::Duration};

use cudarc::driver::DriverError;

use crate::ranks::Ranks;

/// The result of a call on a job.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a job could not start or go on.
///
/// Ranks are those of the [`Job`](crate::Job), also when the error comes from a part of it.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A variable or a builder value is missing or makes no sense.
    #[error("{name}: {problem}")]
    #[non_exhaustive]
    Setting {
        /// The variable or the builder method.
        name: &'static str,
        /// What was found, and what is expected.
        problem: String,
    },

    /// The launcher's own channel did not work.
    #[error("cannot reach the other ranks through {channel}: {problem}")]
    #[non_exhaustive]
    Launcher {
        /// PMI, PMIx or torchrun's store.
        channel: &'static str,
        /// What happened, and what to do.
        problem: String,
    },

    /// Not every rank arrived in time.
    #[error(
        "rendezvous at {address} timed out after {after:.1?}: {} did not arrive{detail}. \
         Check that every rank starts and can reach that address, or raise GPUCOMM_TIMEOUT",
        Ranks(.missing)
    )]
    #[non_exhaustive]
    Rendezvous {
        /// The ranks that were not heard from.
        missing: Vec<usize>,
        /// Where this rank listened or called.
        address: String,
        /// How long it waited.
        after: Duration,
        /// What the attempts ended with.
        detail: String,
    },

    /// Rank 0 did not admit this process.
    #[error("rank 0 at {address} refused this process: {reason}")]
    #[non_exhaustive]
    Refused {
        /// Where rank 0 listens.
        address: String,
        /// Its reason.
        reason: String,
    },

    /// A rank died, panicked, reported an error or left with work outstanding.
    #[error("rank {rank} {reason}")]
    #[non_exhaustive]
    RankFailed {
        /// The rank at fault.
        rank: usize,
        /// What became of it.
        reason: String,
    },

    /// Ranks made different calls where they must make the same.
    #[error("operation {operation}: {detail}")]
    #[non_exhaustive]
    Mismatch {
        /// The operation's number on its communicator, from 1.
        operation: u64,
        /// A rank that differs from the majority or, in a tie, from the lowest rank.
        rank: usize,
        /// Who called what.
        detail: String,
    },

    /// A wait reached its deadline.
    #[error("{what} timed out after {after:.1?}: {report}")]
    #[non_exhaustive]
    Timeout {
        /// What was waited for.
        what: String,
        /// The time allowed.
        after: Duration,
        /// The ranks that hold the others up, the likeliest cause first.
        behind: Vec<usize>,
        /// Who is behind, and the last operations of each rank.
        report: String,
    },

    /// The survivors of a failure went on without this rank.
    #[error("the other ranks gave up on rank {rank} and went on without it")]
    #[non_exhaustive]
    Excluded {
        /// This rank.
        rank: usize,
    },

    /// Too few ranks remain to be sure that no others have gone on as the job.
    #[error(
        "of {size} ranks, only {} asked to go on. That is no majority, and the others are not known \
         to have died, so they may have gone on elsewhere",
        Ranks(.survivors)
    )]
    #[non_exhaustive]
    Minority {
        /// The ranks that are in touch with this one and have asked to go on.
        survivors: Vec<usize>,
        /// The number of ranks in the job that failed.
        size: usize,
    },

    /// A rank argument is not in the job or the communicator.
    #[error("there is no rank {rank} among {size} ranks")]
    #[non_exhaustive]
    NoSuchRank {
        /// The argument.
        rank: usize,
        /// The number of ranks.
        size: usize,
    },

    /// Values are too large for the control connection. The job stays usable.
    #[error(
        "{bytes} bytes exceed the control connection's limit of {limit}; \
         send bulk data through NCCL or NVSHMEM"
    )]
    #[non_exhaustive]
    TooLarge {
        /// The size of one rank's value, or of all together.
        bytes: usize,
        /// The limit that it exceeds.
        limit: usize,
    },

    /// The call needs a control connection, and the communicator was made without one.
    #[error("{what} needs a communicator that was made from a Job, not from a unique id")]
    #[non_exhaustive]
    Detached {
        /// The call.
        what: &'static str,
    },

    /// The call was made in the child of a `fork`.
    #[error(
        "this process was forked from a rank, and neither CUDA nor the job survives a fork; \
         start workers with exec (std::process::Command), or fork before joining the job"
    )]
    Forked,

    /// The CUDA driver library is not installed.
    #[error(
        "the NVIDIA driver (libcuda.so.1) was not found; install it, start the container with \
         `--gpus all`, or run without a GPU under `gpucomm run --simulate`"
    )]
    NoDriver,

    /// The driver shows no GPU.
    #[error("no GPU is visible: {hint}")]
    #[non_exhaustive]
    NoGpu {
        /// The likely cause, and what to do.
        hint: String,
    },

    /// A CUDA driver call failed.
    #[error("{call} failed with {:?}; `gpucomm doctor` checks the driver", .error.0)]
    #[non_exhaustive]
    Cuda {
        /// The call.
        call: &'static str,
        /// Its status.
        error: DriverError,
    },

    /// The operating system refused something.
    #[error("cannot {action}: {error}")]
    #[non_exhaustive]
    Io {
        /// What was tried.
        action: String,
        /// The system's answer.
        error: Arc<io::Error>,
    },
}

impl Error {
    /// The rank that caused this error, where one is known.
    pub fn culprit(&self) -> Option<usize> {
        match self {
            Self::RankFailed { rank, .. } | Self::Mismatch { rank, .. } => Some(*rank),
            Self::Timeout { behind: ranks, .. } | Self::Rendezvous { missing: ranks, .. } => {
                ranks.first().copied()
            }
            _ => None,
        }
    }

    pub(crate) fn setting(name: &'static str, problem: impl Into<String>) -> Self {
        Self::Setting {
            name,
            problem: problem.into(),
        }
    }

    /// For `map_err`; `action` completes "cannot …".
    pub(crate) fn io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |error| Self::Io {
            action: action.into(),
            error: Arc::new(error),
        }
    }
}
