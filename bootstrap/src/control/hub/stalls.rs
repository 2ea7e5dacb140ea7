//! Following waits from a channel that has timed out, to the rank that holds it up.
//!
//! A rank that is behind need not be at fault. It may wait for another on its host or on its GPU, or
//! be dealing with an earlier failure. The one at fault is behind and has none of these excuses.

use std::collections::{BTreeMap, BTreeSet, VecDeque, btree_map::Entry};

use super::{
    blame::{Views, ahead_of},
    view::ChannelView,
};
use crate::control::{
    ChannelId, Failure, Waiter,
    failure::Cause,
    message::{Progress, Update},
};

#[derive(Default)]
pub(super) struct Stalls {
    /// Each rank with a channel on which its GPU work or a call stands still.
    stuck: BTreeSet<(usize, ChannelId)>,
    /// The last failure that each rank was sent.
    interruptions: BTreeMap<usize, Interruption>,
}

struct Interruption {
    channel: String,
    failure: Failure,
    /// The first that the rank issued afterwards, and where.
    sequel: Option<(ChannelId, Progress)>,
}

/// What counts as an excuse. Each is tried only if the ones before it lead to nobody.
#[derive(Clone, Copy, PartialEq)]
enum Excuses {
    Waits,
    /// The rank at fault may have GPU work of its own that never ends.
    WaitsOfHosts,
    /// A rank that skips work because of a failure, and goes on to its teardown, closes a circle of
    /// waits. So the failure counts until the peers have matched what the rank did next.
    UnmatchedSequels,
}

/// One rank's wait for another.
type Wait<'a> = (&'a ChannelView, usize);

impl Stalls {
    /// Takes note of a member's news. Until it `has_heard` of every failure, its progress may be older.
    pub fn observe(
        &mut self,
        rank: usize,
        channel: &ChannelView,
        update: &Update,
        has_heard: bool,
    ) {
        match update {
            Update::Stuck(true) => _ = self.stuck.insert((rank, channel.id)),
            Update::Stuck(false) | Update::Leave(_) => _ = self.stuck.remove(&(rank, channel.id)),
            Update::Progress(progress) if has_heard && !channel.failed => {
                if let Some(interruption) = self.interruptions.get_mut(&rank) {
                    (interruption.sequel).get_or_insert_with(|| (channel.id, progress.clone()));
                }
            }
            _ => {}
        }
    }

    /// Takes a failure that `channel` is about to announce. If it is a timeout that the hub has
    /// found itself, this puts the blame where the waits lead.
    pub fn explain(&mut self, failure: &mut Failure, channel: &ChannelView, views: &Views) {
        // A failure that a member has reported comes with its origin.
        if failure.origin.is_none() {
            [
                Excuses::Waits,
                Excuses::WaitsOfHosts,
                Excuses::UnmatchedSequels,
            ]
            .into_iter()
            .find_map(|excuses| self.trace(failure, channel, views, excuses));
            failure.origin = Some(channel.id);
        }
        let members = Vec::from_iter(channel.views.keys().copied());
        for &rank in &members {
            let interruption = Interruption {
                channel: channel.name.clone(),
                failure: failure.seen_by(channel.waiter(rank), &members),
                sequel: None,
            };
            self.interruptions.insert(rank, interruption);
        }
    }

    fn trace(
        &self,
        failure: &mut Failure,
        channel: &ChannelView,
        views: &Views,
        excuses: Excuses,
    ) -> Option<()> {
        let Cause::Timeout {
            behind, verdict, ..
        } = &mut failure.cause
        else {
            return Some(());
        };
        let first = behind.first().and_then(|rank| channel.views.get(rank));
        if first.is_some_and(|member| member.is_silent()) {
            return Some(());
        }
        let graph = Graph::new(self, channel, views, excuses);
        let (end, mut chain) = graph.search(behind, channel)?;
        let last = chain.last().map(|it| &it.channel);
        let late = graph.late.get(&end).into_iter().flatten();
        let late = late.min_by_key(|view| Some(&view.name) != last);
        let is_excuse = |it: &&&Interruption| late.is_none() || it.failure.culprit() != Some(end);
        if let Some(interruption) = graph.interrupted.get(&end).filter(is_excuse) {
            let (name, earlier) = (&interruption.channel, &interruption.failure);
            let culprit = earlier.culprit()?;
            if end != culprit {
                chain.extend_from_slice(&earlier.chain);
            }
            *verdict = match &earlier.cause {
                Cause::Timeout { verdict, .. } => verdict.clone(),
                _ => format!("rank {culprit} has already made `{name}` fail"),
            };
            (*behind, failure.chain) = (vec![culprit], chain);
        } else if behind.first() != Some(&end) {
            *verdict = format!("rank {end} is behind on `{}`", late?.name);
            (*behind, failure.chain) = (vec![end], chain);
        }
        Some(())
    }
}

