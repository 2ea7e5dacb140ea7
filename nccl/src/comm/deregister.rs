//! Deregistering the buffers whose registrations have been dropped.

use std::sync::atomic::Ordering;

use gpucomm_bootstrap::backend;
use nccl_sys::ncclResult_t;

use super::{Core, Entry, Registered, State};
use crate::Result;

impl Core {
    /// Deregisters the buffers that no operation can name any more, unless that would have to wait.
    ///
    /// Ranks must agree on which buffers of an operation are registered. For these it does not matter
    /// that each rank comes here at another time.
    pub(crate) fn free_unused_buffers(&self) {
        if !self.is_busy() {
            // They stay registered until the communicator ends.
            let _ = backend::unseen(|| self.deregister_buffers(Registered::is_unused));
        }
    }

    /// Deregisters the buffers that are wanted, unless an operation or a graph may be using them.
    pub(crate) fn deregister_buffers(&self, is_wanted: impl Fn(&Registered) -> bool) -> Result<()> {
        let is_due = |it: &Registered| matches!(it.entry, Entry::Buffer(_)) && is_wanted(it);
        if !self.raw.registered.lock().iter().any(is_due) || self.check_ready("deregister").is_err()
        {
            return Ok(());
        }
        let deregister = self.raw.library.ncclCommDeregister()?;
        let mut released = Vec::new();
        self.call("ncclCommDeregister", &[State::Active], |raw| {
            // Nothing can be submitted or captured between this check and the calls.
            if self.raw.graphs.load(Ordering::Acquire) > 0 || !self.channel.gpu().is_idle() {
                return ncclResult_t::ncclSuccess;
            }
            let mut registered = self.raw.registered.lock();
            while let Some(at) = registered.iter().position(is_due) {
                if let Entry::Buffer(entry) = registered[at].entry {
                    // SAFETY: `raw` is locked, and nothing uses the registration.
                    let status = unsafe { deregister(raw, entry) };
                    if status != ncclResult_t::ncclSuccess {
                        return status;
                    }
                }
                released.push(registered.remove(at));
            }
            ncclResult_t::ncclSuccess
        })
    }
}
