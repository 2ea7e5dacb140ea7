//! The end of a communicator.

use std::sync::Arc;

use gpucomm_bootstrap::backend::{self, Ending, Waited};

use super::thread::spawn;
use super::{Core, Registered, Stop};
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
        } else if core.raw.is_freed() {
            // `finalize` or `abort` has run.
        } else if std::thread::panicking() || !core.channel.is_healthy() {
            core.channel.leave();
            core.channel.gpu().close_streams();
            let failed = core.clone();
            // The release goes on by itself, and an exit does not wait for it.
            let _ = backend::wait_in_drop(
                move || failed.stop("aborted", Stop::Everything),
                |done| done,
            );
        } else if !backend::unseen(|| core.prepare_background_close()) {
            backend::unseen(|| core.close_and_log());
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
        match &closed {
            Ok(()) => _ = self.raw.reason.set(Error::Aborted { how: "finalized" }),
            Err(error) => {
                // An abort drops what NCCL has yet to send, so the peers must hear of it.
                if !matches!(error, Error::Job(_) | Error::Aborted { .. }) {
                    self.channel.gpu().note_lost_work();
                    self.fail(error.clone());
                }
                self.channel.gpu().close_streams();
                self.stop("aborted", Stop::Everything);
            }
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
        if self.channel.gpu().has_borrowed_stream() {
            self.drain("closing a communicator")?;
            self.channel.gpu().close_streams();
        }
        Ok(())
    }

    fn close_and_log(&self) -> Ending {
        let was_revoked = self.raw.reason.get().is_some();
        if let Err(error) = self.close()
            && !was_revoked
        {
            tracing::error!(%error, "an NCCL communicator was dropped with unfinished work");
        }
        match self.raw.is_freed() {
            true => Ending::Clean,
            false => Ending::Unfinished,
        }
    }

    fn destroy(&self) -> Result<()> {
        self.deregister_buffers(Registered::is_retired)?;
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
