//! What all handles of one communicator share: its place in the job, and its waits.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaContext, CudaStream};
use gpucomm_bootstrap::backend::{self, Channel};
use gpucomm_buffer::Shared;
use gpucomm_buffer::stream::{Marker, is_idle, on_any_thread};
use nccl_sys::{ncclComm_t, ncclResult_t};

use crate::native::{Native, POLL_INTERVAL, State, Stop, lock, try_lock};
use crate::{Config, Error, Result};

/// NCCL may notice a dead peer just before the job does, and only the job can name it.
const NEWS_DELAY: Duration = Duration::from_secs(1);

/// A stream that operations are launched on.
#[derive(Clone, Debug)]
pub(crate) struct Lane {
    /// The stream that cudarc's buffers are leased to.
    pub(crate) stream: Arc<CudaStream>,
    /// The stream that NCCL is given: the same, unless another framework lent one.
    pub(crate) raw: CUstream,
}

// SAFETY: CUDA streams may be used from any thread.
unsafe impl Send for Lane {}
// SAFETY: as above.
unsafe impl Sync for Lane {}

impl Lane {
    pub(crate) fn new(stream: &Arc<CudaStream>) -> Self {
        Self {
            stream: stream.clone(),
            raw: stream.cu_stream(),
        }
    }

    pub(crate) fn marker(&self) -> Result<Marker> {
        // SAFETY: `stream` keeps `raw` alive, or else its lender does.
        Ok(unsafe { Marker::new(self.stream.context(), self.raw) }?)
    }
}

/// The lock on submission to each GPU. NCCL forbids parallel calls even on different communicators
/// of a device. It is never held while waiting on a stream.
static DEVICE_LOCKS: [Mutex<()>; 128] = [const { Mutex::new(()) }; 128];

pub(crate) struct Handle {
    pub(crate) native: Arc<Native>,
    pub(crate) context: Arc<CudaContext>,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// Each member's rank in the job's first launch, if there is a job.
    pub(crate) members: Option<Vec<usize>>,
    pub(crate) config: Config,
    /// Every stream that may hold operations.
    lanes: Mutex<Vec<Lane>>,
    /// Mirrors `State::Suspended`, so that operations are refused before peers hear of them.
    pub(crate) is_suspended: AtomicBool,
    /// The byte that barriers reduce, allocated by the first one.
    pub(crate) scratch: Mutex<Option<Shared<u8>>>,
    /// Held while the ranks agree on their windows and change them.
    pub(crate) windows: Mutex<()>,
    /// Last, because an exit waits for a teardown only as long as its channel exists.
    pub(crate) channel: Channel,
}

impl Handle {
    pub(crate) fn new(
        native: Arc<Native>,
        channel: Channel,
        context: &Arc<CudaContext>,
        members: Option<Vec<usize>>,
        config: Config,
    ) -> Arc<Self> {
        native
            .is_nonblocking
            .fetch_or(config.nonblocking, Ordering::Relaxed);
        let failed = native.clone();
        channel.on_failure(move |error| {
            failed.stop(error.clone().into(), Stop::Operations);
        });
        let (rank, size) = (channel.rank(), channel.size());
        tracing::info!(
            rank,
            size,
            device = context.ordinal(),
            "NCCL communicator ready"
        );
        Arc::new(Self {
            native,
            channel,
            context: context.clone(),
            rank,
            size,
            members,
            config,
            lanes: Mutex::default(),
            is_suspended: AtomicBool::new(false),
            scratch: Mutex::default(),
            windows: Mutex::default(),
        })
    }

    #[inline]
    pub(crate) fn device_slot(&self) -> usize {
        self.context.ordinal() % DEVICE_LOCKS.len()
    }

    /// Takes this GPU's lock. Its holder may be waiting for the peers of another communicator, so
    /// this one's failure or deadline ends the wait.
    #[inline]
    pub(crate) fn lock_device(&self, name: &'static str) -> Result<MutexGuard<'static, ()>> {
        let device = &DEVICE_LOCKS[self.device_slot()];
        match try_lock(device) {
            Some(guard) => Ok(guard),
            None => wait_for(device, &self.channel, name),
        }
    }

    /// Fails in a forked child, and once the communicator or a peer has failed.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.native.check()?;
        Ok(self.channel.check()?)
    }

    /// As [`Handle::check`], and fails while the communicator is suspended.
    #[inline]
    pub(crate) fn check_ready(&self, name: &'static str) -> Result<()> {
        let is_ready = !self.is_suspended.load(Ordering::Relaxed)
            && self.native.reason.get().is_none()
            && self.channel.is_healthy();
        if is_ready {
            Ok(())
        } else {
            Err(self.refusal(name, State::Suspended))
        }
    }

    /// Every member's `values`, through the job. All members give the same number of them.
    pub(crate) fn exchange(&self, label: &'static str, values: &[u64]) -> Result<Vec<Vec<u64>>> {
        let bytes: Vec<u8> = values
            .iter()
            .flat_map(|value| value.to_le_bytes())
            .collect();
        let decode = |theirs: Vec<u8>| match theirs.len() == bytes.len() {
            true => Ok(theirs
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(u64::from_le_bytes)
                .collect()),
            false => Err(Error::usage(
                label,
                "ranks disagree on the arguments; give all the same",
            )),
        };
        self.channel
            .exchange(label, &bytes)?
            .into_iter()
            .map(decode)
            .collect()
    }

