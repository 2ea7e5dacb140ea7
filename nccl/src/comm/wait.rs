//! Waiting for a communicator's operations, and failing it.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use cudarc::driver::DriverError;
use gpucomm_bootstrap::backend::{self, Channel, GpuUser, Issuer};
use gpucomm_buffer::stream::Marker;
use nccl_sys::ncclResult_t;

use super::raw_comm::POLL_INTERVAL;
use super::thread::spawn;
use super::{Core, State, Stop};
use crate::{Error, Result};

/// NCCL may notice a dead peer just before the job does, and only the job can name it.
const NEWS_DELAY: Duration = Duration::from_secs(1);

impl Issuer<Error> for Core {
    fn channel(&self) -> &Channel {
        &self.channel
    }

    fn gpu(&self) -> &GpuUser {
        self.channel.gpu()
    }

    fn poll(&self, asks_library: bool) -> Result<()> {
        if asks_library {
            self.poll_background()?;
        }
        self.raw.check()
    }

    fn explain(&self, error: Error) -> Error {
        match error {
            // It may be another communicator's, which leaves this one usable.
            Error::Job(_) | Error::Aborted { .. } => self.check_own().err().unwrap_or(error),
            _ => self.fail(error),
        }
    }
}

impl Core {
    /// Fails the communicator and tells the peers, who would otherwise wait for this rank.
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
            while self.channel.is_healthy() && start.elapsed() < NEWS_DELAY {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
        let reason = self.refuse_operations(error);
        self.channel.fail(&reason.to_string());
        reason
    }

    /// Refuses new operations for `reason`, unless there is an earlier one. Returns the one in force.
    pub(crate) fn refuse_operations(&self, reason: Error) -> Error {
        let first = self.check_own().err().unwrap_or(reason);
        self.raw.reason.get_or_init(|| first).clone()
    }

    /// Refuses new operations, and ends those in flight as soon as that is safe for every rank.
    /// Returns whether it happened within a few seconds. The caller must hold no lock.
    pub(crate) fn stop(&self, how: &'static str, mut extent: Stop) -> bool {
        self.refuse_operations(Error::Aborted { how });
        if !self.raw.is_owned {
            return false;
        }
        if self.raw.graphs.load(Ordering::Acquire) > 0 {
            extent = Stop::Operations;
        }
        // Unfinished operations would leave wrong data, of which the peers must be told first.
        if self.channel.is_healthy() && (self.sharing.has_family || !self.channel.gpu().is_idle()) {
            self.channel.fail(&format!("it {how} the communicator"));
        }
        let (raw, gpu) = (self.raw.clone(), self.channel.weak_gpu());
        let stop = move || {
            // Freeing it would unmap the windows under a kernel of the program's, which no revoke ends.
            if extent == Stop::Everything && raw.has_kernels.load(Ordering::Relaxed) {
                raw.stop(Stop::Operations);
                while gpu.upgrade().is_some_and(|gpu| !gpu.is_idle()) {
                    std::thread::sleep(10 * POLL_INTERVAL);
                }
            }
            raw.stop(extent);
        };
        if !self.channel.is_healthy() {
            self.channel.gpu().when_released(stop);
        } else if spawn(stop.clone()).is_err() {
            stop();
        }
        self.raw.await_stop(extent)
    }

    /// Waits for `marker` until the deadline, a peer's failure or an error in NCCL's threads.
    pub(crate) fn wait(
        &self,
        what: &'static str,
        timeout: Option<Duration>,
        marker: &Marker,
    ) -> Result<()> {
        <dyn Issuer<Error>>::wait(self, what, timeout, marker)
    }

    /// A stream that cannot be marked is being captured, or else the GPU has faulted.
    pub(super) fn fail_on_fault(&self, error: DriverError) -> Error {
        match backend::is_fault(error) {
            true => self.fail(error.into()),
            false => error.into(),
        }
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
        let markers = self
            .channel
            .gpu()
            .ends()
            .map_err(|error| self.fail_on_fault(error))?;
        markers
            .iter()
            .try_for_each(|marker| self.wait(what, None, marker))
    }
}
