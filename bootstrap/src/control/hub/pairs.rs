//! Comparing the two halves of each transfer. A half that is missing is asked for, as the call of a
//! [collective](super::gatherings) is.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
    time::Duration,
};

use super::{diagnosis::MemberViews, replies::Replies};
use crate::{
    control::{
        Failure,
        message::{Call, INQUIRY, Place, Transfer},
    },
    operation::Operation,
};

/// The halves that await their other half.
#[derive(Default)]
pub(super) struct Pairs(HashMap<Transfer, Half>);

struct Half {
    rank: usize,
    call: Arc<Call>,
    count: usize,
    /// The claim's ticket, which is cleared when no half has it any more.
    ticket: Option<Arc<u64>>,
    is_asked: bool,
    /// The time since the other rank left.
    deserted_for: Duration,
}

impl Pairs {
    /// Takes a rank's halves, each with its own count.
    pub fn add(
        &mut self,
        (rank, ticket): (usize, u64),
        call: Call,
        halves: Vec<(Transfer, usize)>,
        replies: &mut Replies,
    ) -> Result<(), Box<Failure>> {
        let (call, ticket) = (Arc::new(call), Arc::new(ticket));
        for (transfer, count) in halves {
            match self.0.entry(transfer) {
                Entry::Occupied(other) => other.remove().meet(transfer, &call, count, replies)?,
                Entry::Vacant(place) => {
                    place.insert(Half {
                        rank,
                        call: Arc::clone(&call),
                        count,
                        ticket: Some(Arc::clone(&ticket)),
                        is_asked: false,
                        deserted_for: Duration::ZERO,
                    });
                }
            }
        }
        clear(rank, Some(ticket), replies);
        Ok(())
    }

    /// Takes the half that a rank has issued without a claim, or else its promise.
    pub fn answer(
        &mut self,
        transfer: Transfer,
        call: Option<Call>,
        replies: &mut Replies,
    ) -> Result<(), Box<Failure>> {
        // The rank's claim may have crossed the question.
        let Entry::Occupied(mut other) = self.0.entry(transfer) else {
            return Ok(());
        };
        match call {
            Some(call) => other.remove().meet(transfer, &call, call.count, replies)?,
            None => clear(other.get().rank, other.get_mut().ticket.take(), replies),
        }
        Ok(())
    }

    /// Asks for the halves that are missing, and fails one that can no longer come.
    pub fn tick(
        &mut self,
        elapsed: Duration,
        views: &MemberViews,
        replies: &mut Replies,
    ) -> Option<Failure> {
        for (&transfer, half) in self.0.iter_mut().filter(|it| it.1.ticket.is_some()) {
            let peer = match half.rank == transfer.from {
                true => transfer.to,
                false => transfer.from,
            };
            if views.get(&peer)?.left {
                // If it left before this transfer, the other rank fails by itself meanwhile.
                half.deserted_for += elapsed;
                if half.deserted_for >= INQUIRY {
                    return Some(half.mismatch(transfer, Operation::UNKNOWN.into()));
                }
            } else if !std::mem::replace(&mut half.is_asked, true) {
                replies.ask(peer, Place::Transfer(transfer));
            }
        }
        None
    }

    /// Whether a member waits at its gate.
    pub fn holds_any(&self) -> bool {
        self.0.values().any(|half| half.ticket.is_some())
    }
}

fn clear(rank: usize, ticket: Option<Arc<u64>>, replies: &mut Replies) {
    let ticket = ticket.and_then(Arc::into_inner);
    replies.cleared.extend(ticket.map(|ticket| (rank, ticket)));
}

impl Half {
    fn meet(
        self,
        transfer: Transfer,
        call: &Call,
        count: usize,
        replies: &mut Replies,
    ) -> Result<(), Box<Failure>> {
        if (count, &call.dtype) != (self.count, &self.call.dtype) {
            let call = call.clone();
            return Err(self.mismatch(transfer, Call { count, ..call }).into());
        }
        clear(self.rank, self.ticket, replies);
        Ok(())
    }

    fn mismatch(&self, Transfer { from, to, index }: Transfer, other: Call) -> Failure {
        let own = Call {
            count: self.count,
            ..Call::clone(&self.call)
        };
        let (send, receive) = match self.rank == from {
            true => (own, other),
            false => (other, own),
        };
        let detail = match send.name == Operation::PART.name && send.name == receive.name {
            true => format!(
                "rank {from} sends {} elements to rank {to}, which expects {}; exchange the counts \
                 first",
                send.count, receive.count
            ),
            false => format!("rank {from} called {send}, rank {to} {receive}"),
        };
        let detail = format!("{detail} (counting the transfers from one to the other)");
        Failure::mismatch(index, from.max(to), detail)
    }
}
