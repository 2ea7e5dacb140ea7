//! Giving back what queued GPU work may still use.

use std::mem;

use cudarc::driver::result;
use cudarc::driver::sys::CUmodule;
use gpucomm_buffer::Region;
use nvshmem_sys::Library;
use parking_lot::Mutex;

use super::Calls;
use crate::Result;
use crate::error::check;
use crate::ffi::pointer;

/// Something whose last handle has gone.
#[derive(Debug)]
pub(crate) enum Release {
    Module {
        handle: CUmodule,
        is_registered: bool,
    },
    /// A registered buffer.
    Buffer(Region),
}

// SAFETY: the driver lets any thread unload a module once its context is current.
unsafe impl Send for Release {}

impl Release {
    /// # Safety
    ///
    /// As for [`Releases::run`], and at most once.
    unsafe fn run(&self, library: &Library, calls: &Mutex<Calls>) -> Result<()> {
        // SAFETY: the caller vouches that nothing uses it, and that the library may be called.
        unsafe {
            match *self {
                Self::Module {
                    handle,
                    is_registered,
                } => {
                    // Up to 2.9, NVSHMEM keeps no record of a module.
                    if is_registered && let Ok(finalize) = library.nvshmemx_cumodule_finalize() {
                        let _calls = calls.lock();
                        check("nvshmemx_cumodule_finalize", finalize(handle.cast()))?;
                    }
                    Ok(result::module::unload(handle)?)
                }
                Self::Buffer(ref region) => {
                    let _calls = calls.lock();
                    let status = library.nvshmemx_buffer_unregister()?(pointer(region.ptr()));
                    check("nvshmemx_buffer_unregister", status)
                }
            }
        }
    }
}

/// The releases that wait for the GPU to drain. Dropping this leaks them.
#[derive(Debug, Default)]
pub(crate) struct Releases(Vec<Release>);

impl From<Release> for Releases {
    fn from(release: Release) -> Self {
        Self(vec![release])
    }
}

impl Releases {
    pub fn append(&mut self, mut others: Self) {
        self.0.append(&mut others.0);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// # Safety
    ///
    /// The library is running, `calls` is its lock, its context is current, and the GPU has drained
    /// since these were retired.
    pub unsafe fn run(mut self, library: &Library, calls: &Mutex<Calls>) {
        for release in self.0.drain(..) {
            // SAFETY: the caller's promises are the same, and each is drained once.
            if let Err(error) = unsafe { release.run(library, calls) } {
                tracing::warn!(%error, ?release, "leaking what could not be released");
                mem::forget(release);
            }
        }
    }
}

impl Drop for Releases {
    fn drop(&mut self) {
        self.0.drain(..).for_each(mem::forget);
    }
}
