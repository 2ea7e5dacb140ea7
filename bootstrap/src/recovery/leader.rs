//! The rank that calls the roll, and decides when to put the survivors to the vote.

use std::{collections::BTreeSet, mem, time::Duration};

use super::{
    facts::{Facts, QUIET},
    lease::Round,
    note::{Call, Note, Stance, Status},
    paxos::{Ballot, Progress, Proposal, Quorum, Reply, Standing, includes},
};

/// The time between two calls.
const BEAT: Duration = Duration::from_millis(500);

/// How many rounds follow each other at once, to give everyone a lease.
const QUICK_ROUNDS: u64 = 2;

/// How long a rank that was blamed for the failure has to ask.
const SUSPECT_GRACE: Duration = Duration::from_secs(2);

/// What the leader has heard from one rank, and has told it.
#[derive(Clone, Default)]
struct Seat {
    heard: Duration,
    status: Option<Status>,
    echo: Option<Round>,
    call: Option<Call>,
    /// A rank is not called again until it answers, so nothing piles up for one that is silent.
    owes_answer: bool,
    was_dismissed: bool,
    was_told_survivors: bool,
}

impl Seat {
    fn stance(&self) -> &Stance {
        self.status.as_ref().map_or(&Stance::Busy, |it| &it.stance)
    }

    fn has_withdrawn(&self) -> bool {
        matches!(self.stance(), Stance::Dismissed | Stance::Left)
    }
}

pub(super) struct Leader {
    seats: Vec<Seat>,
    round: Round,
    next_beat: Duration,
    /// When a rank last answered this leader for the first time.
    last_arrival: Duration,
    /// Since when ranks have been asking to go on.
    asked_at: Option<Duration>,
    proposal: Option<Proposal>,
    /// How often another leader has outbid this one, and when it may try again.
    defeats: u32,
    next_ballot: Duration,
    has_news: bool,
}

impl Leader {
    /// All ranks were last known to be in touch at `heard`.
    pub fn new(term: u64, heard: Duration, facts: &Facts) -> Self {
        let seat = Seat {
            heard,
            ..Seat::default()
        };
        Self {
            seats: vec![seat; facts.terms.size],
            round: Round {
                leader: facts.terms.rank,
                term,
                number: 0,
            },
            next_beat: facts.awake,
            last_arrival: facts.awake,
            asked_at: None,
            proposal: None,
            defeats: 0,
            next_ballot: Duration::ZERO,
            has_news: false,
        }
    }

    pub fn heard(&self, rank: usize) -> Duration {
        self.seats[rank].heard
    }

    pub fn note_refusal(&mut self, rank: usize, facts: &mut Facts) {
        if self.seats[rank].has_withdrawn() {
            facts.gone.insert(rank, true);
        }
        self.has_news = true;
    }

    pub fn hear_status(&mut self, rank: usize, echo: Option<Round>, status: Status, now: Duration) {
        let seat = &mut self.seats[rank];
        if seat.status.is_none() {
            self.last_arrival = now;
        }
        self.has_news |= seat.status.as_ref() != Some(&status)
            || seat.echo != Some(self.round) && self.round.number < QUICK_ROUNDS
            || seat.call.is_some_and(|call| call.round != self.round);
        (seat.heard, seat.status, seat.owes_answer) = (now, Some(status), false);
        seat.echo = echo.or(seat.echo);
    }

    pub fn hear_reply(&mut self, rank: usize, reply: Reply, facts: &mut Facts) {
        let Some(proposal) = &mut self.proposal else {
            return;
        };
        match proposal.hear(rank, reply) {
            None => {}
            Some(Progress::Ask(request)) => {
                let voters = proposal.voters().collect();
                facts.outbox.push((voters, Note::Request(request)));
            }
            Some(Progress::Chosen(team)) => (facts.survivors, self.has_news) = (Some(team), true),
            Some(Progress::Outbid(ballot)) => {
                facts.ballots = facts.ballots.max(ballot.number);
                self.defeats += 1;
                (self.proposal, self.next_ballot) = (None, facts.awake + BEAT * self.defeats);
            }
        }
    }

    /// Does all that is due.
    pub fn lead(&mut self, facts: &mut Facts) {
        let beats = facts.awake >= self.next_beat;
        if !mem::take(&mut self.has_news) && !beats {
            return;
        }
        if beats {
            self.next_beat = facts.awake + BEAT;
        }
        let has_echoed = |(rank, seat): (usize, &Seat)| {
            seat.echo == Some(self.round) || facts.gone.get(&rank) == Some(&true)
        };
        if (beats || self.round.number < QUICK_ROUNDS)
            && self.seats.iter().enumerate().all(has_echoed)
        {
            self.round = self.round.next();
        }
        facts.is_released |= (0..self.seats.len()).all(|rank| self.is_excused(rank, facts));
        match facts.survivors.clone() {
            None => self.convene(facts),
            Some(team) => self.send_where(facts, Note::Chosen(team), |_, seat| {
                !seat.status.as_ref().is_some_and(|it| it.knows_survivors)
                    && !mem::replace(&mut seat.was_told_survivors, true)
            }),
        }
        let call = Call {
            round: self.round,
            knows_survivors: facts.survivors.is_some(),
            is_released: facts.is_released,
        };
        self.send_where(facts, Note::Call(call), |_, seat| {
            let is_due = !seat.owes_answer && (beats || seat.call != Some(call));
            if is_due {
                (seat.call, seat.owes_answer) = (Some(call), true);
            }
            is_due
        });
    }

