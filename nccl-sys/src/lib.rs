//! Raw bindings to NCCL, opened at run time.
//!
//! ```no_run
//! let nccl = nccl_sys::load()?;
//! println!("NCCL {} from {}", nccl.version(), nccl.path().display());
//!
//! let mut id = nccl_sys::ncclUniqueId { internal: [0; 128] };
//! // SAFETY: `id` is valid for a write.
//! let status = unsafe { nccl.ncclGetUniqueId()?(&mut id) };
//! assert_eq!(status, nccl_sys::ncclResult_t::ncclSuccess);
//! # Ok::<(), nccl_sys::Error>(())
//! ```
//!
//! The items here are those of the newest supported release of NCCL, on every machine. The
//! accessor of a function that the loaded release lacks returns an error.

mod initializers;

#[allow(missing_docs, missing_debug_implementations, nonstandard_style)]
mod generated {
    use core::ffi::*;

    include!("generated/types.rs");
    include!("generated/functions.rs");
}

pub use generated::*;
pub use gpucomm_locate::{Error, Version};
pub use initializers::NCCL_CONFIG_UNDEF_INT;

gpucomm_locate::loader!("NCCL");
