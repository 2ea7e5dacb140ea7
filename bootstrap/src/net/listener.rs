//! A listener that lets in only the ranks of one launch.
//!
//! The listener speaks first and names its job, so a rank shows its token to no other service.
//! Nothing here blocks: a silent or babbling stranger costs one descriptor, for a while.

use std::{
    collections::HashMap,
    io::{self, ErrorKind},
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

use mio::{Interest, Registry, Token, net::TcpListener};
use serde::{Deserialize, Serialize};

use super::{Connection, Frame};
use crate::{Error, Result, process::CloseOnFork};

/// Changes whenever a message does.
const PROTOCOL: &str = "gpucomm/1";

/// How long a connection may stay without showing a token.
const PATIENCE: Duration = Duration::from_secs(10);

/// How many such connections are kept beyond one for each rank.
const SPARE_PLACES: usize = 64;

/// What tells one job from another.
#[derive(Clone)]
pub(crate) struct Credentials {
    /// Public: the listener tells it to anyone.
    pub name: String,
    /// Secret, and empty where the launcher has no way to pass one.
    pub token: String,
}

impl Credentials {
    pub fn random() -> Result<Self> {
        Ok(Self {
            name: random_hex::<8>()?,
            token: random_hex::<16>()?,
        })
    }

    /// Compares in a time that does not depend on where the tokens differ.
    pub fn admits(&self, hello: &Hello) -> bool {
        let (ours, theirs) = (self.token.as_bytes(), hello.token.as_bytes());
        let difference = ours
            .iter()
            .zip(theirs)
            .fold(0, |bits, (a, b)| bits | (a ^ b));
        ours.len() == theirs.len() && std::hint::black_box(difference) == 0
    }
}

fn random_hex<const BYTES: usize>() -> Result<String> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|error| Error::io("get random bytes")(error.into()))?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// The listener's first message.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub protocol: String,
    pub job: String,
}

impl Greeting {
    pub fn new(credentials: &Credentials) -> Self {
        Self {
            protocol: PROTOCOL.into(),
            job: credentials.name.clone(),
        }
    }
}

/// The caller's first message.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub token: String,
    pub rank: usize,
    pub size: usize,
    pub host: String,
    pub checked: bool,
    /// Where the caller listens in case it has to take over as the hub.
    pub standby_port: u16,
}

pub(crate) struct Listener {
    _close_on_fork: CloseOnFork,
    listener: TcpListener,
    greeting: Frame,
    places: usize,
    strangers: HashMap<Token, (Instant, Connection)>,
}

impl Listener {
    pub fn new(
        listener: std::net::TcpListener,
        credentials: &Credentials,
        size: usize,
        registry: &Registry,
    ) -> io::Result<Self> {
        let mut listener = TcpListener::from_std(listener);
        let token = Token(listener.as_raw_fd() as usize);
        registry.register(&mut listener, token, Interest::READABLE)?;
        Ok(Self {
            _close_on_fork: CloseOnFork::new(&listener),
            listener,
            greeting: Frame::new(&Greeting::new(credentials)),
            places: size + SPARE_PLACES,
            strangers: HashMap::new(),
        })
    }

    /// Handles an event, if it is the listener's. Gives a caller that has said hello, for the owner
    /// to judge.
    pub fn handle(
        &mut self,
        token: Token,
        registry: &Registry,
    ) -> io::Result<Option<(Hello, Connection)>> {
        if token.0 == self.listener.as_raw_fd() as usize {
            return self.accept(registry).map(|()| None);
        }
        let Some((_, connection)) = self.strangers.get_mut(&token) else {
            return Ok(None);
        };
        connection.flush();
        let Some(hello) = connection.receive().transpose() else {
            return Ok(None);
        };
        let connection = self
            .strangers
            .remove(&token)
            .map(|(_, connection)| connection);
        Ok(hello.ok().zip(connection))
    }

    /// Hangs up on those who have been silent for too long.
    pub fn sweep(&mut self) {
        self.strangers
            .retain(|_, (since, _)| since.elapsed() < PATIENCE);
    }

    fn accept(&mut self, registry: &Registry) -> io::Result<()> {
        loop {
            match self.listener.accept() {
                Ok((stream, _)) => {
                    if self.strangers.len() >= self.places {
                        self.evict_oldest();
                    }
                    if let Ok(mut connection) = Connection::new(stream, registry) {
                        connection.send(self.greeting.clone());
                        connection.flush();
                        self.strangers
                            .insert(connection.token(), (Instant::now(), connection));
                    }
                }
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock => return Ok(()),
                    ErrorKind::Interrupted | ErrorKind::ConnectionAborted => {}
                    // Out of descriptors, most likely. A rank that is evicted calls again.
                    _ if self.evict_oldest() => {}
                    _ => return Err(error),
                },
            }
        }
    }

    fn evict_oldest(&mut self) -> bool {
        let oldest = self.strangers.iter().min_by_key(|(_, (since, _))| *since);
        let oldest = oldest.map(|(token, _)| *token);
        oldest
            .and_then(|token| self.strangers.remove(&token))
            .is_some()
    }
}
