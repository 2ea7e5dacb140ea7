//! A new C communicator that no handle owns yet.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use gpucomm_bootstrap::backend::{self, Channel};
use nccl_sys::{Library, ncclComm_t, ncclResult_t};

use super::sharing::Sharing;
use super::thread::spawn;
use super::{Communicator, Core, OpStream, RawComm, Stop};
use crate::library::{Status, status_of};
use crate::{Config, Result};

/// A new C communicator. It is aborted unless a handle claims it.
pub(crate) struct Unclaimed {
    raw: Arc<RawComm>,
    is_claimed: bool,
}

impl Unclaimed {
    /// # Safety
    ///
    /// `raw` is a communicator that nothing else owns.
    pub(crate) unsafe fn new(library: &'static Library, raw: ncclComm_t) -> Self {
        Self {
            // SAFETY: the caller hands it over.
            raw: unsafe { RawComm::new(library, raw, true) },
            is_claimed: false,
        }
    }

    /// # Safety
    ///
    /// Before it returns, `init` leaves null or a new communicator where its argument points.
    pub(crate) unsafe fn make(
        library: &'static Library,
        name: &'static str,
        init: impl FnOnce(*mut ncclComm_t) -> ncclResult_t,
    ) -> Result<Self> {
        // Leaked, since a non-blocking constructor may write the result again from its thread.
        let out = Box::into_raw(Box::new(std::ptr::null_mut()));
        let status = init(out);
        let first = status_of(library, name, status)?;
        // SAFETY: `out` is live, and holds a communicator since the call was accepted.
        let made = unsafe { Self::new(library, out.read_volatile()) };
        made.poll_until_done(name, first == Status::InProgress, || Ok(()))?;
        // SAFETY: NCCL has finished with it.
        drop(unsafe { Box::from_raw(out) });
        Ok(made)
    }

    /// Waits until it is ready, which a non-blocking constructor's success does not promise.
    pub(crate) fn poll_until_done(
        &self,
        name: &'static str,
        is_nonblocking: bool,
        give_up: impl Fn() -> Result<()>,
    ) -> Result<()> {
        self.raw
            .is_nonblocking
            .store(is_nonblocking, Ordering::Relaxed);
        // SAFETY: nothing else has the communicator yet.
        unsafe { self.raw.poll_from(name, self.raw.poll(name)?, give_up) }
    }

    pub(crate) fn rank_and_size(&self) -> Result<(usize, usize)> {
        // SAFETY: nothing else has the communicator yet.
        unsafe { self.raw.rank_and_size() }
    }

    /// Without `sharing` from a parent, it follows from `config`.
    pub(crate) fn claim(
        mut self,
        channel: Channel,
        op_stream: OpStream,
        members: Option<Vec<usize>>,
        config: Config,
        sharing: Option<Sharing>,
    ) -> Result<Communicator> {
        let context = op_stream.stream.context();
        let sharing = sharing.unwrap_or_else(|| Sharing::new(&config, context.ordinal()));
        let core = Core::new(self.raw.clone(), channel, context, members, config, sharing)?;
        self.is_claimed = true;
        Ok(Communicator::new(core, op_stream))
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        let raw = self.raw.clone();
        if !self.is_claimed
            && !backend::forked()
            && spawn(move || raw.stop(Stop::Everything)).is_ok()
        {
            self.raw.await_stop(Stop::Everything);
        }
    }
}
