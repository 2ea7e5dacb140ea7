//! What a rank brings to the rendezvous, and what it is told there.

use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use crate::{
    Error, clock,
    control::{Failure, roster::Roster},
    net::{self, Credentials, Scope},
    process,
    ranks::Ranks,
};

/// When a rendezvous says what it is waiting for. Its deadline may be half an hour away.
pub(super) const NOTICE: Duration = Duration::from_secs(30);

pub(super) const LOST: &str = "was lost during the rendezvous";

#[derive(Clone, Copy)]
pub(crate) struct Participant {
    pub rank: usize,
    pub size: usize,
    pub checked: bool,
    pub started: Instant,
    pub timeout: Duration,
    /// Needed unless the launch has a name that no earlier one had.
    pub age: Option<Age>,
}

/// What tells a rank from one that an earlier launch has left.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Age {
    /// When the rank began, on its own [`clock`].
    pub began: Duration,
    /// Kubernetes may start the pods of one job minutes apart.
    pub is_pod: bool,
}

impl Participant {
    pub fn deadline(&self) -> Instant {
        self.started + self.timeout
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

    pub(super) fn hello(&self, loopback: SocketAddr, port: Option<u16>) -> Hello {
        Hello {
            rank: self.rank,
            size: self.size,
            host: net::host_name(),
            checked: self.checked,
            age: self.age,
            now: clock::now(),
            loopback,
            port,
        }
    }
}

/// A rank's first message. A second, which is empty, says that its time is up.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub rank: usize,
    pub size: usize,
    pub host: String,
    pub checked: bool,
    pub age: Option<Age>,
    pub now: Duration,
    /// Where the rank listens if the job turns out to be on one host, and where otherwise.
    pub loopback: SocketAddr,
    pub port: Option<u16>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    Refused(String),
    /// Other hosts may join, so the rank must call again with a port that they can reach.
    NeedsPort,
    Missing(Vec<usize>),
    Failed(Failure),
    Welcome(Table),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Table {
    /// Drawn anew for each job.
    pub name: String,
    pub checked: bool,
    pub lease: Duration,
    pub is_on_one_host: bool,
    /// Each rank's host, address and port. The address is `None` on rank 0's machine, which each
    /// rank knows its own way to.
    pub peers: Vec<(usize, Option<IpAddr>, u16)>,
}

impl Table {
    pub fn into_roster(self, credentials: &Credentials, scope: Scope, root: IpAddr) -> Roster {
        let address = |&(_, ip, port): &(_, Option<IpAddr>, _)| (ip.unwrap_or(root), port).into();
        Roster {
            hosts: self.peers.iter().map(|&(host, ..)| host).collect(),
            addresses: self.peers.iter().map(address).collect(),
            scope,
            credentials: credentials.derive(self.name),
            checked: self.checked,
            lease: self.lease,
        }
    }
}
