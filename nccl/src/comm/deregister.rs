//! Deregistering the buffers whose registrations have been dropped.

use std::sync::atomic::Ordering;

use nccl_sys::ncclResult_t;

use super::{Core, Entry, Registered, State};
use crate::Result;

impl Core {
    /// Deregisters the retired buffers, unless something may still be using them.
    pub(crate) fn release_buffers(&self) -> Result<()> {
        let is_due = |it: &Registered| it.is_retired() && matches!(it.entry, Entry::Buffer(_));
        if self.check_ready("deregister").is_err() || !self.raw.registered.lock().iter().any(is_due)
        {
            return Ok(());
        }
        let deregister = self.raw.library.ncclCommDeregister()?;
        let mut released = Vec::new();
        self.call("ncclCommDeregister", &[State::Active], |raw| {
            // Nothing can be submitted or captured between this check and the calls.
            if self.raw.graphs.load(Ordering::Acquire) > 0 || !self.streams.are_idle() {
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
