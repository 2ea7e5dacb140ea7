//! The end of a communicator.

use std::sync::Arc;

use gpucomm_bootstrap::backend::{self, Ending, Waited};

use super::thread::spawn;
use super::{Core, Stop};
use crate::{Error, Result};

/// Shared by the user's handles. The last of them closes the communicator.
pub(crate) struct Closer(Arc<Core>);

impl Closer {
    pub(crate) fn new(core: &Arc<Core>) -> Arc<Self> {
        Arc::new(Self(core.clone()))
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        let core = &self.0;
        if backend::forked() {
            // Dropping it would call CUDA, which a child must not.
            std::mem::forget(core.clone());
        } else if std::thread::panicking() {
            core.channel.leave();
            let reason = Error::Aborted { how: "aborted" };
            core.raw.stop(reason, Stop::Everything);
        } else if core.raw.is_freed() {
            // `finalize` or `abort` has run.
        } else if core.raw.check().is_err() {
            // The user has had this error, or has no use for it.
            let _ = core.close();
        } else if !core.prepare_background_close() {
            core.close_and_log();
        } else {
            let closing = core.clone();
            let close = move || closing.close_and_log();
            if let Waited::Late(closing) = backend::wait_in_drop(close, |ending| ending) {
                tracing::info!(
                    rank = core.rank,
                    "an NCCL communicator closes in the background"
                );
                let finish = || closing.join().unwrap_or(Ending::Unfinished);
                core.channel.finish_at_exit(finish);
            }
        }
    }
}

impl Core {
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
            let _ = self.raw.reason.set(reason);
        } else {
            self.raw.stop(reason, Stop::Everything);
        }
        tracing::info!(
            rank = self.rank,
            clean = closed.is_ok(),
            "NCCL communicator closed"
        );
        closed
    }

    /// Whether closing may outlast the drop. An owner may free what we have borrowed as soon as that
    /// returns, and symmetric memory may be the last handle to a world, which must end here.
    fn prepare_background_close(&self) -> bool {
        let registered = self.raw.registered.lock();
        let holds_world = registered.iter().any(|it| !it.region.is_shared());
        drop(registered);
        self.raw.is_owned && !holds_world && self.return_borrowed_streams().is_ok()
    }

    /// Stops using the streams that another framework owns, once their operations have run.
    fn return_borrowed_streams(&self) -> Result<()> {
        if self.streams.any_is_borrowed() {
            self.drain("closing a communicator")?;
            self.streams.clear();
        }
        Ok(())
    }

    fn close_and_log(&self) -> Ending {
        if let Err(error) = self.close() {
            tracing::error!(%error, "an NCCL communicator was dropped with unfinished work");
        }
        match self.raw.is_freed() {
            true => Ending::Clean,
            false => Ending::Unfinished,
        }
    }

    fn destroy(&self) -> Result<()> {
        self.release_buffers()?;
        if !self.raw.is_owned {
            return Ok(());
        }
        // An abort would be quicker, but drops data that NCCL's threads have yet to send.
        self.channel.leave();
        let raw_comm = self.raw.clone();
        let thread = spawn(move || raw_comm.destroy())?;
        let is_done = || Ok::<_, Error>(thread.is_finished().then_some(()));
        self.channel.wait("ncclCommDestroy", None, is_done)?;
        thread
            .join()
            .unwrap_or(Err(Error::Aborted { how: "aborted" }))
    }
}
