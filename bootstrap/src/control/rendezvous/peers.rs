//! What a rank brings to the rendezvous, and what it learns there of its peers.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

use mio::Poll;
use serde::{Deserialize, Serialize};

use crate::{
    Error, Result,
    control::{Failure, links::Links},
    net::{Connection, Credentials, Listener, Scope},
    process,
    ranks::Ranks,
};

/// When a rendezvous says what it is waiting for. Its deadline may be half an hour away.
const NOTICE: Duration = Duration::from_secs(30);

/// What a rank brings to the rendezvous.
#[derive(Clone, Copy)]
pub(crate) struct Participant {
    pub rank: usize,
    pub size: usize,
    pub checked: bool,
    pub started: Instant,
    pub timeout: Duration,
}

impl Participant {
    pub fn deadline(&self) -> Instant {
        self.started + self.timeout
    }

    /// The deadline for a first, silent attempt.
    pub(super) fn notice_time(&self) -> Instant {
        self.started + self.timeout.min(NOTICE)
    }

    /// Says what this rank is still waiting for.
    pub(super) fn give_notice(&self, missing: &[usize], address: &str) {
        let message = format!("still waiting for {} at {address}", Ranks(missing));
        process::warn_user(self.rank, message);
    }

    pub fn timed_out(&self, missing: Vec<usize>, address: String, detail: &str) -> Error {
        let detail = if detail.is_empty() {
            String::new()
        } else {
            format!(" ({detail})")
        };
        Error::Rendezvous {
            missing,
            address,
            after: self.started.elapsed(),
            detail,
        }
    }
}

/// What a rank takes from the rendezvous.
pub(crate) struct Joined {
    /// Its place among the ranks with its host name, and their number.
    pub local: (usize, usize),
    /// Whether any rank asked for checked mode.
    pub checked: bool,
    pub scope: Scope,
    pub sockets: Sockets,
}

pub(crate) struct Sockets {
    pub poll: Poll,
    pub uplink: Option<Connection>,
    pub links: Links,
    pub standby: Option<Listener>,
    /// Where each rank would listen as the hub.
    pub standbys: Vec<SocketAddr>,
    /// Fresh ones, for every later connection.
    pub credentials: Credentials,
}

/// Rank 0's answer to a `Hello`.
#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    Refused(String),
    Missing(Vec<usize>),
    Failed(Failure),
    Welcome(PeerTable),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct PeerTable {
    pub name: String,
    pub token: String,
    pub checked: bool,
    pub peers: Vec<Peer>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Peer {
    /// The lowest rank with the same host name.
    pub host: usize,
    /// `None` on rank 0's machine, which each rank knows its own way to.
    pub ip: Option<IpAddr>,
    pub port: u16,
}

impl Joined {
    /// The outcome for a job of one rank, which needs no socket.
    pub fn single_rank(checked: bool) -> Result<Self> {
        let peers = vec![Peer {
            host: 0,
            ip: None,
            port: 0,
        }];
        let table = PeerTable {
            name: String::new(),
            token: String::new(),
            checked,
            peers,
        };
        Ok(table.into_joined(0, new_poll()?, Scope::LOCAL, Ipv4Addr::LOCALHOST.into()))
    }
}

impl PeerTable {
    pub fn into_joined(self, rank: usize, poll: Poll, scope: Scope, root_ip: IpAddr) -> Joined {
        let neighbours = |peers: &[Peer]| {
            peers
                .iter()
                .filter(|peer| peer.host == self.peers[rank].host)
                .count()
        };
        let local = (neighbours(&self.peers[..rank]), neighbours(&self.peers));
        let standbys = self
            .peers
            .iter()
            .map(|peer| (peer.ip.unwrap_or(root_ip), peer.port).into());
        let sockets = Sockets {
            poll,
            uplink: None,
            links: Links::default(),
            standby: None,
            standbys: standbys.collect(),
            credentials: Credentials {
                name: self.name,
                token: self.token,
            },
        };
        Joined {
            local,
            checked: self.checked,
            scope,
            sockets,
        }
    }
}

pub(super) fn new_poll() -> Result<Poll> {
    Poll::new().map_err(Error::io("create a poller"))
}
