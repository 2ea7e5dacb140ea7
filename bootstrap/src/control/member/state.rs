//! One rank's state in the control plane, shared by the user's threads and the control loop.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::control::{
    Failure,
    channel::ChannelState,
    message::{ChannelId, ToMember},
};

pub(crate) struct Member {
    /// Tells this job from the others of the process.
    pub id: u64,
    pub rank: usize,
    pub size: usize,
    pub timeout: Duration,
    pub waker: mio::Waker,
    pub changed: Condvar,
    state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    pub channels: Vec<Arc<ChannelState>>,
    /// News of channels that other members opened sooner than this rank.
    pub early: HashMap<ChannelId, Vec<ToMember>>,
    pub gone: BTreeSet<usize>,
    /// The hub's rank.
    pub hub: usize,
    /// What has failed the whole job.
    pub failure: Option<Failure>,
    /// The failure to which this rank may be reacting, should it give up.
    pub cause: Option<Failure>,
    pub failed_at: Option<Instant>,
    /// The time since the last failed channel was dropped.
    pub recovered_for: Duration,
    /// The ranks that were blamed since all last agreed on something.
    pub suspects: BTreeSet<usize>,
    /// The waits that this rank's threads are in, the longest first.
    pub waits: Vec<&'static str>,
    /// The port offered in a pending call of `survivors`.
    pub regrouping: Option<u16>,
    pub regrouped: Option<(Vec<usize>, u16)>,
    pub excluded: BTreeSet<usize>,
    /// The time since this rank began to leave.
    pub leaving: Option<Duration>,
    /// The control loop has ended.
    pub finished: bool,
    pub releases: Releases,
    pub reported: ReportedOfJob,
}

/// This rank's side of the agreement to release held GPU work.
#[derive(Default)]
pub(crate) struct Releases {
    /// How many failures the current hub has sent.
    pub failures_heard: u64,
    /// The numbers of the last request, and of the last one that the hub has granted.
    pub asked: u64,
    pub granted: u64,
}

/// What the current hub has heard.
#[derive(Default)]
pub(crate) struct ReportedOfJob {
    pub failure: bool,
    pub regrouping: bool,
    pub acknowledged: Option<u64>,
    pub request: u64,
    pub goodbye: bool,
}

impl Member {
    pub fn new(rank: usize, size: usize, timeout: Duration, waker: mio::Waker) -> Self {
        static JOBS: AtomicU64 = AtomicU64::new(0);
        Self {
            id: JOBS.fetch_add(1, Ordering::Relaxed),
            rank,
            size,
            timeout,
            waker,
            changed: Condvar::new(),
            state: Mutex::default(),
        }
    }

    /// To be locked before a channel's state, never after.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn channels(&self) -> Vec<Arc<ChannelState>> {
        self.state().channels.clone()
    }

    /// Makes the control loop look for news.
    pub fn wake(&self) {
        // Should it fail, the next tick does the same.
        let _ = self.waker.wake();
    }
}
