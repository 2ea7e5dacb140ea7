//! Following waits back from a rank that has failed, to the channels that it holds up.

use std::collections::{BTreeMap, HashMap, VecDeque, btree_map::Entry};
use std::iter::successors;

use super::view::ChannelView;
use crate::control::{ChannelId, Waiter};

pub(super) type Views = HashMap<ChannelId, ChannelView>;

/// Who waits for one rank, directly or through others.
pub(super) struct Waiters<'a> {
    /// For each such rank: how many steps away it is, where it waits, and for whom.
    next: BTreeMap<usize, (usize, &'a ChannelView, usize)>,
    culprit: usize,
}

impl<'a> Waiters<'a> {
    pub fn of(culprit: usize, views: &'a Views) -> Self {
        let mut channels_of = HashMap::<usize, Vec<&ChannelView>>::new();
        for view in views.values() {
            for &rank in view.views.keys() {
                channels_of.entry(rank).or_default().push(view);
            }
        }
        let (mut next, mut queue) = (BTreeMap::new(), VecDeque::from([(culprit, 0)]));
        while let Some((awaited, distance)) = queue.pop_front() {
            for &view in channels_of.get(&awaited).into_iter().flatten() {
                for rank in ahead_of(awaited, view).filter(|&rank| rank != culprit) {
                    if let Entry::Vacant(entry) = next.entry(rank) {
                        entry.insert((distance + 1, view, awaited));
                        queue.push_back((rank, distance + 1));
                    }
                }
            }
        }
        Self { next, culprit }
    }

    /// The shortest chain by which the culprit holds up a channel that it is no member of.
    pub fn chain_to(&self, channel: &ChannelView) -> Option<Vec<Waiter>> {
        let step = |&rank: &usize| Some((self.next.get(&rank)?, rank));
        let waiting = channel.views.keys().filter_map(step);
        let nearest = waiting.min_by_key(|((distance, ..), _)| distance)?;
        let steps = successors(Some(nearest), |((.., awaited), _)| step(awaited));
        let waiters = steps.map(|((_, view, _), rank)| view.waiter(rank));
        (!channel.views.contains_key(&self.culprit)).then(|| waiters.collect())
    }
}

/// The members that have issued what `peer` has yet to match.
pub(super) fn ahead_of(peer: usize, channel: &ChannelView) -> impl Iterator<Item = usize> {
    let theirs = &channel.views[&peer].progress;
    let members = channel.views.iter();
    let ahead = members
        .filter(move |&(&rank, view)| !view.left && view.progress.is_ahead(rank, peer, theirs));
    ahead.map(|(&rank, _)| rank)
}
