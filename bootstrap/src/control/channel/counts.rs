//! What a rank has issued on a channel, held against what the members that have left had issued.

use std::collections::BTreeMap;

use crate::{
    control::{
        Failure,
        message::{Departure, Progress, Record, Step, Traffic},
    },
    operation::{Direction, Operation},
};

/// How many operations are remembered.
const HISTORY: usize = 8;

/// All ranks here are ranks of the job.
#[derive(Default)]
pub(crate) struct Counts {
    kind: &'static str,
    own_rank: usize,
    collectives: u64,
    /// Each member with this rank's traffic to it, in the channel's order. It grows on first use,
    /// since most channels of a large job never have a transfer.
    traffic: Vec<(usize, Traffic)>,
    /// The last operations, in a ring whose oldest is at `next`.
    history: [Option<(Step, Operation)>; HISTORY],
    next: usize,
    pub departed: BTreeMap<usize, Departure>,
    /// The fewest collectives that a departed member issued, and its rank.
    ceiling: Option<(u64, usize)>,
    is_closed: bool,
}

impl Counts {
    pub fn new(kind: &'static str, own_rank: usize) -> Self {
        Self {
            kind,
            own_rank,
            ..Self::default()
        }
    }

    /// Refuses all further operations, since the peers are about to be told that there are none.
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    #[inline(always)]
    fn require_open(&self) -> Result<(), Box<Failure>> {
        match self.is_closed {
            true => Err(Failure::rank(self.own_rank, "has left the job").into()),
            false => Ok(()),
        }
    }

    /// Numbers a collective. Fails if a member has left without issuing it.
    #[inline(always)]
    pub fn collective(&mut self, operation: Operation) -> Result<u64, Box<Failure>> {
        self.require_open()?;
        self.collectives += 1;
        self.remember(Step::Collective(self.collectives), operation);
        match self.ceiling {
            Some((ceiling, rank)) if self.collectives > ceiling => {
                Err(self.abandoned_by(rank).into())
            }
            _ => Ok(self.collectives),
        }
    }

    /// Has `count` add an operation to the traffic with the member `peer` at `index`. Fails if that
    /// member has left without matching it.
    #[inline]
    pub fn transfer(
        &mut self,
        operation: Operation,
        (index, peer): (usize, usize),
        direction: Direction,
        count: impl FnOnce(&mut Traffic),
    ) -> Result<(), Box<Failure>> {
        self.require_open()?;
        if self.traffic.len() <= index {
            self.traffic.resize(index + 1, Default::default());
        }
        let entry = &mut self.traffic[index];
        entry.0 = peer;
        count(&mut entry.1);
        let traffic = entry.1;
        self.remember(Step::Transfer(direction, peer), operation);
        match self.departed.get(&peer) {
            Some(gone) if traffic.exceeds(gone.progress.with(self.own_rank)) => {
                Err(self.abandoned_by(peer).into())
            }
            _ => Ok(()),
        }
    }

    /// Notes that a member has left. Fails if this rank has issued what it never matched.
    pub fn depart(&mut self, rank: usize, departure: Departure) -> Result<(), Box<Failure>> {
        let theirs = &departure.progress;
        let is_unmatched = self.progress().is_ahead(self.own_rank, rank, theirs);
        if self
            .ceiling
            .is_none_or(|(ceiling, _)| theirs.collectives < ceiling)
        {
            self.ceiling = Some((theirs.collectives, rank));
        }
        self.departed.insert(rank, departure);
        match is_unmatched {
            true => Err(self.abandoned_by(rank).into()),
            false => Ok(()),
        }
    }

    /// Fails if `peer` has left, and so may have freed the memory that a put needs.
    pub fn require_present(&self, peer: usize) -> Result<(), Box<Failure>> {
        match self.departed.contains_key(&peer) {
            true => Err(self.abandoned_by(peer).into()),
            false => Ok(()),
        }
    }

    pub fn progress(&self) -> Progress {
        let transfers = self.traffic.iter().copied();
        Progress {
            collectives: self.collectives,
            transfers: transfers
                .filter(|(_, traffic)| *traffic != Traffic::default())
                .collect(),
        }
    }

    pub fn history(&self) -> Vec<Record> {
        let record = |&(step, operation): &(Step, Operation)| Record {
            step,
            call: operation.into(),
        };
        self.recent().map(record).collect()
    }

    /// The collective with this number, unless it has yet to be issued.
    pub fn recall(&self, number: u64) -> Option<Operation> {
        let known = self.recent().find(|it| it.0 == Step::Collective(number));
        (number <= self.collectives).then(|| known.map_or(Operation::UNKNOWN, |it| it.1))
    }

    pub fn last_name(&self) -> &'static str {
        self.recent()
            .last()
            .map_or("a launch", |(_, last)| last.name)
    }

    fn recent(&self) -> impl Iterator<Item = &(Step, Operation)> {
        let (newer, older) = self.history.split_at(self.next);
        older.iter().chain(newer).flatten()
    }

    #[inline(always)]
    fn remember(&mut self, step: Step, operation: Operation) {
        self.history[self.next] = Some((step, operation));
        self.next = (self.next + 1) % HISTORY;
    }

    #[cold]
    fn abandoned_by(&self, rank: usize) -> Failure {
        let departure = &self.departed[&rank];
        if let Some(cause) = &departure.cause {
            return cause.clone();
        }
        let left = if departure.drained {
            "left early"
        } else {
            "exited"
        };
        let (kind, next) = (self.kind, departure.progress.collectives + 1);
        let missed = match self.recall(next) {
            None => format!("a {kind} transfer or signal"),
            Some(Operation::UNKNOWN) => format!("{kind} operation {next}"),
            Some(operation) => format!("{kind} operation {next} ({})", operation.name),
        };
        Failure::rank(rank, format!("{left}, without taking part in {missed}"))
    }
}
