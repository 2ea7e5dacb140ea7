//! One rank's part in the protocol: following a leader, becoming one, and voting.

use std::{collections::BTreeMap, mem, time::Duration};

use super::{
    facts::{Facts, QUIET, Terms},
    leader::Leader,
    lease::Lease,
    note::{Call, Note, Stance, Status},
    paxos::{Acceptor, Request, Team, includes},
};

/// A longer gap between two readings of the clock means that the process was suspended.
const LONGEST_STEP: Duration = Duration::from_millis(500);

/// How long each lower rank that may be alive is given to take the lead.
const STAGGER: Duration = Duration::from_millis(100);

/// What the protocol must know of the rank's program.
#[derive(Clone, Default)]
pub(crate) struct Situation {
    /// While it asks to go on: the port on which it would listen, and the ranks that were blamed.
    pub request: Option<(u16, Vec<usize>)>,
    /// It has dropped the job, so it will never ask.
    pub has_left: bool,
    /// It is about to stop listening.
    pub is_leaving: bool,
    pub has_failed: bool,
    /// See [`Status::is_settled`].
    pub is_settled: bool,
}

/// The answer to a rank that asks to go on.
#[derive(Clone, Debug)]
pub(crate) enum Verdict {
    /// No rank of the team has begun its new job before `earliest`.
    Survives {
        team: Team,
        earliest: Duration,
    },
    Excluded,
    /// Only these ranks ask. The rank may ask again.
    Minority(Vec<usize>),
}

pub(crate) struct Recovery {
    facts: Facts,
    now: Duration,
    lease: Lease,
    acceptor: Acceptor,
    first_vote: Option<Duration>,
    /// The latest request of each leader, if it waits for the lease to lapse.
    deferred: BTreeMap<usize, Request>,
    minority: Option<Vec<usize>>,
    status: Status,
    /// The lowest rank that has called of late, and when.
    followed: (usize, Duration),
    /// When every rank was last known to be in touch.
    all_heard: Duration,
    /// Whether another rank is looking for a leader.
    is_summoned: bool,
    /// Since when a leader has been lacking, and the last lower rank that was asked to be it.
    vacancy: Option<(Duration, Option<usize>)>,
    leader: Option<Leader>,
    terms_led: u64,
}

impl Recovery {
    /// Times are those of a clock that runs on while the process is suspended. No other rank has
    /// begun before `earliest`.
    pub fn new(terms: Terms, earliest: Duration, now: Duration) -> Self {
        let facts = Facts {
            terms,
            awake: Duration::ZERO,
            gone: BTreeMap::new(),
            survivors: None,
            is_released: false,
            ballots: 0,
            outbox: Vec::new(),
        };
        Self {
            leader: (terms.rank == 0).then(|| Leader::new(0, Duration::ZERO, &facts)),
            facts,
            now,
            lease: Lease::new(terms.lease, earliest, now),
            acceptor: Acceptor::default(),
            first_vote: None,
            deferred: BTreeMap::new(),
            minority: None,
            status: Status::default(),
            followed: (0, Duration::ZERO),
            all_heard: Duration::ZERO,
            is_summoned: false,
            vacancy: None,
            terms_led: 0,
        }
    }

    /// Sets the clock, which must have been read after the event that is passed next. Gives the
    /// time for which the process has run.
    pub fn advance(&mut self, now: Duration) -> Duration {
        self.facts.awake += (now - mem::replace(&mut self.now, now)).min(LONGEST_STEP);
        self.facts.awake
    }

    /// How long a rank has not answered this one's calls, if this one leads.
    pub fn silence(&self, rank: usize) -> Option<Duration> {
        Some(self.facts.awake - self.leader.as_ref()?.heard(rank))
    }

    pub fn is_leading(&self) -> bool {
        self.leader.is_some()
    }

    /// Whether the survivors are known, and `rank` is none of them.
    pub fn is_left_behind(&self, rank: usize) -> bool {
        (self.facts.survivors.as_ref()).is_some_and(|team| !includes(team, rank))
    }

    /// Whether the GPU work that the job's failure holds may run on.
    pub fn is_released(&self) -> bool {
        self.facts.is_released
    }

    pub fn take_verdict(&mut self) -> Option<Verdict> {
        // A team is first proposed when all its ranks have voted.
        let earliest = self.first_vote.unwrap_or_default();
        let minority = self.minority.take();
        match self.facts.survivors.clone() {
            Some(team) if includes(&team, self.facts.terms.rank) => {
                Some(Verdict::Survives { team, earliest })
            }
            None if self.status.stance != Stance::Dismissed => minority.map(Verdict::Minority),
            _ => Some(Verdict::Excluded),
        }
    }

    /// A rank no longer listens.
    pub fn note_refusal(&mut self, rank: usize) {
        let is_proof = self.lease.is_held(self.now);
        self.facts.gone.entry(rank).or_insert(is_proof);
        if let Some(leader) = &mut self.leader {
            leader.note_refusal(rank, &mut self.facts);
        }
    }

