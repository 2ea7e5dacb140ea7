//! The hub's view of the whole job, and its answer to each message.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    time::Duration,
};

use super::{blame::Waiters, release::Releases, stalls::Stalls, view::ChannelView};
use crate::control::{
    Failure,
    failure::Cause,
    message::{ChannelId, JOB_CHANNEL, ToHub, ToMember, Update},
};

/// How long the survivors wait for a rank that was blamed for the failure but is still connected.
const SUSPECT_GRACE: Duration = Duration::from_secs(2);

pub(crate) struct Hub {
    size: usize,
    timeout: Duration,
    living: BTreeSet<usize>,
    views: HashMap<ChannelId, ChannelView>,
    stalls: Box<Stalls>,
    failed: bool,
    /// The ranks that were given up because they fell silent. They may still be running.
    silent: BTreeSet<usize>,
    releases: Releases,
    regrouping: Option<Regrouping>,
    /// Messages to deliver, each with its audience.
    pub outbox: VecDeque<(Vec<usize>, ToMember)>,
}

#[derive(Default)]
struct Regrouping {
    ports: BTreeMap<usize, u16>,
    suspects: BTreeSet<usize>,
    excluded: BTreeSet<usize>,
    age: Duration,
}

impl Hub {
    pub fn new(size: usize, living: BTreeSet<usize>, timeout: Duration) -> Self {
        Self {
            size,
            timeout,
            silent: BTreeSet::new(),
            releases: Releases::new(living.clone()),
            living,
            views: HashMap::new(),
            stalls: Box::default(),
            failed: false,
            regrouping: None,
            outbox: VecDeque::new(),
        }
    }

    pub fn handle(&mut self, rank: usize, message: ToHub) {
        if !self.living.contains(&rank) {
            return;
        }
        match message {
            ToHub::Heartbeat | ToHub::GiveUp => return,
            ToHub::Open {
                channel,
                kind,
                name,
                members,
                departed,
            } => {
                let view = self.views.entry(channel).or_insert_with(|| {
                    let members = members.unwrap_or_else(|| (0..self.size).collect());
                    let gone = members.iter().filter(|rank| !self.living.contains(rank));
                    let gone: Vec<_> = gone.copied().collect();
                    let mut view = ChannelView::new(channel, kind, name, members);
                    gone.into_iter().for_each(|rank| view.remove(rank));
                    view
                });
                departed.into_iter().for_each(|rank| view.remove(rank));
            }
            ToHub::About(channel, update) => {
                let Some(view) = self.views.get_mut(&channel) else {
                    if let Update::Overdue { what, after } = update {
                        let verdict = "every rank has left, so the library itself is stuck".into();
                        let (behind, history) = Default::default();
                        let cause = Cause::Timeout {
                            what,
                            after,
                            behind,
                            verdict,
                            history,
                        };
                        self.send(vec![rank], ToMember::Failed(channel, cause.into()));
                    }
                    return;
                };
                let has_heard = self.releases.has_acknowledged(rank);
                self.stalls.observe(rank, view, &update, has_heard);
                if let Some(message) = view.handle(rank, update) {
                    self.announce(channel, message);
                }
                if self.views[&channel].is_empty() {
                    self.views.remove(&channel);
                }
            }
            ToHub::Fail(failure) => self.fail(failure),
            ToHub::Regroup {
                port,
                suspects,
                excluded,
            } => {
                let regrouping = self.regrouping.get_or_insert_default();
                regrouping.ports.insert(rank, port);
                regrouping.suspects.extend(suspects);
                regrouping.excluded.extend(excluded);
            }
            ToHub::Acknowledge(count) => self.releases.acknowledge(rank, count),
            ToHub::AskRelease(request) => self.releases.ask(rank, request),
            ToHub::Goodbye => {
                self.remove(rank);
                self.releases.excuse(rank);
            }
        }
        self.conclude();
    }

    /// A rank's connection has closed without a goodbye.
    pub fn lose(&mut self, rank: usize, reason: &str) {
        self.give_up_on(rank, reason);
        self.releases.excuse(rank);
        self.conclude();
    }

