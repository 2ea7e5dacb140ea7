//! Raw bindings to the NVSHMEM host library, opened at run time.
//!
//! ```no_run
//! let nvshmem = nvshmem_sys::load()?;
//! println!("NVSHMEM {} from {}", nvshmem.version(), nvshmem.path().display());
//!
//! let mut id = nvshmem_sys::nvshmemx_uniqueid_t::new(nvshmem.version());
//! // SAFETY: `id` is initialized and valid for a write.
//! let status = unsafe { nvshmem.nvshmemx_get_uniqueid()?(&mut id) };
//! assert_eq!(status, 0);
//! # Ok::<(), nvshmem_sys::Error>(())
//! ```
//!
//! The items here are those of the newest supported release of NVSHMEM, on every machine. The
//! accessor of a function that the loaded release lacks returns an error.

mod initializers;
mod lifecycle;
#[cfg(feature = "link")]
pub mod linked;

#[allow(missing_docs, nonstandard_style)]
mod generated {
    use core::ffi::*;

    include!("generated/types.rs");
    include!("generated/functions.rs");
}

pub use generated::*;
pub use gpucomm_locate::{Error, Version};

gpucomm_locate::loader!("NVSHMEM");