/// Who waits for whom, on the channels that have yet to announce a failure.
struct Graph<'a> {
    stalls: &'a Stalls,
    channels: BTreeMap<usize, Vec<&'a ChannelView>>,
    /// The ranks that have yet to match another's operation, each with those channels.
    late: BTreeMap<usize, Vec<&'a ChannelView>>,
    /// The ranks that have yet to get over a failure.
    interrupted: BTreeMap<usize, &'a Interruption>,
    follows_gpus: bool,
}

impl<'a> Graph<'a> {
    fn new(
        stalls: &'a Stalls,
        timed_out: &ChannelView,
        views: &'a Views,
        excuses: Excuses,
    ) -> Self {
        let is_unmatched = |rank, (channel, issued): &(ChannelId, Progress)| {
            let mut members = views.get(channel).into_iter().flat_map(|it| &it.views);
            members.any(|(&peer, theirs)| issued.is_ahead(rank, peer, &theirs.progress))
        };
        let interruptions = stalls.interruptions.iter().map(|(&rank, it)| (rank, it));
        let interrupted = BTreeMap::from_iter(interruptions.filter(|(rank, it)| {
            (it.sequel.as_ref())
                .is_none_or(|it| excuses == Excuses::UnmatchedSequels && is_unmatched(*rank, it))
        }));
        let mut views = Vec::from_iter(views.values());
        views.retain(|view| !view.failed || view.id == timed_out.id);
        views.sort_by_key(|view| (view.id != timed_out.id, &view.name));
        let [mut channels, mut late] = [(); 2].map(|()| BTreeMap::<_, Vec<_>>::new());
        for view in views {
            for (&rank, member) in &view.views {
                channels.entry(rank).or_default().push(view);
                // The ranks that it has left waiting may have yet to hear of that.
                if member.left && ahead_of(rank, view).next().is_some() {
                    late.entry(rank).or_default().push(view);
                }
            }
            for rank in view.unmatched() {
                late.entry(rank).or_default().push(view);
            }
        }
        Self {
            stalls,
            channels,
            late,
            interrupted,
            follows_gpus: excuses != Excuses::WaitsOfHosts,
        }
    }

    /// A rank's host waits for the members that are behind it. Its GPU may wait for any member.
    fn waits_of(&self, rank: usize) -> Vec<Wait<'a>> {
        let (mut certain, mut possible) = (Vec::new(), Vec::new());
        for &view in self.channels.get(&rank).into_iter().flatten() {
            let ours = &view.views[&rank];
            let is_stuck = self.follows_gpus && self.stalls.stuck.contains(&(rank, view.id));
            for (&peer, theirs) in view.views.iter().filter(|it| *it.0 != rank) {
                if !ours.left && ours.progress.is_ahead(rank, peer, &theirs.progress) {
                    certain.push((view, peer));
                } else if is_stuck && !theirs.left {
                    possible.push((view, peer));
                }
            }
        }
        [certain, possible].concat()
    }

    /// The nearest rank that explains a timeout, and the way to it from a rank that is `behind`. If
    /// none is, the way begins at any member that waits.
    fn search(&self, behind: &[usize], channel: &ChannelView) -> Option<(usize, Vec<Waiter>)> {
        let is_interrupted = |rank: &usize| self.interrupted.contains_key(rank);
        let mut queue = VecDeque::from_iter(behind.iter().copied());
        if queue.is_empty() {
            let members = channel.views.keys().copied();
            queue.extend(members.filter(|it| is_interrupted(it) || !self.waits_of(*it).is_empty()));
        }
        let mut came_from: BTreeMap<_, Option<Waiter>> =
            queue.iter().map(|&it| (it, None)).collect();
        while let Some(rank) = queue.pop_front() {
            let waits = self.waits_of(rank);
            if is_interrupted(&rank) || waits.is_empty() && self.late.contains_key(&rank) {
                let back = |waiter: &Waiter| came_from[&waiter.rank].clone();
                let mut chain =
                    Vec::from_iter(std::iter::successors(came_from[&rank].clone(), back));
                chain.reverse();
                return Some((rank, chain));
            }
            for (view, peer) in waits {
                if let Entry::Vacant(entry) = came_from.entry(peer) {
                    entry.insert(Some(view.waiter(rank)));
                    queue.push_back(peer);
                }
            }
        }
        None
    }
}
