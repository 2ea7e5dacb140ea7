//! Connections, which NCCL makes when an operation first needs them. That call blocks the host until
//! the peers have made theirs.

use std::sync::Arc;

use super::communicator::Communicator;
use crate::ffi::{Result, lock};
use crate::mail;
use crate::task::Work;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Link {
    /// Among all ranks, for the collectives that are not made of transfers.
    Ring,
    To(usize),
    From(usize),
}

impl Link {
    /// The work of connecting, unless that has been done.
    pub fn connect(self, communicator: &Arc<Communicator>) -> Option<Work> {
        let is_new = lock(&communicator.links).insert(self);
        is_new.then(|| Box::pin(self.meet(communicator.clone())) as Work)
    }

    async fn meet(self, communicator: Arc<Communicator>) -> Result {
        let (rank, size) = (communicator.rank(), communicator.size());
        let (peers, ours, theirs) = match self {
            Self::Ring => (0..size, "ring", "ring"),
            Self::To(peer) => (peer..peer + 1, "send", "receive"),
            Self::From(peer) => (peer..peer + 1, "receive", "send"),
        };
        let peers = peers.filter(|&peer| peer != rank);
        let topic = |side, from, to| communicator.host.topic.and(("link", side, from, to));
        mail::post(peers.clone().map(|peer| topic(ours, rank, peer)), &[])?;
        for peer in peers {
            mail::take(topic(theirs, peer, rank)).await?;
        }
        Ok(())
    }
}
