//! Buffers that NCCL may use without staging copies.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use gpucomm_buffer::{Buffer, Region};
use nccl_sys::ncclResult_t;

use crate::comm::{Core, Entry, Registered, State};
use crate::ops::needs_shared;
use crate::{Communicator, Result};

/// A buffer that is registered with a communicator, and kept alive for it.
///
/// Dropping this never waits. The buffer stays registered for as long as the program has a handle to
/// it, so that all ranks agree whatever their timing. After that, the communicator's next
/// `synchronize`, `alloc` or `register` frees it, or its end does.
#[must_use = "the registration is retired when this is dropped"]
pub struct Registration {
    user: Arc<()>,
    core: Arc<Core>,
}

impl Communicator {
    /// Lets NCCL use `buffer` without staging copies, where the hardware allows. Needs NCCL 2.19.
    ///
    /// It is local, but ranks must agree on which buffers of an operation are registered.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`](crate::Error::Library) before NCCL 2.19, and
    /// [`Error::Usage`](crate::Error::Usage) unless `buffer` is reference-counted, as a
    /// [`Shared`](crate::Shared) is. See also the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Register once, and keep the registration for as long as the buffer is in use:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// let mut gradients = comm.alloc::<f32>(1 << 16)?;
    /// let registration = comm.register(&gradients)?;
    /// for _ in 0..10 {
    ///     comm.all_reduce_in_place(&mut gradients, nccl::Avg)?;
    /// }
    /// registration.deregister()?;
    /// # Ok(()) }
    /// ```
    #[doc(alias = "ncclCommRegister")]
    pub fn register(&self, buffer: &impl Buffer) -> Result<Registration> {
        let core = &self.core;
        let register = core.raw.library.ncclCommRegister()?;
        let region = self.region_of("register", buffer)?;
        core.free_unused_buffers();
        let (ptr, bytes) = (region.ptr(), region.num_bytes());
        let is_same = |it: &&Registered| {
            matches!(it.entry, Entry::Buffer(_))
                && (it.region.ptr(), it.region.num_bytes()) == (ptr, bytes)
        };
        let known = core
            .raw
            .registered
            .lock()
            .iter()
            .find(is_same)
            .map(|it| it.user.clone());
        let user = known.clone().unwrap_or_default();
        if known.is_none() && !region.is_empty() {
            let mut entry = std::ptr::null_mut();
            core.call("ncclCommRegister", &[State::Active], |raw| {
                // SAFETY: `raw` is locked, and the list below keeps the memory alive.
                let status = unsafe { register(raw, ptr as *mut c_void, bytes, &mut entry) };
                if status == ncclResult_t::ncclSuccess {
                    core.has_registered.store(true, Ordering::Relaxed);
                    core.raw.registered.lock().push(Registered::new(
                        Entry::Buffer(entry),
                        region,
                        &user,
                    ));
                }
                status
            })?;
        }
        Ok(Registration {
            user,
            core: core.clone(),
        })
    }

    /// The keep-alive of a buffer on this communicator's GPU.
    pub(crate) fn region_of(&self, name: &'static str, buffer: &impl Buffer) -> Result<Region> {
        self.core.check_ready(name)?;
        drop(buffer.lease(self.stream())?.tentative());
        buffer.region().ok_or_else(|| needs_shared(name))
    }
}

impl Registration {
    /// Waits for the communicator's operations, then deregisters the buffer. While a graph of the
    /// communicator exists, that is put off.
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](Communicator#common-errors).
    #[doc(alias = "ncclCommDeregister")]
    pub fn deregister(self) -> Result<()> {
        let (core, key) = (self.core.clone(), Arc::as_ptr(&self.user));
        drop(self);
        core.drain("deregister")?;
        core.deregister_buffers(|it| it.is_retired() && Arc::as_ptr(&it.user) == key)
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration").finish_non_exhaustive()
    }
}