    /// Fails in a forked child, where locks may be held by threads that do not exist.
    pub(crate) fn check_process(&self) -> Result<()> {
        if backend::forked() {
            Ok(self.channel.check()?)
        } else {
            Ok(())
        }
    }

    pub(crate) fn add_lane(&self, lane: &Lane) {
        let mut lanes = lock(&self.lanes);
        if lanes.iter().any(|known| known.raw == lane.raw) {
            return;
        }
        // Default streams have many owners, so their count of references proves nothing.
        let is_spent = |known: &Lane| {
            known.raw == known.stream.cu_stream()
                && known.raw.addr() > 2
                && Arc::strong_count(&known.stream) == 1
                // SAFETY: `known` keeps its stream alive.
                && unsafe { is_idle(&self.context, known.raw) } == Ok(true)
        };
        lanes.retain(|known| !is_spent(known));
        lanes.push(lane.clone());
    }

    /// Makes one call that is no operation on a stream, such as a split, and sees it through.
    /// `allowed` lists the states in which NCCL accepts it.
    pub(crate) fn call(
        &self,
        name: &'static str,
        allowed: &[State],
        call: impl FnOnce(ncclComm_t) -> ncclResult_t,
    ) -> Result<()> {
        let channel = &self.channel;
        self.check_process()?;
        self.context.bind_to_thread()?;
        let _device = self.lock_device(name)?;
        let _stuck = channel.uninterruptible(name);
        let state = lock(&self.native.state);
        self.check_state(name, *state, allowed)?;
        let is_revoked = *state == State::Revoked;
        let give_up = || match is_revoked {
            true => Ok(channel.check()?),
            false => self.check(),
        };
        let status = call(self.native.raw);
        // SAFETY: `state` is held and not closed.
        unsafe { self.native.settle(name, status, give_up) }
    }

    /// As [`Handle::call`], for a call that peers take part in, so that its failure is theirs too.
    pub(crate) fn call_together(
        &self,
        name: &'static str,
        allowed: &[State],
        call: impl FnOnce(ncclComm_t) -> ncclResult_t,
    ) -> Result<()> {
        self.call(name, allowed, call).map_err(|error| match error {
            Error::Usage { .. } | Error::Aborted { .. } => error,
            _ => self.fail(error),
        })
    }

    #[inline]
    pub(crate) fn check_state(
        &self,
        name: &'static str,
        state: State,
        allowed: &[State],
    ) -> Result<()> {
        if allowed.contains(&state) {
            Ok(())
        } else {
            Err(self.refusal(name, state))
        }
    }

    /// Why a call is refused: a failure, or else `state`.
    #[cold]
    fn refusal(&self, name: &'static str, state: State) -> Error {
        self.check().err().unwrap_or_else(|| match state {
            State::Suspended => {
                Error::usage(name, "the communicator is suspended; resume it first")
            }
            State::Active => Error::usage(name, "the communicator is not suspended"),
            State::Revoked => Error::Aborted { how: "revoked" },
            State::Closed => Error::Aborted { how: "finalized" },
        })
    }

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
            .native
            .reason
            .get_or_init(|| self.check().err().unwrap_or(error));
        self.channel.fail(&reason.to_string());
        self.native.stop(reason.clone(), Stop::Operations);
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
            self.native.check()?;
            Ok::<_, Error>(is_reached.then_some(()))
        });
        waited.map_err(|error| {
            self.native
                .check()
                .err()
                .unwrap_or_else(|| self.fail(error))
        })
    }

    /// Asks for errors in NCCL's own threads, unless a call is under way.
    pub(crate) fn poll_background(&self) -> Result<()> {
        match try_lock(&self.native.state) {
            Some(state) if *state == State::Active => {
                // SAFETY: `state` is held and not closed.
                unsafe { self.native.poll("an operation") }.map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Whether every stream that may hold operations is idle.
    pub(crate) fn is_idle(&self) -> bool {
        // SAFETY: the streams of a lane are live.
        let is_idle = |lane: &Lane| unsafe { is_idle(&self.context, on_any_thread(lane.raw)) };
        lock(&self.lanes)
            .iter()
            .all(|lane| is_idle(lane) == Ok(true))
    }

    /// Stops using the streams that another framework owns, once their operations have run.
    pub(crate) fn return_lent_streams(&self) -> Result<()> {
        let is_lent = |lane: &Lane| lane.raw != lane.stream.cu_stream();
        if lock(&self.lanes).iter().any(is_lent) {
            self.drain("closing a communicator")?;
            lock(&self.lanes).clear();
        }
        Ok(())
    }

    /// Waits for the operations on every stream.
    pub(crate) fn drain(&self, what: &'static str) -> Result<()> {
        self.check()?;
        let markers: Result<Vec<_>> = lock(&self.lanes).iter().map(Lane::marker).collect();
        markers?
            .iter()
            .try_for_each(|marker| self.wait(what, None, marker))
    }
}

#[cold]
fn wait_for<'a>(
    device: &'a Mutex<()>,
    channel: &Channel,
    name: &'static str,
) -> Result<MutexGuard<'a, ()>> {
    channel.wait(name, None, || Ok(try_lock(device)))
}
