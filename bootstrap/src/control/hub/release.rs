//! Deciding when the GPU work that the failure of a channel holds may run on.
//!
//! Released work sends unfinished data to its peers, whose own work may pass it on. So a release
//! waits until every rank has acknowledged every failure that it was sent. A rank first fails all
//! else that it has in flight, which brings in the next ranks, so chains of any length are covered.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub(super) struct Releases {
    /// How many failures each rank was sent.
    sent: BTreeMap<usize, u64>,
    /// The ranks that have yet to acknowledge them all.
    awaited: BTreeSet<usize>,
    excused: BTreeSet<usize>,
    /// The latest request of each rank that has one open.
    requests: BTreeMap<usize, u64>,
}

impl Releases {
    pub fn note_failure_sent(&mut self, rank: usize) {
        *self.sent.entry(rank).or_default() += 1;
        if !self.is_excused(rank) {
            self.awaited.insert(rank);
        }
    }

    pub fn acknowledge(&mut self, rank: usize, count: u64) {
        if count == self.sent.get(&rank).copied().unwrap_or(0) {
            self.awaited.remove(&rank);
        }
    }

    pub fn has_acknowledged(&self, rank: usize) -> bool {
        !self.awaited.contains(&rank)
    }

    pub fn is_excused(&self, rank: usize) -> bool {
        self.excused.contains(&rank)
    }

    /// Stops waiting for a rank that has left, for good.
    pub fn excuse(&mut self, rank: usize) {
        self.excused.insert(rank);
        self.awaited.remove(&rank);
    }

    pub fn ask(&mut self, rank: usize, request: u64) {
        self.requests.insert(rank, request);
    }

    /// Takes the requests that can be granted now.
    pub fn grant(&mut self) -> BTreeMap<usize, u64> {
        match self.awaited.is_empty() {
            true => std::mem::take(&mut self.requests),
            false => BTreeMap::new(),
        }
    }
}
