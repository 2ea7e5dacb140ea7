//! What can go wrong.

use std::ffi::c_int;
use std::ops::Range;

use cudarc::driver::DriverError;
use gpucomm_kernel::backend::Error as KernelError;

/// The result of an NVSHMEM operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation was refused or failed.
///
/// After an [`Error::Job`] the [`World`](crate::World) is unusable. An operation that is refused
/// for its arguments has done nothing, and the world stays usable.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The library is missing or too old, or does not fit the driver or the device code.
    #[error(transparent)]
    Library(#[from] gpucomm_locate::Error),

    /// There is no GPU, a rank failed, a deadline passed, or the process has forked.
    #[error(transparent)]
    Job(#[from] gpucomm_bootstrap::Error),

    /// A buffer cannot be used.
    #[error(transparent)]
    Buffer(gpucomm_buffer::Error),

    /// The CUDA driver refused a call.
    #[error("CUDA failed: {0}")]
    Cuda(#[from] DriverError),

    /// An NVSHMEM function returned an error.
    #[error("{call} failed with status {status}; run with NVSHMEM_DEBUG=INFO to see why")]
    #[non_exhaustive]
    Call {
        /// The C function.
        call: &'static str,
        /// What it returned.
        status: i32,
    },

    /// Another PE could not do its part of a collective step.
    #[error("rank {rank} failed: {message}")]
    #[non_exhaustive]
    Peer {
        /// Its rank in the job.
        rank: usize,
        /// Its own error.
        message: String,
    },

    /// An environment variable or an option has a value that NVSHMEM cannot work with.
    #[error("{name}={value} cannot be used: {problem}")]
    #[non_exhaustive]
    Setting {
        /// The environment variable, which may have been set through [`Options`](crate::Options).
        name: String,
        /// Its value.
        value: String,
        /// What is wrong, and the remedy.
        problem: String,
    },

    /// The plugin or the launcher that a bootstrap needs is not there.
    #[error("NVSHMEM's bootstrap plugin {plugin} cannot be used: {problem}")]
    #[non_exhaustive]
    Bootstrap {
        /// The plugin's file.
        plugin: String,
        /// What is wrong, and the remedy.
        problem: String,
    },

    /// NVSHMEM is already running in this process, or an earlier start or job has failed.
    #[error(
        "NVSHMEM is already running in this process, or has failed and cannot restart; clone the \
         existing World, or drop it and all its buffers, teams and modules first"
    )]
    AlreadyInitialized,

    /// Initialization reported success, but NVSHMEM has no working GPU.
    #[error(
        "NVSHMEM did not finish initializing (nvshmemx_init_status is {status}, 2 or more is \
         needed); run `gpucomm doctor`, and run with NVSHMEM_DEBUG=INFO to see why"
    )]
    #[non_exhaustive]
    NotInitialized {
        /// What `nvshmemx_init_status` returned.
        status: i32,
    },

    /// NVSHMEM numbers this process differently than the launcher does.
    #[error(
        "NVSHMEM says PE {pe} of {n_pes}, but the launcher says rank {rank} of {size}; the chosen \
         bootstrap does not fit this launcher, so use Bootstrap::UniqueId"
    )]
    #[non_exhaustive]
    WrongIdentity {
        /// NVSHMEM's number for this process.
        pe: i32,
        /// NVSHMEM's count.
        n_pes: i32,
        /// The launcher's number.
        rank: usize,
        /// The launcher's count.
        size: usize,
    },

    /// PEs share a GPU without MPS, where NVSHMEM would end the process for this operation.
    #[error(
        "{operation} is unavailable because PEs share a GPU without MPS; give each PE its own \
         GPU, or start them with `gpucomm run --share-gpu`"
    )]
    #[non_exhaustive]
    NeedsMps {
        /// The operation.
        operation: &'static str,
    },

    /// PEs gave different arguments to an allocation or a split. All of them get this error.
    #[error(
        "{operation}: rank {rank} asked for {theirs}, but rank {other} for {expected}; every PE \
         must ask for the same"
    )]
    #[non_exhaustive]
    Mismatch {
        /// The operation.
        operation: &'static str,
        /// The first rank that differs from the majority.
        rank: usize,
        /// What it asked for.
        theirs: String,
        /// A rank of the majority.
        other: usize,
        /// What the majority asked for.
        expected: String,
    },

    /// The symmetric heap may not grow that far. All PEs get this error.
    #[error(
        "{bytes} bytes do not fit the symmetric heap, which is limited to {limit} and has {used} \
         in use; drop buffers on all PEs, or raise {setting}"
    )]
    #[non_exhaustive]
    HeapFull {
        /// The size asked for.
        bytes: u64,
        /// The bytes in use.
        used: u64,
        /// The largest size of the heap.
        limit: u64,
        /// What sets that limit.
        setting: &'static str,
    },

    /// A PE's GPU lacks the memory for an allocation. All PEs get this error.
    #[error(
        "rank {rank} has {free} bytes of GPU memory free, and the symmetric heap must grow by \
         {growth} to hold {bytes} more; free some, or lower NVSHMEM_CUMEM_GRANULARITY"
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The rank with the least memory.
        rank: usize,
        /// The size asked for.
        bytes: u64,
        /// That size, rounded up to the steps in which the heap grows.
        growth: u64,
        /// The rank's share of its GPU's free memory.
        free: u64,
    },

    /// NVSHMEM gave no memory, though the heap and the GPU seemed to have room.
    #[error(
        "NVSHMEM could not allocate {bytes} bytes; another process may have taken the GPU's \
         memory, and NVSHMEM_DEBUG=WARN makes the library say why"
    )]
    #[non_exhaustive]
    NoBlock {
        /// The size asked for.
        bytes: u64,
    },

    /// NVSHMEM has no room for another team. All members of the parent get this error.
    #[error(
        "NVSHMEM has room for {limit} split teams at a time; drop one on all its members, or raise \
         NVSHMEM_MAX_TEAMS by {slots} for each further team"
    )]
    #[non_exhaustive]
    TooManyTeams {
        /// How many can exist at once.
        limit: usize,
        /// The slots of NVSHMEM's table that each such team takes.
        slots: u64,
    },

    /// A PE number is outside the world or the team.
    #[error("there is no PE {pe} among {n_pes}; use one within 0..{n_pes}")]
    #[non_exhaustive]
    NoSuchPe {
        /// The number given.
        pe: usize,
        /// How many PEs there are.
        n_pes: usize,
    },

    /// A range or an index does not lie within a buffer.
    #[error("{start}..{end} does not fit a buffer of {len} elements; stay within 0..{len}")]
    #[non_exhaustive]
    OutOfRange {
        /// The first element asked for.
        start: usize,
        /// The element after the last one asked for.
        end: usize,
        /// The buffer's length.
        len: usize,
    },

    /// A buffer does not have the length that the operation needs.
    #[error(
        "{operation}: the {buffer} has {found} elements and must have {expected}; pass a slice of \
         that length"
    )]
    #[non_exhaustive]
    Length {
        /// The operation.
        operation: &'static str,
        /// Which of its buffers.
        buffer: &'static str,
        /// The length needed.
        expected: usize,
        /// The length given.
        found: usize,
    },

    /// Source and destination share memory.
    #[error("{operation}: the source and the destination overlap; use separate buffers")]
    #[non_exhaustive]
    Overlap {
        /// The operation.
        operation: &'static str,
    },

    /// An alignment, a stride or a size that NVSHMEM cannot work with.
    #[error("{operation}: {problem}")]
    #[non_exhaustive]
    InvalidArgument {
        /// The operation.
        operation: &'static str,
        /// What is wrong, and what would do.
        problem: String,
    },

    /// The stream belongs to another CUDA context than the world.
    #[error(
        "the stream belongs to a context on GPU {stream}, and NVSHMEM runs in another on GPU \
         {world}; create the stream from World::context"
    )]
    #[non_exhaustive]
    WrongDevice {
        /// The ordinal of the stream's GPU.
        stream: usize,
        /// The ordinal of the world's GPU.
        world: usize,
    },

    /// A stream is being captured into a CUDA graph, and the call cannot be a part of that.
    #[error(
        "a stream is being captured in a graph, which cannot hold this call; make it before the \
         capture begins or after it has ended"
    )]
    Capturing,

    /// The operation works only for PEs whose memory is mapped into this one.
    #[error("{operation} cannot reach PE {pe} over a network; transfer a contiguous range")]
    #[non_exhaustive]
    NotMapped {
        /// The operation.
        operation: &'static str,
        /// The PE.
        pe: usize,
    },

    /// A transfer over a network was given local memory that the transport does not know.
    #[error(
        "{operation}: PE {pe} is reached over a network, so the local buffer must be symmetric or \
         registered with World::register"
    )]
    #[non_exhaustive]
    Unregistered {
        /// The operation.
        operation: &'static str,
        /// The PE.
        pe: usize,
    },

    /// Device code is missing, or does not hold what was asked for.
    #[error("the device code {name} cannot be used: {problem}")]
    #[non_exhaustive]
    DeviceCode {
        /// The name of the code.
        name: &'static str,
        /// What is wrong, and the remedy.
        problem: String,
    },
}

