//! One rank's state in the control plane, shared by the user's threads and the control loop.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::control::{
    Failure,
    channel::ChannelState,
    message::{ChannelId, ToMember},
};

pub(crate) struct Member {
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
    pub reported: ReportedOfJob,
}

/// What the current hub has heard.
#[derive(Default)]
pub(crate) struct ReportedOfJob {
    pub failure: bool,
    pub regrouping: bool,
    pub goodbye: bool,
}

impl Member {
    pub fn new(rank: usize, size: usize, timeout: Duration, waker: mio::Waker) -> Self {
        Self {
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
