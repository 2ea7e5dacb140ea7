//! What can go wrong.

use std::io;
use std::time::Duration;

use cudarc::driver::DriverError;

use crate::{Unavailable, Version};

/// The result of a call to this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed, and what to do about it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The library was not found, or is too old for the call.
    #[error(transparent)]
    Library(#[from] gdrcopy_sys::Error),

    /// The library has no way to reach GPU memory on this machine.
    #[error("gdr_open failed: {why}. {}", without_gdrdrv(*version))]
    #[non_exhaustive]
    Open {
        /// What is wrong with the kernel module.
        why: Unavailable,
        /// The version of the library.
        version: Version,
    },

    /// The buffer is borrowed, so a mapping could outlive it.
    #[error(
        "only reference-counted memory can be mapped; get it from gdrcopy::alloc or from NVSHMEM, \
         or wrap it in Shared"
    )]
    NotShared,

    /// There is nothing to allocate or map.
    #[error("GDRCopy cannot map 0 bytes; use a buffer with at least one element")]
    Empty,

    /// The size in bytes is beyond the address space.
    #[error("{len} elements are more than any GPU holds; ask for fewer")]
    #[non_exhaustive]
    TooLarge {
        /// The number of elements asked for.
        len: usize,
    },

    /// The driver would not pin the memory.
    #[error(
        "gdr_pin_buffer failed for {bytes} bytes: {cause}. {}",
        pin_remedy(cause)
    )]
    #[non_exhaustive]
    Pin {
        /// The size of the pages.
        bytes: usize,
        /// What the library returned.
        cause: io::Error,
    },

    /// Another call of the library failed.
    #[error("{call} failed: {cause}; set GDRCOPY_ENABLE_LOGGING=1 to see the library's reason")]
    #[non_exhaustive]
    Call {
        /// The C function.
        call: &'static str,
        /// What it returned.
        cause: io::Error,
    },

    /// A copy or a flag does not lie within the mapping.
    #[error(transparent)]
    Buffer(#[from] gpucomm_buffer::Error),

    /// A flag did not get the value that was waited for.
    #[error(
        "the flag was still {last} after {waited:?}; check that the work that sets it was launched"
    )]
    #[non_exhaustive]
    Timeout {
        /// The time allowed.
        waited: Duration,
        /// The last value seen.
        last: u64,
    },

    /// The process is a child made by `fork`, which inherits no usable mapping.
    #[error("GDRCopy cannot be used after fork; start the child with exec")]
    Forked,

    /// The CUDA driver refused a call.
    #[error("CUDA failed: {0}")]
    Cuda(#[from] DriverError),
}

fn without_gdrdrv(version: Version) -> String {
    if version >= crate::connection::DMA_BUF_SINCE {
        "Its other way, DMA-BUF, needs a driver for CUDA 13.3 and a GPU that supports it".into()
    } else {
        format!(
            "Unlike this {version:#}, GDRCopy 2.6 can do without gdrdrv, given a driver for CUDA 13.3"
        )
    }
}

fn pin_remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::OutOfMemory => "The GPU's BAR1 is probably full; map less at a time",
        _ => {
            "Managed memory, and the pool memory that cudarc's streams allocate, cannot be pinned; \
             get the buffer from gdrcopy::alloc or from NVSHMEM"
        }
    }
}
