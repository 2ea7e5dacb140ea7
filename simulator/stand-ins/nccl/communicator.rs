//! The state behind an `ncclComm_t`.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, Mutex};

use super::config::Config;
use super::link::Link;
use super::{IN_PROGRESS, INVALID_ARGUMENT, INVALID_USAGE, call, cuda_failed, remember};
use crate::cuda::context::Context;
use crate::ffi::{Failure, Handles, Out, Result, Status, ensure, lock};
use crate::mail::{Peers, Topic};
use crate::memory::{self, Address, Kind, Reservation};
use crate::task::{self, Series, Work};
use crate::{doorbell, engine, fault, os};

/// The device memory that a communicator takes, so that a leaked one shows.
pub const FOOTPRINT: usize = 2 << 20;

pub static COMMUNICATORS: Handles<Arc<Communicator>> =
    Handles::new("communicator", INVALID_ARGUMENT);

pub struct Communicator {
    pub context: Context,
    pub config: Config,
    /// For calls that meet on the host.
    pub host: Peers,
    /// For operations that meet on the GPU.
    pub device: Peers,
    pub series: Series,
    /// The connections that have been made.
    pub links: Mutex<BTreeSet<Link>>,
    /// Cloned by each captured operation.
    pub graphs: Arc<()>,
    pub suspended: AtomicBool,
    pub finalized: AtomicBool,
    pub revoked: AtomicBool,
    pub aborted: AtomicBool,
    pub error: AtomicI32,
    /// A non-blocking call that is still in progress.
    pub in_progress: Mutex<Option<Work>>,
    counters: Mutex<BTreeMap<Topic, u64>>,
    _footprint: Reservation,
}

impl Communicator {
    pub fn new(
        context: Context,
        config: Config,
        topic: Topic,
        rank: usize,
        size: usize,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            context,
            config,
            host: Peers::new(topic.and("host"), rank, size),
            device: Peers::new(topic.and("device"), rank, size),
            series: Series::default(),
            links: Mutex::default(),
            graphs: Arc::default(),
            suspended: false.into(),
            finalized: false.into(),
            revoked: false.into(),
            aborted: false.into(),
            error: 0.into(),
            in_progress: Mutex::new(None),
            counters: Mutex::default(),
            _footprint: Reservation::new(context.device, FOOTPRINT).map_err(cuda_failed)?,
        }))
    }

    /// A communicator whose last call is complete.
    pub fn ready(handle: usize) -> Result<Arc<Self>> {
        let this = COMMUNICATORS.get(handle)?;
        ensure!(
            lock(&this.in_progress).is_none(),
            INVALID_ARGUMENT,
            "the communicator's last call is still in progress"
        );
        Ok(this)
    }

    /// A communicator that can take operations.
    pub fn active(handle: usize) -> Result<Arc<Self>> {
        let this = Self::ready(handle)?;
        for (flag, state) in [
            (&this.revoked, "revoked"),
            (&this.finalized, "finalized"),
            (&this.suspended, "suspended"),
        ] {
            ensure!(
                !flag.load(Ordering::SeqCst),
                INVALID_USAGE,
                "the communicator is {state}"
            );
        }
        match this.error.load(Ordering::SeqCst) {
            0 => Ok(this),
            status => Err(Failure::quiet(status)),
        }
    }

    pub fn rank(&self) -> usize {
        self.host.rank
    }

    pub fn size(&self) -> usize {
        self.host.size
    }

    pub fn check_rank(&self, rank: c_int) -> Result<usize> {
        ensure!(
            (rank as usize) < self.size(),
            INVALID_ARGUMENT,
            "rank {rank} is not among the {} ranks",
            self.size()
        );
        Ok(rank as usize)
    }

    pub fn check_buffer(&self, address: Address, len: usize) -> Result {
        if len > 0 {
            let found = memory::find(address, len)
                .map_err(|failure| failure.with_status(INVALID_ARGUMENT))?;
            ensure!(
                found.device == self.context.device
                    || matches!(found.kind, Kind::Pinned | Kind::Managed),
                INVALID_ARGUMENT,
                "the buffer is on device {}, the communicator on device {}",
                found.device,
                self.context.device
            );
        }
        Ok(())
    }

    /// The topic of the next message in a series. `side` separates a rank's sends from its
    /// receives when it talks to itself.
    pub fn next(&self, series: impl std::hash::Hash, side: &str) -> Topic {
        let series = self.device.topic.and(series);
        let mut counters = lock(&self.counters);
        let count = counters.entry(series.and(side)).or_default();
        *count += 1;
        series.and(*count)
    }

    /// Ends a call in progress, and has the operations on the GPU stop waiting for peers. Those in
    /// the queue still run.
    pub fn revoke(&self) {
        self.revoked.store(true, Ordering::SeqCst);
        lock(&self.in_progress).take();
        doorbell::ring();
    }

    pub fn is_revoked(&self) -> bool {
        self.revoked.load(Ordering::SeqCst)
    }

    /// Waits for the operations that have been launched.
    pub async fn drain(&self) {
        let last = *lock(&self.series);
        engine::reach(last.into_iter().collect()).await;
    }

    pub fn fail(&self, failure: &Failure, status: Status) {
        remember(failure);
        self.error.store(status, Ordering::SeqCst);
    }

    /// Moves a non-blocking call on, and gives the communicator's state.
    fn progress(&self) -> Status {
        let mut in_progress = lock(&self.in_progress);
        if let Some(work) = in_progress.as_mut() {
            let Some(outcome) = task::poll(work.as_mut()) else {
                return IN_PROGRESS;
            };
            *in_progress = None;
            if let Err(failure) = outcome {
                failure.report("a non-blocking NCCL call");
                self.fail(&failure, failure.status.min(INVALID_USAGE));
            }
        }
        self.error.load(Ordering::SeqCst)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        super::memory::forget(self);
        super::reduction::forget(self);
    }
}

/// A fault injected here is the communicator's error, not the call's.
#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(handle: usize, state: Out<Status>) -> Status {
    const NAME: &str = "ncclCommGetAsyncError";
    if os::forked() {
        return INVALID_USAGE;
    }
    let outcome = COMMUNICATORS.get(handle).and_then(|communicator| {
        if let Err(failure) = fault::inject(NAME) {
            communicator.fail(&failure, failure.status);
        }
        state.set(communicator.progress())
    });
    outcome
        .inspect_err(|failure| failure.report(NAME))
        .map_or(INVALID_ARGUMENT, |()| 0)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCount(handle: usize, count: Out<c_int>) -> Status {
    call("ncclCommCount", || {
        count.set(Communicator::ready(handle)?.size() as c_int)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommUserRank(handle: usize, rank: Out<c_int>) -> Status {
    call("ncclCommUserRank", || {
        rank.set(Communicator::ready(handle)?.rank() as c_int)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCuDevice(handle: usize, device: Out<c_int>) -> Status {
    call("ncclCommCuDevice", || {
        device.set(Communicator::ready(handle)?.context.device as c_int)
    })
}
