//! Giving back what queued GPU work may still use.

use std::mem;
use std::sync::Mutex;

use cudarc::driver::result;
use cudarc::driver::sys::CUmodule;
use gpucomm_bootstrap::backend::{self, Waited};
use gpucomm_buffer::Region;
use nvshmem_sys::Library;

use crate::Result;
use crate::error::check;
use crate::runtime::{Calls, Runtime, lock, pointer};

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
                    if is_registered {
                        let _calls = lock(calls);
                        let status = library.nvshmemx_cumodule_finalize()?(handle.cast());
                        check("nvshmemx_cumodule_finalize", status)?;
                    }
                    Ok(result::module::unload(handle)?)
                }
                Self::Buffer(ref region) => {
                    let _calls = lock(calls);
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

impl Releases {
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

impl Runtime {
    pub(crate) fn take_releases(&self) -> Releases {
        mem::take(&mut lock(&self.releases))
    }

    /// Releases something as a `Drop` must: never with a panic, not in the child of a fork, not
    /// after a failure, and without a long wait. A busy GPU leaves it to the next drain.
    pub(crate) fn release(&self, release: Release) {
        let mut due = Releases(vec![release]);
        if backend::forked() || std::thread::panicking() || self.bind().is_err() {
            return;
        }
        let context = self.context.clone();
        let drain = move || context.synchronize().is_ok();
        let is_first = lock(&self.releases).is_empty();
        if is_first
            && self.quiet_unfinished().is_ok()
            && let Waited::Done(true) = backend::wait_in_drop(drain, |drained| drained)
        {
            let _guard = self.world().channel.uninterruptible("a release");
            // SAFETY: `self` keeps the library running, `bind` succeeded, and the GPU has drained.
            unsafe { due.run(self.library, &self.calls) };
        } else {
            lock(&self.releases).0.append(&mut due.0);
        }
    }
}
