//! The hub's view of the whole job, and its answer to each message.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use super::{
    blame::Waiters, release::Releases, replies::Outbox, stalls::Stalls, view::ChannelView,
};
use crate::control::{
    Failure,
    message::{ChannelId, Notice, ToHub, ToMember, Update},
};

pub(crate) struct Hub {
    size: usize,
    timeout: Duration,
    /// The ranks that have neither left nor been lost.
    pub living: BTreeSet<usize>,
    /// Once the job has failed there are none, and the recovery protocol takes over the releases.
    views: HashMap<ChannelId, ChannelView>,
    stalls: Stalls,
    failed: bool,
    releases: Releases,
    pub outbox: Outbox,
}

impl Hub {
    pub fn new(size: usize, timeout: Duration) -> Self {
        Self {
            size,
            timeout,
            living: (0..size).collect(),
            views: HashMap::new(),
            stalls: Stalls::default(),
            failed: false,
            releases: Releases::default(),
            outbox: Vec::new(),
        }
    }

    pub fn handle(&mut self, rank: usize, message: ToHub) {
        match message {
            ToHub::Goodbye { is_exposed } => {
                self.living.remove(&rank);
                if !is_exposed {
                    self.releases.excuse(rank);
                }
                self.views.retain(|_, view| {
                    view.write_off(rank, &mut self.outbox);
                    !view.is_empty()
                });
                self.send(vec![rank], ToMember::Farewell);
            }
            ToHub::Fail(failure) => self.fail(failure),
            _ if self.failed || !self.living.contains(&rank) => {}
            ToHub::Open {
                channel,
                kind,
                name,
                members,
            } => {
                self.views.entry(channel).or_insert_with(|| {
                    let members = members.unwrap_or_else(|| (0..self.size).collect());
                    let mut view = ChannelView::new(channel, kind, name, members.clone());
                    let gone = members.into_iter().filter(|it| !self.living.contains(it));
                    gone.for_each(|rank| view.write_off(rank, &mut self.outbox));
                    view
                });
            }
            ToHub::About(channel, update) => self.update(rank, channel, update),
            ToHub::Acknowledge(count) => self.releases.acknowledge(rank, count),
            ToHub::AskRelease(request) => self.releases.ask(rank, request),
        }
        self.grant_releases();
    }

    fn grant_releases(&mut self) {
        if !self.failed {
            for (rank, request) in self.releases.grant() {
                self.send(vec![rank], ToMember::Release(request));
            }
        }
    }

    /// Fails the job, unless the rank has said goodbye.
    pub fn lose(&mut self, rank: usize, reason: &str) {
        if self.living.contains(&rank) {
            self.fail(Failure::rank(rank, reason));
            self.living.remove(&rank);
        }
        self.releases.excuse(rank);
        self.grant_releases();
    }

    pub fn tick(&mut self, elapsed: Duration) {
        let (timeout, outbox) = (self.timeout, &mut self.outbox);
        let views = self.views.iter_mut();
        let news = views.filter_map(|(&id, view)| Some((id, view.tick(elapsed, timeout, outbox)?)));
        for (channel, message) in news.collect::<Vec<_>>() {
            self.announce(channel, message);
        }
        self.views.retain(|_, view| !view.is_empty());
    }

    fn update(&mut self, rank: usize, channel: ChannelId, update: Update) {
        let Some(view) = self.views.get_mut(&channel) else {
            if let Update::Overdue(wait) = update {
                let verdict = "every rank has left, so the library itself is stuck".into();
                let notice = Notice::Failed(wait.blame(Vec::new(), verdict, String::new()));
                self.send(vec![rank], ToMember::About(channel, notice));
            }
            return;
        };
        let has_heard = self.releases.has_acknowledged(rank);
        self.stalls.observe(rank, view, &update, has_heard);
        if let Some(message) = view.handle(rank, update, &mut self.outbox) {
            self.announce(channel, message);
        }
        if self.views[&channel].is_empty() {
            self.views.remove(&channel);
        }
    }

    /// Sends the members of a channel what its view has concluded.
    fn announce(&mut self, channel: ChannelId, mut notice: Notice) {
        let view = &self.views[&channel];
        if let Notice::Failed(failure) = &mut notice {
            self.stalls.explain(failure, view, &self.views);
        }
        self.send(view.audience(&notice), ToMember::About(channel, notice));
    }

    fn send(&mut self, audience: Vec<usize>, message: ToMember) {
        if let ToMember::About(_, Notice::Failed(_)) = message {
            (audience.iter()).for_each(|&rank| self.releases.note_failure_sent(rank));
        }
        self.outbox.push((audience, message));
    }

    fn fail(&mut self, failure: Failure) {
        if std::mem::replace(&mut self.failed, true) {
            return;
        }
        let waiters = failure.culprit().map(|rank| Waiters::of(rank, &self.views));
        let mut chains = BTreeMap::<usize, Vec<_>>::new();
        for (&id, view) in &self.views {
            if let Some(chain) = waiters.as_ref().and_then(|it| it.chain_to(view)) {
                for &rank in view.views.keys() {
                    chains.entry(rank).or_default().push((id, chain.clone()));
                }
            }
        }
        for rank in Vec::from_iter((0..self.size).filter(|&it| !self.releases.is_excused(it))) {
            let chains = chains.remove(&rank).unwrap_or_default();
            self.send(vec![rank], ToMember::JobFailed(failure.clone(), chains));
        }
        self.views.clear();
    }
}
