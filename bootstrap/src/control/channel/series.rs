//! Which of this rank's calls the hub must compare.
//!
//! A channel's collectives form one series, and so do the transfers from each rank to each other. All
//! ranks of a series predict its next call alike. A predicted call is launched at once, and any other
//! waits at the [gate](super::Gate). So two calls that differ never meet on the GPU.

use std::collections::BTreeSet;

use super::history::{History, LONG_MEMORY, SHORT_MEMORY};
use crate::operation::{Direction, Operation};

#[derive(Default)]
pub(crate) struct Series {
    /// The number of the latest call.
    pub latest: u64,
    history: History,
    /// Calls to come that a peer was let through for. They are compared even if they are predicted.
    promised: BTreeSet<u64>,
}

impl Series {
    /// Adds a call, and returns whether it must be compared.
    #[inline(always)]
    pub fn add(&mut self, call: &Operation) -> bool {
        let memory = match call.is_uneven_part() {
            true => SHORT_MEMORY,
            false => LONG_MEMORY,
        };
        self.latest += 1;
        let is_promised = !self.promised.is_empty() && self.promised.remove(&self.latest);
        !self.history.add(call, memory) || is_promised
    }

    /// The call with this number. If it has yet to be made, this promises that it will be compared.
    pub fn answer(&mut self, number: u64) -> Option<Operation> {
        let Some(age) = self.latest.checked_sub(number) else {
            self.promised.insert(number);
            return None;
        };
        Some(self.history.recall(age).unwrap_or(Operation::UNKNOWN))
    }
}

/// The series of one channel.
#[derive(Default)]
pub(crate) struct AllSeries {
    pub collectives: Series,
    /// Both directions for each member. It grows on first use.
    transfers: Vec<[Series; 2]>,
    /// How many of this rank's claims the hub has yet to clear.
    pub claims: usize,
}

impl AllSeries {
    #[inline]
    pub fn transfers(&mut self, member: usize, direction: Direction) -> &mut Series {
        if self.transfers.len() <= member {
            self.transfers.resize_with(member + 1, Default::default);
        }
        &mut self.transfers[member][direction as usize]
    }
}