    /// Whether a rank that has been silent for `time` has also had the chance to hear this leader.
    fn is_silent_for(&self, rank: usize, time: Duration, now: Duration) -> bool {
        now - self.seats[rank].heard >= time && now - self.last_arrival >= QUIET
    }

    /// Whether held GPU work may run on, as far as this rank goes. Silence alone excuses nobody.
    fn is_excused(&self, rank: usize, facts: &Facts) -> bool {
        let is_left_behind = (facts.survivors.as_ref()).is_some_and(|team| !includes(team, rank));
        (self.seats[rank].status.as_ref()).is_some_and(|status| status.is_settled)
            || facts.gone.contains_key(&rank)
            || is_left_behind && self.is_silent_for(rank, QUIET, facts.awake)
    }

    /// Puts the ranks that ask to the vote, once nobody else can be expected.
    fn convene(&mut self, facts: &mut Facts) {
        let (now, terms) = (facts.awake, facts.terms);
        let mut suspects = BTreeSet::<usize>::new();
        let mut standings = Vec::with_capacity(terms.size);
        let mut expected = Vec::new();
        for (rank, seat) in self.seats.iter().enumerate() {
            let is_lost = self.is_silent_for(rank, terms.patience(), now);
            standings.push(match (seat.stance(), facts.gone.get(&rank)) {
                (Stance::Left, _) | (_, Some(true)) => Standing::Gone,
                (Stance::Dismissed, _) => Standing::Dismissed,
                (_, gone) if gone.is_some() || is_lost => Standing::Unknown,
                (
                    Stance::Asking {
                        port,
                        suspects: blamed,
                    },
                    _,
                ) => {
                    suspects.extend(blamed);
                    Standing::Voter(*port)
                }
                (Stance::Busy, _) => {
                    expected.push(rank);
                    Standing::Unknown
                }
            });
        }
        let is_voter = |rank: usize| matches!(standings[rank], Standing::Voter(_));
        if !(0..terms.size).any(is_voter) {
            (self.asked_at, self.proposal) = (None, None);
            return;
        }
        let waited = now - *self.asked_at.get_or_insert(now);
        let is_late = waited >= terms.timeout.max(SUSPECT_GRACE);
        let is_blamed = |rank| waited >= SUSPECT_GRACE && suspects.contains(rank);
        match Quorum::of(&standings) {
            Some(quorum) if is_late || expected.iter().all(is_blamed) => {
                self.send_where(facts, Note::Dismiss, |rank, seat| {
                    expected.binary_search(&rank).is_ok()
                        && !mem::replace(&mut seat.was_dismissed, true)
                });
                self.propose(quorum, facts);
            }
            None if is_late || expected.is_empty() => {
                let voters = Vec::from_iter((0..terms.size).filter(|&rank| is_voter(rank)));
                let statuses = self.seats.iter_mut().flat_map(|seat| &mut seat.status);
                let askers = statuses.filter(|it| matches!(it.stance, Stance::Asking { .. }));
                askers.for_each(|status| status.stance = Stance::Busy);
                (self.asked_at, self.proposal) = (None, None);
                facts.outbox.push((voters.clone(), Note::Minority(voters)));
            }
            _ => {}
        }
    }

    fn propose(&mut self, quorum: Quorum, facts: &mut Facts) {
        let is_under_way = (self.proposal.as_ref()).is_some_and(|it| it.quorum == quorum);
        if is_under_way || facts.awake < self.next_ballot {
            return;
        }
        facts.ballots += 1;
        let (number, leader) = (facts.ballots, facts.terms.rank);
        let (proposal, request) = Proposal::new(Ballot { number, leader }, quorum);
        let voters = self.proposal.insert(proposal).voters().collect();
        facts.outbox.push((voters, Note::Request(request)));
    }

    /// Sends a note to the ranks that still listen and that `picks` chooses.
    fn send_where(
        &mut self,
        facts: &mut Facts,
        note: Note,
        mut picks: impl FnMut(usize, &mut Seat) -> bool,
    ) {
        let seats = self.seats.iter_mut().enumerate();
        let listening = seats.filter(|(rank, _)| !facts.gone.contains_key(rank));
        let audience = listening.filter_map(|(rank, seat)| picks(rank, seat).then_some(rank));
        let audience = Vec::from_iter(audience);
        if !audience.is_empty() {
            facts.outbox.push((audience, note));
        }
    }
}
