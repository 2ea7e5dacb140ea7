//! What can go wrong, and what to do about it.

use std::path::PathBuf;

use cudarc::driver::DriverError;
use gpucomm_buffer::DataType;
use gpucomm_kernel::backend::Error as KernelError;
use gpucomm_locate::Version;
use nccl_sys::ncclResult_t;

/// The result of a call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// After [`Job`](Error::Job), [`Nccl`](Error::Nccl) from an operation, or
/// [`Aborted`](Error::Aborted), the communicator is stopped and repeats that error. Errors about
/// arguments come before anything is submitted and leave it usable.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// NCCL cannot be found or loaded, or lacks the function.
    #[error(transparent)]
    Library(#[from] gpucomm_locate::Error),

    /// A rank failed, a deadline passed, ranks disagree, or there is no usable GPU.
    #[error(transparent)]
    Job(#[from] gpucomm_bootstrap::Error),

    /// A buffer cannot be used.
    #[error(transparent)]
    Buffer(#[from] gpucomm_buffer::Error),

    /// The CUDA driver refused a call.
    #[error("the CUDA driver failed: {0}")]
    Cuda(#[from] DriverError),

    /// NCCL returned an error.
    #[error("{call} failed: {message}; {}", remedy(*status))]
    #[non_exhaustive]
    Nccl {
        /// The C function.
        call: &'static str,
        /// Its result.
        status: ncclResult_t,
        /// NCCL's text for the result, and its last error.
        message: String,
    },

    /// The loaded NCCL is too old for a setting or an element type.
    #[error(
        "{what} needs NCCL {needed}, loaded {loaded} from {}; install a newer one with \
         `gpucomm install nccl`", path.display()
    )]
    #[non_exhaustive]
    TooOld {
        /// What was asked for.
        what: &'static str,
        /// The first release that has it.
        needed: Version,
        /// The release in use.
        loaded: Version,
        /// The file in use.
        path: PathBuf,
    },

    /// A buffer or a list has the wrong length.
    #[error("{operation}: {argument} has {found} elements; give it exactly {expected}")]
    #[non_exhaustive]
    Length {
        /// The operation.
        operation: &'static str,
        /// The argument at fault.
        argument: &'static str,
        /// The length that the other arguments call for.
        expected: usize,
        /// Its length.
        found: usize,
    },

    /// A buffer cannot be cut into one equal part for each rank.
    #[error("{operation}: {len} elements do not divide among {size} ranks; pad to a multiple")]
    #[non_exhaustive]
    Indivisible {
        /// The operation.
        operation: &'static str,
        /// The buffer's length.
        len: usize,
        /// The number of ranks.
        size: usize,
    },

    /// A rank is not in the communicator.
    #[error("{operation}: there is no rank {rank} among {size}; use one in 0..{size}")]
    #[non_exhaustive]
    Rank {
        /// The operation.
        operation: &'static str,
        /// The rank given.
        rank: usize,
        /// The number of ranks.
        size: usize,
    },

    /// Source and destination have different run-time types.
    #[error("{operation}: the source holds {src} and the destination {dst}; use one type")]
    #[non_exhaustive]
    TypeMismatch {
        /// The operation.
        operation: &'static str,
        /// The source's type.
        src: DataType,
        /// The destination's type.
        dst: DataType,
    },

    /// Source and destination overlap other than in NCCL's in-place layout.
    #[error(
        "{operation}: source and destination overlap; use separate buffers or the in-place form"
    )]
    #[non_exhaustive]
    Overlap {
        /// The operation.
        operation: &'static str,
    },

    /// Two ranks would use one GPU, which NCCL refuses.
    #[error(
        "rank {first} and rank {second} use the same GPU, which NCCL refuses; start at most one \
         rank for each GPU, or share one with `gpucomm run --share-gpu`"
    )]
    #[non_exhaustive]
    SharedGpu {
        /// The lower rank.
        first: usize,
        /// The higher rank.
        second: usize,
    },

    /// The ranks have loaded different releases of NCCL, which cannot work together.
    #[error(
        "rank 0 has loaded NCCL {} and rank {rank} NCCL {}; give every rank the same release, and \
         see `gpucomm find nccl` on each host",
        releases[0],
        releases[1]
    )]
    #[non_exhaustive]
    MixedReleases {
        /// The lowest rank whose release is not that of rank 0.
        rank: usize,
        /// The release of rank 0, and that of this rank.
        releases: [String; 2],
    },

    /// The call is not valid with these arguments or in this state.
    #[error("{operation}: {problem}")]
    #[non_exhaustive]
    Usage {
        /// The operation.
        operation: &'static str,
        /// What is wrong, and the remedy.
        problem: String,
    },

    /// Device code is missing, does not hold what was asked for, or does not suit the loaded NCCL.
    #[error("the device code {name} cannot be used: {problem}")]
    #[non_exhaustive]
    DeviceCode {
        /// The name of the code.
        name: &'static str,
        /// What is wrong, and the remedy.
        problem: String,
    },

    /// The communicator was aborted, revoked or finalized.
    #[error("the communicator was {how}; connect a new one to go on")]
    #[non_exhaustive]
    Aborted {
        /// What was done to it.
        how: &'static str,
    },

    /// The system would not start a thread.
    #[error("cannot start a thread: {reason}; raise the limit on processes (`ulimit -u`)")]
    #[non_exhaustive]
    Thread {
        /// The system's message.
        reason: String,
    },
}

impl From<Box<KernelError>> for Error {
    #[cold]
    fn from(error: Box<KernelError>) -> Self {
        match *error {
            error @ KernelError::WrongDevice(..) => Self::usage("a launch", error.to_string()),
            KernelError::Job(error) => error.into(),
            KernelError::Buffer(error) => error.into(),
            KernelError::Cuda(error) => error.into(),
            KernelError::Code(name, problem) => Self::DeviceCode { name, problem },
            KernelError::Launch(kernel, problem) => Self::usage(kernel, problem),
            KernelError::Library(error) => match error.downcast() {
                Ok(own) => *own,
                Err(other) => Self::usage("a launch", other.to_string()),
            },
        }
    }
}

/// A launch may involve both libraries, so these errors must keep their kind in the other's.
impl From<Error> for Box<KernelError> {
    #[cold]
    fn from(error: Error) -> Self {
        match error {
            Error::Job(error) => error.into(),
            Error::Cuda(error) => error.into(),
            error => Self::new(KernelError::Library(Box::new(error))),
        }
    }
}

impl Error {
    /// The rank of the job whose failure caused this error, where one is known.
    pub fn culprit(&self) -> Option<usize> {
        match self {
            Self::Job(error) => error.culprit(),
            _ => None,
        }
    }

    #[doc(hidden)]
    #[cold]
    pub fn usage(operation: &'static str, problem: impl Into<String>) -> Self {
        Self::Usage {
            operation,
            problem: problem.into(),
        }
    }
}

fn remedy(status: ncclResult_t) -> &'static str {
    match status {
        ncclResult_t::ncclRemoteError => "a peer has exited or the network broke, so read its log",
        ncclResult_t::ncclSystemError | ncclResult_t::ncclUnhandledCudaError => {
            "run `gpucomm doctor`, or set NCCL_DEBUG=INFO for details"
        }
        _ => "set NCCL_DEBUG=WARN for details",
    }
}

#[inline]
pub(crate) fn check_rank(operation: &'static str, rank: usize, size: usize) -> Result<usize> {
    if rank >= size {
        return Err(Error::Rank {
            operation,
            rank,
            size,
        });
    }
    Ok(rank)
}
