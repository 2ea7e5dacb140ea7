//! Waiting for a communicator's operations, and failing it.

use std::time::{Duration, Instant};

use gpucomm_bootstrap::backend;
use gpucomm_buffer::stream::Marker;
use nccl_sys::ncclResult_t;

use super::raw_comm::POLL_INTERVAL;
use super::{Core, State, Stop};
use crate::{Error, Result};

/// NCCL may notice a dead peer just before the job does, and only the job can name it.
const NEWS_DELAY: Duration = Duration::from_secs(1);

impl Core {
    /// Stops the communicator and tells the peers, who would otherwise wait for this rank.
    /// Returns the best account of the failure. The caller must hold no lock.
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        if backend::forked() {
            return error;
        }
        let may_be_a_peer = matches!(
            error,
            Error::Nccl {
                status: ncclResult_t::ncclRemoteError | ncclResult_t::ncclSystemError,
                ..
            }
        );
        if may_be_a_peer && !self.channel.is_detached() {
            let start = Instant::now();
            while self.check().is_ok() && start.elapsed() < NEWS_DELAY {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
        let reason = self
            .raw
            .reason
            .get_or_init(|| self.check().err().unwrap_or(error));
        self.channel.fail(&reason.to_string());
        self.raw.stop(reason.clone(), Stop::Operations);
        reason.clone()
    }

    /// Waits for `marker` until the deadline, a peer's failure or an error in NCCL's threads.
    pub(crate) fn wait(
        &self,
        what: &'static str,
        timeout: Option<Duration>,
        marker: &Marker,
    ) -> Result<()> {
        let mut last_asked = Instant::now();
        let waited = self.channel.wait(what, timeout, || {
            if last_asked.elapsed() > POLL_INTERVAL * 10 {
                last_asked = Instant::now();
                self.poll_background()?;
            }
            // An abort also lets the stream run on, so this check comes second.
            let is_reached = marker.is_reached()?;
            self.raw.check()?;
            Ok::<_, Error>(is_reached.then_some(()))
        });
        waited.map_err(|error| self.raw.check().err().unwrap_or_else(|| self.fail(error)))
    }

    /// Asks for errors in NCCL's own threads, unless a call is under way.
    pub(crate) fn poll_background(&self) -> Result<()> {
        match self.raw.state.try_lock() {
            Some(state) if *state == State::Active => {
                // SAFETY: `state` is held and not closed.
                unsafe { self.raw.poll("an operation") }.map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Waits for the operations on every stream.
    pub(crate) fn drain(&self, what: &'static str) -> Result<()> {
        self.check()?;
        let markers = self.streams.markers()?;
        markers
            .iter()
            .try_for_each(|marker| self.wait(what, None, marker))
    }
}