impl From<gpucomm_buffer::Error> for Error {
    #[cold]
    fn from(error: gpucomm_buffer::Error) -> Self {
        use gpucomm_buffer::Error::{Capturing, Cuda, OutOfRange};
        match error {
            OutOfRange {
                start, end, len, ..
            } => Self::OutOfRange { start, end, len },
            Capturing => Self::Capturing,
            Cuda(error) => Self::Cuda(error),
            error => Self::Buffer(error),
        }
    }
}

impl From<Box<KernelError>> for Error {
    #[cold]
    fn from(error: Box<KernelError>) -> Self {
        match *error {
            KernelError::WrongDevice(stream, world) => Self::WrongDevice { stream, world },
            KernelError::Job(error) => error.into(),
            KernelError::Buffer(error) => error.into(),
            KernelError::Cuda(error) => error.into(),
            KernelError::Code(name, problem) => Self::DeviceCode { name, problem },
            KernelError::Launch(kernel, problem) => Self::invalid(kernel, problem),
            KernelError::Library(error) => match error.downcast() {
                Ok(own) => *own,
                Err(other) => Self::invalid("a launch", other.to_string()),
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
    /// The rank at fault, where the error names one.
    pub fn culprit(&self) -> Option<usize> {
        match self {
            Self::Job(error) => error.culprit(),
            Self::Peer { rank, .. }
            | Self::Mismatch { rank, .. }
            | Self::OutOfMemory { rank, .. } => Some(*rank),
            _ => None,
        }
    }

    #[cold]
    pub(crate) fn invalid(operation: &'static str, problem: impl Into<String>) -> Self {
        let problem = problem.into();
        Self::InvalidArgument { operation, problem }
    }

    pub(crate) fn setting(name: &str, value: &str, problem: impl Into<String>) -> Self {
        let (name, value, problem) = (name.to_owned(), value.to_owned(), problem.into());
        Self::Setting {
            name,
            value,
            problem,
        }
    }
}

/// The one place where NVSHMEM's statuses become errors.
#[inline]
pub(crate) fn check(call: &'static str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::Call { call, status }),
    }
}

#[inline]
pub(crate) fn check_len(
    operation: &'static str,
    buffer: &'static str,
    expected: usize,
    found: usize,
) -> Result<()> {
    if expected == found {
        return Ok(());
    }
    Err(Error::Length {
        operation,
        buffer,
        expected,
        found,
    })
}

/// Checks a PE number and gives it as C takes it.
#[inline]
pub(crate) fn check_pe(pe: usize, n_pes: usize) -> Result<c_int> {
    match c_int::try_from(pe) {
        Ok(number) if pe < n_pes => Ok(number),
        _ => Err(Error::NoSuchPe { pe, n_pes }),
    }
}

#[inline]
pub(crate) fn check_disjoint(
    operation: &'static str,
    a: &Range<u64>,
    b: &Range<u64>,
) -> Result<()> {
    if a.start.max(b.start) < a.end.min(b.end) {
        return Err(Error::Overlap { operation });
    }
    Ok(())
}
