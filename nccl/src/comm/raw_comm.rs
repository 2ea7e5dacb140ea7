//! The C communicator: who may use its pointer, and how it is stopped from another thread.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use nccl_sys::{Library, ncclComm_t, ncclResult_t};
use parking_lot::{Condvar, Mutex};

use super::registered::{RawDevice, Registered};
use crate::backend::Substitute;
use crate::library::{Status, check, status_of};
use crate::{Error, Result};

/// How long a call may keep the communicator before it counts as stuck on a peer.
const STUCK_AFTER: Duration = Duration::from_millis(200);
/// How long to wait for a revoke or an abort, which normally take half a second.
const STOP_DEADLINE: Duration = Duration::from_secs(4);
pub(crate) const POLL_INTERVAL: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Active,
    Suspended,
    /// Operations have ended, but it can still be split or shrunk.
    Revoked,
    /// The pointer is freed, or about to be.
    Closed,
}

/// How far to stop a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stop {
    /// End its operations. Before NCCL 2.28.7 that takes freeing it.
    Operations,
    /// Also free it.
    Everything,
}

/// The part of a communicator that the thread which reports failures shares with its handles.
///
/// `ptr` is used only under `state`, and not once that is `Closed`. The exception is a revoke
/// that interrupts a stuck call. It holds `stopping`, which closing needs too.
pub(crate) struct RawComm {
    pub(crate) library: &'static Library,
    pub(crate) ptr: ncclComm_t,
    pub(crate) state: Mutex<State>,
    /// Whether `state` is `Closed`, for a thread that cannot lock it.
    stopping: Mutex<bool>,
    /// Why no operation may start.
    pub(crate) reason: OnceLock<Error>,
    stopped: (Mutex<Option<Stop>>, Condvar),
    /// False for a borrowed communicator, which is never revoked or freed.
    pub(crate) is_owned: bool,
    pub(crate) is_nonblocking: AtomicBool,
    /// Whether the program has ever launched a kernel of its own as this communicator's work.
    pub(crate) has_kernels: AtomicBool,
    /// The captured graphs that exist. NCCL's abort and destroy block until there are none.
    pub(crate) graphs: AtomicUsize,
    /// The memory that NCCL knows of, in the order of registration.
    pub(crate) registered: Mutex<Vec<Registered>>,
    /// Its device communicators in their order. One that only this list has is retired.
    pub(crate) devices: Mutex<Vec<Arc<RawDevice>>>,
    /// Those whose kernels may still run.
    pub(crate) substitutes: Mutex<Vec<Arc<dyn Substitute>>>,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time, and `state` sees to that.
unsafe impl Send for RawComm {}
// SAFETY: as above.
unsafe impl Sync for RawComm {}

impl RawComm {
    /// # Safety
    ///
    /// `ptr` is a communicator of `library` that is valid until this frees it or, if it is not
    /// owned, until the last handle goes. Nothing else uses it during a call made through this.
    pub(crate) unsafe fn new(
        library: &'static Library,
        ptr: ncclComm_t,
        is_owned: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            library,
            ptr,
            state: Mutex::new(State::Active),
            stopping: Mutex::new(false),
            reason: OnceLock::new(),
            stopped: (Mutex::new(None), Condvar::new()),
            is_owned,
            is_nonblocking: AtomicBool::new(false),
            has_kernels: AtomicBool::new(false),
            graphs: AtomicUsize::new(0),
            registered: Mutex::new(Vec::new()),
            devices: Mutex::new(Vec::new()),
            substitutes: Mutex::new(Vec::new()),
        })
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.reason
            .get()
            .map_or(Ok(()), |reason| Err(reason.clone()))
    }

    /// # Safety
    ///
    /// The caller may use `ptr`.
    pub(crate) unsafe fn rank_and_size(&self) -> Result<(usize, usize)> {
        let (library, mut rank, mut size) = (self.library, 0, 0);
        // SAFETY: the caller vouches for `ptr`, and `rank` is writable.
        let status = unsafe { library.ncclCommUserRank()?(self.ptr, &mut rank) };
        check(library, "ncclCommUserRank", status)?;
        // SAFETY: the same for `size`.
        let status = unsafe { library.ncclCommCount()?(self.ptr, &mut size) };
        check(library, "ncclCommCount", status)?;
        Ok((rank as usize, size as usize))
    }

    /// How the work that `call` left in the background is doing.
    ///
    /// # Safety
    ///
    /// The caller may use `ptr`.
    pub(crate) unsafe fn poll(&self, call: &'static str) -> Result<Status> {
        let mut status = ncclResult_t::ncclSuccess;
        // SAFETY: the caller vouches for `ptr`, and `status` is writable.
        let asked = unsafe { self.library.ncclCommGetAsyncError()?(self.ptr, &mut status) };
        check(self.library, "ncclCommGetAsyncError", asked)?;
        status_of(self.library, call, status)
    }

    /// Polls until the background work of `call` is over, or `give_up` fails. A `status` of success
    /// does not show that: a split, a shrink and the registration of a window report it at once.
    ///
    /// # Safety
    ///
    /// The caller may use `ptr`.
    pub(crate) unsafe fn poll_until_done(
        &self,
        call: &'static str,
        status: ncclResult_t,
        give_up: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let said = status_of(self.library, call, status)?;
        if said == Status::InProgress {
            self.is_nonblocking.store(true, Ordering::Relaxed);
        }
        // SAFETY: the caller vouches for `ptr`.
        let now = match unsafe { self.poll(call) } {
            // A blocking call is over, so the error is that of some operation.
            Err(_) if !self.is_nonblocking.load(Ordering::Relaxed) => said,
            now => now?,
        };
        // SAFETY: as above.
        unsafe { self.poll_from(call, now, give_up) }
    }

    /// As [`RawComm::poll_until_done`], from what NCCL said last.
    ///
    /// # Safety
    ///
    /// The caller may use `ptr`.
    pub(crate) unsafe fn poll_from(
        &self,
        call: &'static str,
        mut now: Status,
        give_up: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let start = Instant::now();
        while now == Status::InProgress {
            self.is_nonblocking.store(true, Ordering::Relaxed);
            give_up()?;
            if start.elapsed() < POLL_INTERVAL {
                std::thread::yield_now();
            } else {
                std::thread::sleep(POLL_INTERVAL);
            }
            // SAFETY: the caller vouches for `ptr`.
            now = unsafe { self.poll(call) }?;
        }
        Ok(())
    }

    /// Waits for a [`stop`](Self::stop) on another thread. Returns whether it has finished in time.
    pub(crate) fn await_stop(&self, extent: Stop) -> bool {
        let (stopped, changed) = &self.stopped;
        !changed
            .wait_while_for(&mut stopped.lock(), |s| *s < Some(extent), STOP_DEADLINE)
            .timed_out()
    }

    /// Ends the operations in flight, which lets the work behind them run on unfinished data. It
    /// may block for good.
    pub(crate) fn stop(&self, extent: Stop) {
        let mut stopping = self.stopping.lock();
        if *stopping {
            return;
        }
        let mut is_revoked = self.stopped.0.lock().is_some();
        let start = Instant::now();
        let mut state = loop {
            if let Some(state) = self.state.try_lock() {
                break state;
            }
            // A non-blocking call polls for the failure and leaves by itself.
            if start.elapsed() > STUCK_AFTER && !self.is_nonblocking.load(Ordering::Relaxed) {
                // SAFETY: it is not closed, and `stopping` keeps it so.
                is_revoked = is_revoked || unsafe { self.revoke() };
                break self.state.lock();
            }
            std::thread::sleep(POLL_INTERVAL);
        };
        // SAFETY: `state` is held and not closed.
        if extent == Stop::Operations && (is_revoked || unsafe { self.revoke() }) {
            *state = State::Revoked;
            return self.announce(Stop::Operations);
        }
        (*state, *stopping) = (State::Closed, true);
        drop((state, stopping));
        let aborted = self.library.ncclCommAbort().map(|abort| {
            // SAFETY: this thread closed it, so no other uses it again.
            check(self.library, "ncclCommAbort", unsafe { abort(self.ptr) })
        });
        self.announce(Stop::Everything);
        if let Ok(Err(error)) = aborted {
            tracing::warn!(%error, "an NCCL communicator was not freed");
        }
    }

    /// Ends operations and stuck calls. Unlike abort, it frees nothing that such a call uses.
    ///
    /// # Safety
    ///
    /// `ptr` is not closed and cannot be meanwhile.
    unsafe fn revoke(&self) -> bool {
        let Ok(revoke) = self.library.ncclCommRevoke() else {
            return false;
        };
        let start = Instant::now();
        let give_up = || match start.elapsed() < STOP_DEADLINE / 2 {
            true => Ok(()),
            false => Err(Error::Aborted { how: "aborted" }),
        };
        // SAFETY: the caller vouches for `ptr`.
        unsafe { self.poll_until_done("ncclCommRevoke", revoke(self.ptr, 0), give_up) }.is_ok()
    }

    /// Flushes and frees a healthy communicator. It may block on peers.
    pub(crate) fn destroy(&self) -> Result<()> {
        let mut stopping = self.stopping.lock();
        if *stopping {
            return self.check();
        }
        let mut state = self.state.lock();
        if *state == State::Revoked {
            // A failure has overtaken the closing, and NCCL refuses to flush what it has revoked.
            return Err(Error::Aborted { how: "revoked" });
        }
        (*state, *stopping) = (State::Closed, true);
        drop((state, stopping));
        // NCCL frees the windows that are left, but not a device communicator's network contexts.
        for device in std::mem::take(&mut *self.devices.lock()) {
            // SAFETY: this thread closed the communicator, whose work is over. A failure only leaks.
            let _ = unsafe {
                let status = (device.destroy)(self.ptr, device.words.as_ptr().cast());
                self.poll_until_done("ncclDevCommDestroy", status, || self.check())
            };
        }
        // On a non-blocking communicator only finalize reports when the flush is over.
        let flushed = self.library.ncclCommFinalize().map_or(Ok(()), |finalize| {
            // SAFETY: this thread closed it, so no other uses it again.
            unsafe { self.poll_until_done("ncclCommFinalize", finalize(self.ptr), || self.check()) }
        });
        let (call, free) = match flushed {
            Ok(()) => ("ncclCommDestroy", self.library.ncclCommDestroy()?),
            Err(_) => ("ncclCommAbort", self.library.ncclCommAbort()?),
        };
        // SAFETY: as above, and this is the last use.
        let freed = status_of(self.library, call, unsafe { free(self.ptr) });
        self.announce(Stop::Everything);
        flushed.and(freed.map(drop))
    }

    fn announce(&self, extent: Stop) {
        *self.stopped.0.lock() = Some(extent);
        self.stopped.1.notify_all();
    }

    /// Whether NCCL has let go of everything that was registered with it.
    pub(crate) fn is_freed(&self) -> bool {
        *self.stopped.0.lock() == Some(Stop::Everything)
    }
}

impl Drop for RawComm {
    fn drop(&mut self) {
        if !self.is_freed() {
            // NCCL, or a kernel, may still use this memory.
            std::mem::forget(std::mem::take(&mut *self.registered.lock()));
            std::mem::forget(std::mem::take(&mut *self.substitutes.lock()));
        }
    }
}