    /// A rank has not been heard for too long.
    pub fn give_up_on(&mut self, rank: usize, reason: &str) {
        if self.living.contains(&rank) {
            self.fail(Failure::rank(rank, reason));
            self.remove(rank);
            self.silent.insert(rank);
            self.conclude();
        }
    }

    pub fn tick(&mut self, elapsed: Duration) {
        let views = self.views.iter_mut().filter(|_| !self.failed);
        let news = views.filter_map(|(&id, view)| Some((id, view.tick(elapsed, self.timeout)?)));
        for (channel, message) in news.collect::<Vec<_>>() {
            self.announce(channel, message);
        }
        if let Some(regrouping) = &mut self.regrouping {
            regrouping.age += elapsed;
        }
        self.conclude();
    }

    /// Answers the questions that were waiting for other ranks.
    fn conclude(&mut self) {
        self.regroup();
        for (rank, request) in self.releases.grant() {
            self.send(vec![rank], ToMember::Release(request));
        }
    }

    /// Sends the members of a channel what its view has concluded.
    fn announce(&mut self, channel: ChannelId, mut message: ToMember) {
        let view = &self.views[&channel];
        if let ToMember::Failed(_, failure) = &mut message {
            self.stalls.explain(failure, view, &self.views);
        }
        self.send(view.audience(&message), message);
    }

    fn send(&mut self, audience: Vec<usize>, message: ToMember) {
        if matches!(message, ToMember::Failed(..) | ToMember::JobFailed(..)) {
            let living = audience.iter().filter(|rank| self.living.contains(rank));
            living.for_each(|&rank| self.releases.note_failure_sent(rank));
        }
        self.outbox.push_back((audience, message));
    }

    fn broadcast(&mut self, message: ToMember) {
        self.send(self.living.iter().copied().collect(), message);
    }

    fn fail(&mut self, failure: Failure) {
        if std::mem::replace(&mut self.failed, true) {
            return;
        }
        let waiters = failure.culprit().map(|rank| Waiters::of(rank, &self.views));
        let mut chains = BTreeMap::<usize, Vec<_>>::new();
        for (&id, view) in &self.views {
            let chain = waiters.as_ref().map(|it| it.chain_to(view));
            if let Some(chain) = chain.filter(|chain| !chain.is_empty()) {
                for &rank in view.views.keys() {
                    chains.entry(rank).or_default().push((id, chain.clone()));
                }
            }
        }
        for rank in self.living.clone() {
            let chains = chains.remove(&rank).unwrap_or_default();
            self.send(vec![rank], ToMember::JobFailed(failure.clone(), chains));
        }
    }

    fn remove(&mut self, rank: usize) {
        self.broadcast(ToMember::Gone(rank));
        self.living.remove(&rank);
        self.views.retain(|_, view| {
            view.remove(rank);
            !view.is_empty()
        });
    }

    /// Announces the survivors once nobody else can be expected.
    fn regroup(&mut self) {
        let Some(regrouping) = &self.regrouping else {
            return;
        };
        let job = self.views.get(&JOB_CHANNEL);
        let awaited = |rank: &usize| {
            !regrouping.ports.contains_key(rank)
                && !regrouping.excluded.contains(rank)
                && job.is_some_and(|job| job.holds(*rank))
                && (regrouping.age < SUSPECT_GRACE || !regrouping.suspects.contains(rank))
        };
        if regrouping.age < self.timeout && self.living.iter().any(awaited) {
            return;
        }
        let survivors = regrouping
            .ports
            .iter()
            .filter(|(rank, _)| self.living.contains(rank));
        let (ranks, ports): (Vec<usize>, Vec<u16>) = survivors.unzip();
        self.regrouping = None;
        if let Some(&port) = ports.first() {
            self.broadcast(ToMember::Regrouped { ranks, port });
            self.silent
                .iter()
                .for_each(|&rank| self.releases.excuse(rank));
        }
    }
}
