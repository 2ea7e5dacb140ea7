//! Which of the callers that know the secret take the places of the job.
//!
//! Where launches have no names of their own, only its age gives away a process that an earlier one
//! has left. Ranks also start apart for good reasons, so a small lead only delays the job for long
//! enough that a newer claim to the same place can win.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use mio::Token;

use super::participant::{Answer, Hello, Participant};
use crate::{
    clock,
    net::{self, Connection, Frame},
};

/// In seconds: the leads over rank 0 from which a caller may be a leftover, and is taken for one.
const SUSPICIOUS_LEAD: f64 = 1.0;
const LEFTOVER_LEAD: f64 = 60.0;

/// In seconds: the longest wait for a newer claim. It is twice the lead otherwise.
const LONGEST_HOLD: f64 = 10.0;

/// In seconds: the lag from which rank 0 may itself be the leftover, and its wait for a newer one.
const SUSPICIOUS_LAG: f64 = 5.0;
const LAG_HOLD: f64 = 2.0;

pub(super) struct Guest {
    pub hello: Hello,
    pub connection: Connection,
    /// How many seconds before rank 0 it began.
    lead: f64,
    held_until: Instant,
}

impl Guest {
    pub fn tell(&mut self, answer: &Answer) {
        self.connection.send_now(Frame::new(answer));
    }

    /// Whether its going would mean nothing for this launch.
    pub fn may_be_leftover(&self) -> bool {
        self.lead > SUSPICIOUS_LEAD && Instant::now() < self.held_until
    }
}

pub(super) struct Guests {
    host: Participant,
    pub by_rank: BTreeMap<usize, Guest>,
    by_token: HashMap<Token, usize>,
}

impl Guests {
    pub fn new(host: Participant) -> Self {
        Self {
            host,
            by_rank: BTreeMap::new(),
            by_token: HashMap::new(),
        }
    }

    pub fn missing(&self) -> Vec<usize> {
        let is_missing = |rank: &usize| !self.by_rank.contains_key(rank);
        (1..self.host.size).filter(is_missing).collect()
    }

    /// When the job can start, if every place is taken.
    pub fn start_time(&self) -> Option<Instant> {
        let holds = self.by_rank.values().map(|guest| guest.held_until);
        (self.by_rank.len() + 1 == self.host.size).then(|| holds.max())?
    }

    pub fn find(&mut self, token: Token) -> Option<&mut Guest> {
        let guest = self.by_rank.get_mut(self.by_token.get(&token)?);
        guest.filter(|guest| guest.connection.token() == token)
    }

    pub fn tell_all(&mut self, answer: &Answer) {
        let frame = Frame::new(answer);
        for guest in self.by_rank.values_mut() {
            guest.connection.send_now(frame.clone());
        }
    }

    /// Gives a caller its place, or says why not.
    pub fn seat(&mut self, hello: Hello, connection: Connection) -> Result<(), String> {
        let lead = self.host.age.zip(hello.age).map_or(0.0, |(ours, theirs)| {
            let age = |now: Duration, began: Duration| now.as_secs_f64() - began.as_secs_f64();
            age(hello.now, theirs.began) - age(clock::now(), ours.began)
        });
        let hold = match lead {
            SUSPICIOUS_LEAD.. => LONGEST_HOLD.min(2.0 * lead),
            _ if -lead > SUSPICIOUS_LAG => LAG_HOLD,
            _ => 0.0,
        };
        let mut guest = Guest {
            held_until: Instant::now() + Duration::from_secs_f64(hold),
            hello,
            connection,
            lead,
        };
        if let Some(reason) = self.objection(&guest) {
            guest.tell(&Answer::Refused(reason.clone()));
            return Err(reason);
        }
        let rank = guest.hello.rank;
        self.by_token.insert(guest.connection.token(), rank);
        if let Some(mut older) = self.by_rank.insert(rank, guest) {
            let reason = format!("a newer process is rank {rank}, so an earlier launch left this");
            older.tell(&Answer::Refused(reason));
        }
        Ok(())
    }

    fn objection(&self, Guest { hello, lead, .. }: &Guest) -> Option<String> {
        let (rank, size) = (hello.rank, self.host.size);
        let is_other_pod =
            hello.age.is_some_and(|age| age.is_pod) && hello.host != net::host_name();
        let keeps_place = |other: &Guest| other.lead - lead.max(0.0) <= SUSPICIOUS_LEAD;
        if hello.size != size || rank >= size {
            let claim = format!("it claims to be rank {rank} of {}", hello.size);
            Some(format!("{claim}, but the job has {size} ranks"))
        } else if *lead > LEFTOVER_LEAD && !is_other_pod {
            Some(format!(
                "rank {rank} began {lead:.0} s before rank 0, so it seems left from an earlier \
                 launch. If it is not, give each launch a name of its own in GPUCOMM_LAUNCH_ID"
            ))
        } else if rank == 0 || self.by_rank.get(&rank).is_some_and(keeps_place) {
            Some(format!("rank {rank} has already joined"))
        } else {
            None
        }
    }
}
