//! A listener that lets in only the ranks of one launch.
//!
//! Nothing here blocks: a silent or babbling stranger costs one descriptor, for a while.

use std::{
    collections::HashMap,
    io::{self, ErrorKind},
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

use mio::{Interest, Registry, Token, net::TcpListener};
use serde::de::DeserializeOwned;

use super::{Connection, Credentials, Port, Rejection, handshake::Incoming};
use crate::process::CloseOnFork;

/// How long a connection may stay without being admitted.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);

/// How many such connections are kept beyond one for each rank.
const SPARE_PLACES: usize = 64;

pub(crate) struct Listener {
    _close_on_fork: CloseOnFork,
    listener: TcpListener,
    credentials: Credentials,
    places: usize,
    strangers: HashMap<Token, (Instant, Incoming)>,
}

/// A caller that has proved itself, with its first message, or why it was turned away.
pub(crate) type Arrival<T> = Result<(T, Connection), Rejection>;

impl Listener {
    pub fn new(
        port: Port,
        credentials: &Credentials,
        size: usize,
        registry: &Registry,
    ) -> io::Result<Self> {
        let mut listener = TcpListener::from_std(port.socket);
        let token = Token(listener.as_raw_fd() as usize);
        registry.register(&mut listener, token, Interest::READABLE)?;
        Ok(Self {
            _close_on_fork: port.close_on_fork,
            listener,
            credentials: credentials.clone(),
            places: size + SPARE_PLACES,
            strangers: HashMap::new(),
        })
    }

    /// Handles an event, if it is the listener's. The error is one of accepting.
    pub fn handle<T: DeserializeOwned>(
        &mut self,
        token: Token,
        registry: &Registry,
    ) -> io::Result<Option<Arrival<T>>> {
        if token.0 == self.listener.as_raw_fd() as usize {
            return self.accept(registry).map(|()| None);
        }
        let stranger = self.strangers.get_mut(&token);
        let outcome = stranger.and_then(|(_, it)| it.advance(&self.credentials).transpose());
        Ok(outcome.and_then(|hello| {
            let (_, incoming) = self.strangers.remove(&token)?;
            Some(hello.map(|hello| (hello, incoming.connection)))
        }))
    }

    /// Hangs up on those who have been silent for too long, and takes the callers for which there
    /// was no descriptor before.
    pub fn sweep(&mut self, registry: &Registry) {
        self.strangers
            .retain(|_, (since, _)| since.elapsed() < PATIENCE);
        let _ = self.accept(registry);
    }

    fn accept(&mut self, registry: &Registry) -> io::Result<()> {
        loop {
            match self.listener.accept() {
                Ok((stream, _)) => {
                    if self.strangers.len() >= self.places {
                        self.evict_oldest();
                    }
                    let greet = |connection| Incoming::greet(connection, &self.credentials);
                    if let Ok(incoming) = Connection::new(stream, registry).and_then(greet) {
                        let token = incoming.connection.token();
                        self.strangers.insert(token, (Instant::now(), incoming));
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
