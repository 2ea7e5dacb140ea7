//! What a rank knows of its job from the start.

use std::{net::SocketAddr, time::Duration};

use mio::Poll;

use crate::{
    Error, Result, clock,
    net::{Connection, Credentials, Port, Scope},
    recovery::Team,
};

pub(crate) struct Roster {
    /// For each rank, a number for its host's name, and where it listens.
    pub hosts: Vec<usize>,
    pub addresses: Vec<SocketAddr>,
    pub scope: Scope,
    pub credentials: Credentials,
    /// Whether any rank wants calls compared.
    pub checked: bool,
    pub lease: Duration,
}

impl Roster {
    /// A rank's place among the ranks with its host name, and their number.
    pub fn local(&self, rank: usize) -> (usize, usize) {
        let count = |hosts: &[usize]| hosts.iter().filter(|&&it| it == self.hosts[rank]).count();
        (count(&self.hosts[..rank]), count(&self.hosts))
    }

    /// The roster of the survivors, which each of them works out alone.
    pub fn of(&self, team: &Team) -> Self {
        let address = |&(rank, port): &(usize, u16)| (self.addresses[rank].ip(), port).into();
        Self {
            hosts: team.iter().map(|&(rank, _)| self.hosts[rank]).collect(),
            addresses: team.iter().map(address).collect(),
            credentials: self.credentials.successor(),
            ..*self
        }
    }
}

/// All that a rank needs to start its part in a job.
pub(crate) struct Joined {
    pub roster: Roster,
    /// Where it listens for as long as it is in the job.
    pub port: Option<Port>,
    /// What the rendezvous has opened, by rank, and their poller.
    pub connections: Vec<(usize, Connection)>,
    pub poll: Poll,
    /// No rank has started before this time.
    pub earliest: Duration,
}

impl Joined {
    /// A job of one rank, which needs no socket.
    pub fn single_rank(checked: bool) -> Result<Self> {
        let roster = Roster {
            hosts: vec![0],
            addresses: Vec::new(),
            scope: Scope::LOCAL,
            credentials: Credentials::default(),
            checked,
            lease: Duration::ZERO,
        };
        Ok(Self {
            roster,
            port: None,
            connections: Vec::new(),
            poll: new_poll()?,
            earliest: clock::now(),
        })
    }
}

pub(super) fn new_poll() -> Result<Poll> {
    Poll::new().map_err(Error::io("create a poller"))
}
