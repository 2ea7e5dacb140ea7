//! The end of a communicator.

use std::sync::Arc;

use gpucomm_bootstrap::backend::{self, Ending, Waited};

use crate::handle::Handle;
use crate::native::{Stop, lock, spawn};
use crate::{Error, Result};

/// Shared by the user's handles. The last of them closes the communicator.
pub(crate) struct Closer(Arc<Handle>);

impl Closer {
    pub(crate) fn new(handle: &Arc<Handle>) -> Arc<Self> {
        Arc::new(Self(handle.clone()))
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        let handle = &self.0;
        if backend::forked() {
            // Dropping it would call CUDA, which a child must not.
            std::mem::forget(handle.clone());
        } else if std::thread::panicking() {
            handle.channel.leave();
            let reason = Error::Aborted { how: "aborted" };
            handle.native.stop(reason, Stop::Everything);
        } else if handle.native.is_freed() {
            // `finalize` or `abort` has run.
        } else if handle.native.check().is_err() {
            // The user has had this error, or has no use for it.
            let _ = handle.close();
        } else if !handle.prepare_background_close() {
            handle.close_and_log();
        } else {
            let closing = handle.clone();
            let close = move || closing.close_and_log();
            if let Waited::Late(closing) = backend::wait_in_drop(close, |ending| ending) {
                tracing::info!(
                    rank = handle.rank,
                    "an NCCL communicator closes in the background"
                );
                let finish = || closing.join().unwrap_or(Ending::Unfinished);
                handle.channel.finish_at_exit(finish);
            }
        }
    }
}

impl Handle {
    /// Lets the operations finish and frees the communicator. If they cannot, aborts it.
    pub(crate) fn close(&self) -> Result<()> {
        self.check_process()?;
        let closed = self
            .drain("closing a communicator")
            .and_then(|()| self.destroy());
        let reason = closed
            .clone()
            .err()
            .unwrap_or(Error::Aborted { how: "finalized" });
        if closed.is_ok() {
            let _ = self.native.reason.set(reason);
        } else {
            self.native.stop(reason, Stop::Everything);
        }
        tracing::info!(
            rank = self.rank,
            clean = closed.is_ok(),
            "NCCL communicator closed"
        );
        closed
    }

    /// Whether closing may outlast the drop. A lender may free what it has lent as soon as that
    /// returns, and symmetric memory may be the last handle to a world, which must end here.
    fn prepare_background_close(&self) -> bool {
        let registered = lock(&self.native.registered);
        let holds_world = registered.iter().any(|it| !it.region.is_shared());
        drop(registered);
        self.native.is_owned && !holds_world && self.return_lent_streams().is_ok()
    }

    fn close_and_log(&self) -> Ending {
        if let Err(error) = self.close() {
            tracing::error!(%error, "an NCCL communicator was dropped with unfinished work");
        }
        match self.native.is_freed() {
            true => Ending::Clean,
            false => Ending::Unfinished,
        }
    }

    fn destroy(&self) -> Result<()> {
        self.release_buffers()?;
        if !self.native.is_owned {
            return Ok(());
        }
        // An abort would be quicker, but drops data that NCCL's threads have yet to send.
        self.channel.leave();
        let native = self.native.clone();
        let thread = spawn(move || native.destroy())?;
        let is_done = || Ok::<_, Error>(thread.is_finished().then_some(()));
        self.channel.wait("ncclCommDestroy", None, is_done)?;
        thread
            .join()
            .unwrap_or(Err(Error::Aborted { how: "aborted" }))
    }
}
