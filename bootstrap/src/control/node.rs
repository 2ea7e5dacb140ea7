//! All that one rank does in the control plane, with no I/O and no clock.

use std::{mem, sync::Arc, time::Duration};

use super::{
    Failure,
    hub::Hub,
    member::Member,
    message::{Message, STAYS_HELD, ToMember},
};
use crate::{
    net::News,
    recovery::{QUIET, Recovery, Terms},
};

/// The time between two looks at the clocks.
pub(super) const TICK: Duration = Duration::from_millis(100);

const DIED: &str = "was killed, crashed or lost its connection";

/// Carries messages to other ranks, each once and in order.
pub(super) trait Network {
    fn send(&mut self, audience: &[usize], message: &Message);

    /// Gives what was sent to the system, where it outlasts this process.
    fn flush(&mut self);
}

pub(super) struct Node {
    pub member: Arc<Member>,
    terms: Terms,
    hub: Option<Hub>,
    pub recovery: Recovery,
    /// These two are times for which the process has run.
    hub_heard: Duration,
    last_tick: Duration,
    is_hub_lost: bool,
    has_spread_failure: bool,
}

impl Node {
    /// No other rank has begun before `earliest`.
    pub fn new(member: Arc<Member>, lease: Duration, earliest: Duration, now: Duration) -> Self {
        let (rank, size, timeout) = (member.rank, member.size, member.timeout);
        let terms = Terms {
            rank,
            size,
            timeout,
            lease,
        };
        Self {
            member,
            terms,
            hub: (rank == 0).then(|| Hub::new(size, timeout)),
            recovery: Recovery::new(terms, earliest, now),
            hub_heard: Duration::ZERO,
            last_tick: Duration::ZERO,
            is_hub_lost: false,
            has_spread_failure: false,
        }
    }

    /// Takes news of a peer. The clock must have been read after it came.
    pub fn handle(&mut self, peer: usize, news: News<Message>, now: Duration) {
        let awake = self.recovery.advance(now);
        let message = match news {
            News::Message(message) => message,
            News::Broken => return self.lose(peer, DIED),
            News::Refused => {
                self.recovery.note_refusal(peer);
                return self.lose(peer, DIED);
            }
        };
        if peer == 0 {
            self.hub_heard = awake;
        }
        match (message, &mut self.hub) {
            (Message::ToHub(message), Some(hub)) => hub.handle(peer, message),
            (Message::ToHub(_), None) => {}
            (Message::ToMember(message), _) => self.member.receive(message),
            (Message::JobFailed(failure), _) => self.member.fail_job(failure, &[]),
            (Message::Recovery(note), _) => self.recovery.hear(peer, note),
        }
    }

    /// Does all that is due. Returns false once this rank has left and owes nothing more.
    pub fn step(&mut self, now: Duration, network: &mut impl Network) -> bool {
        let awake = self.recovery.advance(now);
        let ticks = awake - self.last_tick >= TICK;
        if ticks {
            let elapsed = awake - mem::replace(&mut self.last_tick, awake);
            self.tick(awake, elapsed);
        }
        for (audience, note) in self.recovery.step(&self.member.situation()) {
            network.send(&audience, &Message::Recovery(note));
        }
        self.spread_failure(network);
        self.relay(ticks, network);
        let is_deserted = self.member.state().got_farewell && self.is_deserted();
        if is_deserted {
            self.relay(false, network);
        }
        // Only now, since the program may end the process as soon as it has its answer.
        let (verdict, is_released) = (self.recovery.take_verdict(), self.recovery.is_released());
        let is_done = is_deserted || self.is_hub_lost && self.member.state().reported.goodbye;
        self.member.conclude(verdict, is_released, is_done);
        !is_done
    }

    /// Whether this rank may come to hold a link to every other.
    pub fn may_lead(&self) -> bool {
        self.hub.is_some() || self.is_hub_lost || self.recovery.is_leading()
    }

    fn tick(&mut self, awake: Duration, elapsed: Duration) {
        self.member.watch(elapsed);
        let silences: Vec<_> = match &mut self.hub {
            Some(hub) => {
                hub.tick(elapsed);
                let silence = |&rank| Some((rank, self.recovery.silence(rank)?));
                hub.living.iter().filter_map(silence).collect()
            }
            None => vec![(0, awake - self.hub_heard)],
        };
        for (rank, silence) in silences {
            if silence >= self.terms.patience()
                || silence >= QUIET && self.recovery.is_left_behind(rank)
            {
                let why = "stopped responding: its process is frozen or its host is unreachable";
                self.lose(rank, &format!("{why}{STAYS_HELD}"));
            }
        }
    }

    fn lose(&mut self, rank: usize, reason: &str) {
        if let Some(hub) = &mut self.hub {
            hub.lose(rank, reason);
        } else if rank == 0
            && !mem::replace(&mut self.is_hub_lost, true)
            // The hub may end as soon as it has this rank's goodbye.
            && !self.member.state().reported.goodbye
        {
            self.member.fail_job(Failure::rank(0, reason), &[]);
        }
    }

    /// A rank that leads in place of rank 0 tells all why, so that none has to find out alone.
    fn spread_failure(&mut self, network: &mut impl Network) {
        if self.is_hub_lost
            && self.recovery.is_leading()
            && !mem::replace(&mut self.has_spread_failure, true)
            && let Some(failure) = self.member.state().failure.clone()
        {
            let others = (0..self.terms.size).filter(|&rank| rank != self.terms.rank);
            network.send(&Vec::from_iter(others), &Message::JobFailed(failure));
        }
    }

    /// Passes this rank's news to the hub, and the hub's to the ranks, until there is none.
    fn relay(&mut self, with_progress: bool, network: &mut impl Network) {
        loop {
            for message in self.member.report(with_progress) {
                match &mut self.hub {
                    Some(hub) => hub.handle(0, message),
                    None => network.send(&[0], &Message::ToHub(message)),
                }
            }
            let outbox = self.hub.as_mut().map(|hub| mem::take(&mut hub.outbox));
            let mut own = Vec::<ToMember>::new();
            for (mut audience, message) in outbox.into_iter().flatten() {
                own.extend(audience.contains(&0).then(|| message.clone()));
                audience.retain(|&rank| rank != 0);
                network.send(&audience, &Message::ToMember(message));
            }
            // The others come first: once this rank has its result, it may die at any moment.
            network.flush();
            if own.is_empty() {
                return;
            }
            own.into_iter().for_each(|it| self.member.receive(it));
        }
    }

    /// Whether nobody needs this rank as the hub. Ranks that were left behind may never leave.
    fn is_deserted(&mut self) -> bool {
        let Some(hub) = &mut self.hub else {
            return true;
        };
        let is_deserted = (hub.living.iter()).all(|&rank| self.recovery.is_left_behind(rank));
        if let Some(&rank) = hub.living.first().filter(|_| is_deserted) {
            hub.lose(rank, "was left behind, and the survivors have finished");
        }
        is_deserted
    }
}
