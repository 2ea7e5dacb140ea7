//! What a rank knows, whether it leads or follows.

use std::{collections::BTreeMap, time::Duration};

use super::{note::Note, paxos::Team};

/// A rank that is not heard for this long counts as silent.
pub(crate) const QUIET: Duration = Duration::from_secs(2);

/// The terms of a rank in its job.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub rank: usize,
    pub size: usize,
    pub timeout: Duration,
    /// The same on every rank.
    pub lease: Duration,
}

impl Terms {
    /// The lease for a deadline. A long one still proves a death that took time to show, as when a
    /// large process is torn down, but the survivors must sit it out to leave a silent rank behind.
    pub fn lease_for(timeout: Duration) -> Duration {
        timeout.clamp(Duration::from_secs(5), Duration::from_secs(60))
    }

    /// How long a rank may be silent. Beyond the deadline, that allows for the time since the last
    /// call before an outage, and for the time to connect again after it.
    pub fn patience(&self) -> Duration {
        (self.timeout + Duration::from_millis(1500)).max(Duration::from_secs(5))
    }
}

pub(super) struct Facts {
    pub terms: Terms,
    /// How long this process has run. Time in which it was suspended counts against nobody.
    pub awake: Duration,
    /// The ranks that no longer listen, and whether each is proved to have cast no partial vote.
    pub gone: BTreeMap<usize, bool>,
    pub survivors: Option<Team>,
    pub is_released: bool,
    /// The highest number of a ballot that this rank has begun or heard of.
    pub ballots: u64,
    /// Notes to deliver, each with its audience.
    pub outbox: Vec<(Vec<usize>, Note)>,
}

impl Facts {
    pub fn send(&mut self, rank: usize, note: Note) {
        self.outbox.push((vec![rank], note));
    }
}
