//! Raw bindings to GDRCopy, opened at run time.
//!
//! ```no_run
//! let gdrcopy = gdrcopy_sys::load()?;
//! // SAFETY: `gdr_open` has no preconditions, and its handle is closed once.
//! unsafe {
//!     let handle = gdrcopy.gdr_open()?();
//!     assert!(!handle.is_null(), "is gdrdrv loaded?");
//!     gdrcopy.gdr_close()?(handle);
//! }
//! # Ok::<(), gdrcopy_sys::Error>(())
//! ```
//!
//! The items here are those of the newest supported release of GDRCopy, on every machine. The
//! accessor of a function that the loaded release lacks returns an error.

#[allow(nonstandard_style)]
mod declarations {
    use core::ffi::*;

    include!("declarations/types.rs");
    include!("declarations/functions.rs");
}

pub use declarations::*;
pub use gpucomm_locate::{Error, Version};

gpucomm_locate::loader!("GDRCopy");
