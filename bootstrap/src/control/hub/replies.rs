//! What comparing has to say to single members of a channel.

use std::collections::BTreeMap;

use crate::control::message::{ChannelId, Notice, Place, ToMember};

/// Messages to deliver, each with its audience.
pub(super) type Outbox = Vec<(Vec<usize>, ToMember)>;

#[derive(Default)]
pub(super) struct Replies {
    /// The members whose claims are cleared, with their tickets.
    pub cleared: Vec<(usize, u64)>,
    questions: BTreeMap<usize, Vec<Place>>,
}

impl Replies {
    pub fn ask(&mut self, rank: usize, place: Place) {
        self.questions.entry(rank).or_default().push(place);
    }

    pub fn send(self, channel: ChannelId, outbox: &mut Outbox) {
        let cleared = (self.cleared.into_iter()).map(|(rank, it)| (rank, Notice::Cleared(it)));
        let questions = (self.questions.into_iter()).map(|(rank, it)| (rank, Notice::Ask(it)));
        let address = |(rank, notice)| (vec![rank], ToMember::About(channel, notice));
        outbox.extend(cleared.chain(questions).map(address));
    }
}