    pub fn hear(&mut self, from: usize, note: Note) {
        let facts = &mut self.facts;
        match (note, &mut self.leader) {
            (Note::Call(call), _) => self.answer(from, call),
            (Note::Present(echo, status), Some(leader)) => {
                leader.hear_status(from, echo, status, facts.awake);
            }
            (Note::Present(..), None) => self.is_summoned = true,
            (Note::Dismiss, _) => {
                if self.status.stance == Stance::Busy && self.acceptor.withdraw() {
                    self.status.stance = Stance::Dismissed;
                    facts.send(from, Note::Present(None, self.status.clone()));
                }
            }
            (Note::Request(request), _) => drop(self.deferred.insert(from, request)),
            (Note::Reply(reply), Some(leader)) => leader.hear_reply(from, reply, facts),
            (Note::Chosen(team), _) => facts.survivors = Some(team),
            (Note::Minority(ranks), _) if from == self.followed.0 => self.minority = Some(ranks),
            (Note::Reply(_) | Note::Minority(_), _) => {}
        }
    }

    /// Does all that is due, and gives the notes for the other ranks, each with its audience.
    pub fn step(&mut self, situation: &Situation) -> Vec<(Vec<usize>, Note)> {
        let (rank, mut notes) = (self.facts.terms.rank, Vec::new());
        loop {
            self.update_status(situation);
            self.elect(situation);
            self.vote();
            if let Some(leader) = &mut self.leader {
                leader.lead(&mut self.facts);
            }
            if self.facts.outbox.is_empty() {
                return notes;
            }
            for (mut audience, note) in mem::take(&mut self.facts.outbox) {
                if audience.contains(&rank) {
                    audience.retain(|&other| other != rank);
                    self.hear(rank, note.clone());
                }
                notes.push((audience, note));
            }
        }
    }

    fn update_status(&mut self, situation: &Situation) {
        let stance = match (&self.status.stance, situation.request.clone()) {
            _ if situation.has_left && self.acceptor.withdraw() => Stance::Left,
            (Stance::Dismissed, _) => Stance::Dismissed,
            (_, Some((port, suspects))) => Stance::Asking { port, suspects },
            (_, None) => Stance::Busy,
        };
        let status = Status {
            stance,
            knows_survivors: self.facts.survivors.is_some(),
            is_settled: situation.is_settled,
        };
        if status != self.status {
            self.status = status.clone();
            (self.facts).send(self.followed.0, Note::Present(None, status));
        }
    }

    fn answer(&mut self, leader: usize, call: Call) {
        let mut echo = None;
        if leader > self.facts.terms.rank {
            self.is_summoned = true;
        } else if leader <= self.followed.0 || !self.is_followed_heard() {
            self.followed = (leader, self.facts.awake);
            let is_new = !self.lease.has_echoed(call.round);
            echo = self.lease.echo(call.round, self.now);
            if is_new && echo.is_some_and(|round| round.number > 0) {
                self.all_heard = self.facts.awake;
            }
        }
        let facts = &mut self.facts;
        facts.is_released |= call.is_released;
        if let Some(team) = facts.survivors.clone().filter(|_| !call.knows_survivors) {
            facts.send(leader, Note::Chosen(team));
        }
        facts.send(leader, Note::Present(echo, self.status.clone()));
    }

    fn is_followed_heard(&self) -> bool {
        let (leader, heard) = self.followed;
        self.facts.awake - heard < QUIET && !self.facts.gone.contains_key(&leader)
    }

    /// Takes the lead if one is needed and no lower rank has it, and yields it if one has.
    fn elect(&mut self, situation: &Situation) {
        let (rank, now) = (self.facts.terms.rank, self.facts.awake);
        if self.followed.0 < rank && self.is_followed_heard() {
            (self.leader, self.vacancy) = (None, None);
            return;
        }
        let is_needed = situation.has_failed || situation.request.is_some() || self.is_summoned;
        let is_over = self.facts.survivors.is_some() && self.facts.is_released;
        if self.leader.is_some() || !is_needed || is_over || situation.is_leaving {
            return;
        }
        let (since, asked) = self.vacancy.get_or_insert((now, None));
        let gone = &self.facts.gone;
        let ahead = rank - gone.range(..rank).count();
        let lowest = (asked.unwrap_or(0)..rank).find(|lower| !gone.contains_key(lower));
        if now - *since >= STAGGER * ahead as u32 {
            self.terms_led += 1;
            self.leader = Some(Leader::new(self.terms_led, self.all_heard, &self.facts));
            self.followed = (rank, now);
        } else if let Some(lowest) = lowest.filter(|&lowest| asked.replace(lowest) != Some(lowest))
        {
            (self.facts).send(lowest, Note::Present(None, self.status.clone()));
        }
    }

    fn vote(&mut self) {
        for (leader, request) in mem::take(&mut self.deferred) {
            let is_partial = matches!(
                request,
                Request::Prepare {
                    is_partial: true,
                    ..
                }
            );
            if is_partial && !self.lease.lapse(self.now) {
                self.deferred.insert(leader, request);
            } else if let Some(reply) = self.acceptor.answer(request) {
                self.first_vote.get_or_insert(self.now);
                self.facts.send(leader, Note::Reply(reply));
            }
        }
    }
}
