//! This rank's side of comparing calls: its claims, and its answers to the hub.

use super::{ChannelState, state::Locked};
use crate::{
    control::message::{Place, Transfer, Update},
    operation::{Direction, Operation},
};

impl ChannelState {
    /// Adds the collective that was just counted. Returns whether there is news for the hub.
    #[inline(always)]
    pub fn compare_collective(&self, locked: &mut Locked, operation: &Operation) -> bool {
        let is_new = locked.series.collectives.add(operation);
        if is_new {
            self.claim_collective(locked);
        }
        is_new
    }

    /// It reads the call back from the series, so that a predicted one need never be built in memory.
    #[cold]
    fn claim_collective(&self, locked: &mut Locked) {
        let series = &mut locked.series.collectives;
        let number = series.latest;
        let call = series.answer(number).expect("it has just been added");
        self.claim(locked, call, |ticket| Update::Collective {
            ticket,
            number,
            call: call.into(),
        });
    }

    /// Adds this rank's halves of some transfers, each with a member and its own count. Returns
    /// whether there is news for the hub.
    #[inline]
    pub fn compare_transfers(
        &self,
        locked: &mut Locked,
        operation: Operation,
        halves: impl IntoIterator<Item = (usize, Direction, usize)>,
    ) -> bool {
        let mut new = Vec::new();
        for (member, direction, count) in halves {
            let (series, peer) = (
                locked.series.transfers(member, direction),
                self.members[member],
            );
            if peer != self.own_rank && series.add(&Operation { count, ..operation }) {
                let (from, to) = match direction {
                    Direction::Send => (self.own_rank, peer),
                    Direction::Receive => (peer, self.own_rank),
                };
                let index = series.latest;
                new.push((Transfer { from, to, index }, count));
            }
        }
        let is_new = !new.is_empty();
        if is_new {
            self.claim(locked, operation, |ticket| Update::Transfers {
                ticket,
                call: operation.into(),
                halves: new,
            });
        }
        is_new
    }

    #[cold]
    fn claim(&self, locked: &mut Locked, call: Operation, update: impl FnOnce(u64) -> Update) {
        let ticket = self.family.gate.take_ticket(&call);
        locked.contributions.push(update(ticket));
        locked.series.claims += 1;
    }

    /// Takes the hub's word that a claim can meet no other call. Returns whether the channel has been
    /// dropped, and so was perhaps kept only for this.
    pub fn clear(&self, ticket: u64) -> bool {
        self.family.gate.clear(ticket);
        let mut locked = self.lock();
        locked.series.claims -= 1;
        locked.closing.is_dropped
    }

    /// Tells the hub what this rank has called at these places, or promises to.
    pub fn answer(&self, places: Vec<Place>) {
        let locked = &mut *self.lock();
        let mut call_at = |place| match place {
            Place::Collective(number) if !self.compares => locked.counts.recall(number),
            Place::Collective(number) => locked.series.collectives.answer(number),
            Place::Transfer(Transfer { from, to, index }) => {
                let (peer, direction) = match from == self.own_rank {
                    true => (to, Direction::Send),
                    false => (from, Direction::Receive),
                };
                let member = self.members.iter().position(|&rank| rank == peer)?;
                locked.series.transfers(member, direction).answer(index)
            }
        };
        let answer = |place| (place, call_at(place).map(Into::into));
        let answers = places.into_iter().map(answer).collect();
        // Behind the claims, so that the hub has those first.
        locked.contributions.push(Update::Answers(answers));
    }
}
