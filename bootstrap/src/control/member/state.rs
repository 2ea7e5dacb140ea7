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

use crate::{
    Error,
    control::{
        Failure,
        channel::ChannelState,
        message::{ChannelId, Notice},
    },
    recovery::Verdict,
};

/// All that a member does outside its own state.
pub(crate) trait Outside: Send + Sync {
    /// Makes the control loop look for news.
    fn wake(&self);

    /// Shows the user a failure. Of the ranks that share it, only the speaker prints it.
    fn announce(&self, rank: usize, channel: String, error: Error, is_speaker: bool);
}

pub(crate) struct Member {
    /// Tells this job from the others of the process.
    pub id: u64,
    pub rank: usize,
    pub size: usize,
    pub timeout: Duration,
    pub(super) outside: Box<dyn Outside>,
    pub changed: Condvar,
    state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    pub channels: Vec<Arc<ChannelState>>,
    /// News of channels that other members opened sooner than this rank.
    pub early: HashMap<ChannelId, Vec<Notice>>,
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
    /// The port offered in a pending call of `survivors`, and the answer to that call.
    pub offered_port: Option<u16>,
    pub verdict: Option<Verdict>,
    /// The program can no longer call `survivors`.
    pub has_dropped_job: bool,
    /// The time since this rank began to leave.
    pub leaving: Option<Duration>,
    /// It leaves while threads may be waiting for its GPU, and a release would end their waits with
    /// unfinished data. None of them can be told any more, so it agrees to no release.
    pub is_exposed: bool,
    /// The hub has answered the goodbye.
    pub got_farewell: bool,
    /// Besides that, all that this rank had to say has been sent.
    pub was_heard: bool,
    /// The control loop has ended.
    pub finished: bool,
    pub releases: Releases,
    pub reported: ReportedOfJob,
}

impl State {
    /// Whether a failure may hold GPU work of which the program has not been told.
    pub fn is_untold(&self) -> bool {
        self.channels.iter().any(|channel| channel.is_untold())
    }
}

/// This rank's side of the agreement to release held GPU work.
#[derive(Default)]
pub(crate) struct Releases {
    /// How many failures the hub has sent.
    pub failures_heard: u64,
    /// The numbers of the last request, and of the last one that the hub has granted.
    pub asked: u64,
    pub granted: u64,
}

/// What the hub has heard.
#[derive(Default)]
pub(crate) struct ReportedOfJob {
    pub failure: bool,
    pub acknowledged: u64,
    pub request: u64,
    pub goodbye: bool,
}

impl Member {
    pub fn new(rank: usize, size: usize, timeout: Duration, outside: Box<dyn Outside>) -> Self {
        static JOBS: AtomicU64 = AtomicU64::new(0);
        Self {
            id: JOBS.fetch_add(1, Ordering::Relaxed),
            rank,
            size,
            timeout,
            outside,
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
        self.outside.wake();
    }
}
