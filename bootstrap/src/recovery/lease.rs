//! When a refused connection proves a death.
//!
//! A rank that no longer listens may have gone on with a majority, and finished. So each rank keeps
//! promising not to join a partial quorum for a while. If it is found gone within that time, it has
//! joined none.
//!
//! The promises travel through the leader, which begins a round only when every rank has echoed the
//! last one or is proved gone. Each rank times them on its own clock, so no delay or pause can make
//! a lease seem longer than it is.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Round {
    pub leader: usize,
    /// Counts the times that this rank has begun to lead.
    pub term: u64,
    /// An echo of the first round is no promise, or a new leader would prolong the wait for ranks
    /// that are out of reach.
    pub number: u64,
}

impl Round {
    pub fn next(self) -> Self {
        let number = self.number + 1;
        Self { number, ..self }
    }
}

pub(super) struct Lease {
    length: Duration,
    /// Every other rank's promise lasts at least until then.
    held_until: Duration,
    /// This rank's own promise lasts until then.
    owed_until: Duration,
    is_renewing: bool,
    last: Option<Round>,
    /// When this rank echoed the round before the last, and the last.
    echoed: [Option<Duration>; 2],
}

impl Lease {
    /// A rank's start is its first promise. No other rank has started before `earliest`.
    pub fn new(length: Duration, earliest: Duration, now: Duration) -> Self {
        Self {
            length,
            held_until: earliest + length,
            owed_until: now + length,
            is_renewing: true,
            last: None,
            echoed: [None; 2],
        }
    }

    /// Whether a rank that is found gone by `now` has joined no partial quorum.
    pub fn is_held(&self, now: Duration) -> bool {
        now < self.held_until
    }

    /// Makes no further promise. Returns whether the last one has run out.
    pub fn lapse(&mut self, now: Duration) -> bool {
        self.is_renewing = false;
        now >= self.owed_until
    }

    pub fn has_echoed(&self, round: Round) -> bool {
        self.last == Some(round)
    }

    /// Takes the leader's call, and gives the round to echo.
    pub fn echo(&mut self, round: Round, now: Duration) -> Option<Round> {
        if self.is_renewing && !self.has_echoed(round) {
            if self.last.map(Round::next) != Some(round) {
                self.echoed = [None; 2];
            }
            // All have echoed the last round, which began after this rank's echo of the one before.
            if let Some(before) = self.echoed[0] {
                self.held_until = before + self.length;
            }
            if round.number > 0 {
                self.owed_until = now + self.length;
            }
            (self.last, self.echoed) = (Some(round), [self.echoed[1], Some(now)]);
        }
        self.has_echoed(round).then_some(round)
    }
}
