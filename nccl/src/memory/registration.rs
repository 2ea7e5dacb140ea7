//! Buffers that NCCL may use without staging copies.

use std::ffi::c_void;
use std::sync::Arc;

use gpucomm_bootstrap::backend;
use gpucomm_buffer::{Buffer, Region};

use crate::comm::{Entry, Registered, State};
use crate::ops::needs_shared;
use crate::{Communicator, Result};

/// A buffer that is registered with a communicator, and kept alive for it.
///
/// Dropping this never waits. The buffer is deregistered then if no operation or graph can be
/// using it, and otherwise at a later registration or when the communicator ends.
#[derive(Debug)]
#[must_use = "the buffer is deregistered when this is dropped"]
pub struct Registration {
    user: Option<Arc<()>>,
    comm: Communicator,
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
        core.release_buffers()?;
        let (mut raw_entry, user) = (std::ptr::null_mut(), Arc::new(()));
        if !region.is_empty() {
            let (ptr, bytes) = (region.ptr() as *mut c_void, region.num_bytes());
            core.call("ncclCommRegister", &[State::Active], |raw| {
                // SAFETY: `raw` is locked, and the list below keeps the memory alive.
                unsafe { register(raw, ptr, bytes, &mut raw_entry) }
            })?;
            let registered = Registered {
                entry: Entry::Buffer(raw_entry),
                region,
                user: user.clone(),
            };
            core.raw.registered.lock().push(registered);
        }
        Ok(Registration {
            user: Some(user),
            comm: self.clone(),
        })
    }

    /// The keep-alive of a buffer on this communicator's GPU.
    pub(crate) fn region_of(&self, name: &'static str, buffer: &impl Buffer) -> Result<Region> {
        self.core.check_ready(name)?;
        drop(buffer.lease(self.stream())?);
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
    pub fn deregister(mut self) -> Result<()> {
        self.user = None;
        self.comm.core.drain("deregister")?;
        self.comm.core.release_buffers()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.user = None;
        if !backend::forked()
            && let Err(error) = self.comm.core.release_buffers()
        {
            tracing::warn!(%error, "a buffer stays registered until its communicator ends");
        }
    }
}
