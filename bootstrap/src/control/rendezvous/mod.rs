//! The first meeting of the ranks, at rank 0.

mod guest;
mod host;

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    time::{Duration, Instant},
};

use mio::Poll;
use serde::{Deserialize, Serialize};

use super::{Failure, links::Links};
use crate::{
    Error, Result,
    net::{Connection, Credentials, Door, Endpoint, Scope},
    process,
    ranks::Ranks,
};

/// When a rendezvous says what it is waiting for. Its deadline may be half an hour away.
const NOTICE: Duration = Duration::from_secs(30);

/// What a rank brings to the meeting.
#[derive(Clone, Copy)]
pub(crate) struct Applicant {
    pub rank: usize,
    pub size: usize,
    pub checked: bool,
    pub started: Instant,
    pub timeout: Duration,
}

impl Applicant {
    pub fn deadline(&self) -> Instant {
        self.started + self.timeout
    }

    /// The deadline for a first, silent attempt.
    fn notice_time(&self) -> Instant {
        self.started + self.timeout.min(NOTICE)
    }

    /// Says what this rank is still waiting for.
    fn give_notice(&self, missing: &[usize], address: &str) {
        let message = format!("still waiting for {} at {address}", Ranks(missing));
        process::warn_user(self.rank, &message);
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

/// Where the ranks meet.
pub(crate) enum Venue {
    /// For rank 0, with the address that the others were given.
    Host(TcpListener, String),
    /// For the others: places where rank 0 may listen, and who must be able to reach them.
    Guest(Vec<Endpoint>, Scope),
}

/// What a rank takes from the meeting.
pub(crate) struct Meeting {
    /// Its place among the ranks with its host name, and their number.
    pub local: (usize, usize),
    /// Whether any rank asked for checked mode.
    pub checked: bool,
    pub(super) scope: Scope,
    pub(super) wiring: Wiring,
}

pub(super) struct Wiring {
    pub poll: Poll,
    pub uplink: Option<Connection>,
    pub links: Links,
    pub standby: Option<Door>,
    /// Where each rank would listen as the hub.
    pub standbys: Vec<SocketAddr>,
    /// Fresh ones, for every later connection.
    pub credentials: Credentials,
}

/// Rank 0's answer to a `Hello`.
#[derive(Serialize, Deserialize)]
enum Answer {
    Refused(String),
    Missing(Vec<usize>),
    Failed(Failure),
    Welcome(Roster),
}

#[derive(Clone, Serialize, Deserialize)]
struct Roster {
    name: String,
    token: String,
    checked: bool,
    seats: Vec<Seat>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Seat {
    /// The lowest rank with the same host name.
    host: usize,
    /// `None` on rank 0's machine, which each rank knows its own way to.
    ip: Option<IpAddr>,
    port: u16,
}

impl Meeting {
    /// The meeting of a job of one rank, which needs no socket.
    pub fn alone(checked: bool) -> Result<Self> {
        let seats = vec![Seat {
            host: 0,
            ip: None,
            port: 0,
        }];
        let roster = Roster {
            name: String::new(),
            token: String::new(),
            checked,
            seats,
        };
        Ok(roster.into_meeting(0, new_poll()?, Scope::LOCAL, Ipv4Addr::LOCALHOST.into()))
    }

    /// Returns when all ranks have arrived.
    pub fn hold(applicant: Applicant, venue: Venue, credentials: &Credentials) -> Result<Self> {
        match venue {
            Venue::Host(listener, address) => host::host(applicant, listener, address, credentials),
            Venue::Guest(endpoints, scope) => {
                guest::attend(applicant, &endpoints, scope, credentials)
            }
        }
    }
}

impl Roster {
    fn into_meeting(self, rank: usize, poll: Poll, scope: Scope, root_ip: IpAddr) -> Meeting {
        let neighbours = |seats: &[Seat]| {
            seats
                .iter()
                .filter(|seat| seat.host == self.seats[rank].host)
                .count()
        };
        let local = (neighbours(&self.seats[..rank]), neighbours(&self.seats));
        let standbys = self
            .seats
            .iter()
            .map(|seat| (seat.ip.unwrap_or(root_ip), seat.port).into());
        let wiring = Wiring {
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
        Meeting {
            local,
            checked: self.checked,
            scope,
            wiring,
        }
    }
}

fn new_poll() -> Result<Poll> {
    Poll::new().map_err(Error::io("create a poller"))
}
