//! The hub's view of the whole job, and its answer to each message.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    time::Duration,
};

use super::view::ChannelView;
use crate::control::{
    Failure,
    message::{ChannelId, JOB_CHANNEL, ToHub, ToMember, Update},
};

/// How long the survivors wait for a rank that was blamed for the failure but is still connected.
const SUSPECT_GRACE: Duration = Duration::from_secs(2);

pub(crate) struct Hub {
    size: usize,
    timeout: Duration,
    living: BTreeSet<usize>,
    views: HashMap<ChannelId, ChannelView>,
    failed: bool,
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
            living,
            views: HashMap::new(),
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
                members,
                departed,
            } => {
                let view = self.views.entry(channel).or_insert_with(|| {
                    let members = members.unwrap_or_else(|| (0..self.size).collect());
                    let gone = members.iter().filter(|rank| !self.living.contains(rank));
                    let gone: Vec<_> = gone.copied().collect();
                    let mut view = ChannelView::new(channel, kind, members);
                    gone.into_iter().for_each(|rank| view.remove(rank));
                    view
                });
                departed.into_iter().for_each(|rank| view.remove(rank));
            }
            ToHub::About(channel, update) => {
                let Some(view) = self.views.get_mut(&channel) else {
                    if let Update::Overdue { what, after } = update {
                        let report = "every rank has left, so the library itself is stuck".into();
                        let failure = Failure::Timeout {
                            what,
                            after,
                            behind: Vec::new(),
                            report,
                        };
                        self.outbox
                            .push_back((vec![rank], ToMember::Failed(Some(channel), failure)));
                    }
                    return;
                };
                if let Some(message) = view.handle(rank, update) {
                    self.outbox.push_back((view.audience(&message), message));
                }
                if view.is_empty() {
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
            ToHub::Goodbye => self.remove(rank),
        }
        self.regroup();
    }

    /// A rank has vanished without a goodbye.
    pub fn lose(&mut self, rank: usize, reason: &str) {
        if self.living.contains(&rank) {
            self.fail(Failure::rank(rank, reason));
            self.remove(rank);
            self.regroup();
        }
    }

    pub fn tick(&mut self, elapsed: Duration) {
        for view in self.views.values_mut().filter(|_| !self.failed) {
            if let Some(message) = view.tick(elapsed, self.timeout) {
                self.outbox.push_back((view.audience(&message), message));
            }
        }
        if let Some(regrouping) = &mut self.regrouping {
            regrouping.age += elapsed;
        }
        self.regroup();
    }

    fn broadcast(&mut self, message: ToMember) {
        self.outbox
            .push_back((self.living.iter().copied().collect(), message));
    }

    fn fail(&mut self, failure: Failure) {
        if !std::mem::replace(&mut self.failed, true) {
            self.broadcast(ToMember::Failed(None, failure));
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
        }
    }
}
