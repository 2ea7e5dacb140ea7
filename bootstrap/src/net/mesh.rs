//! One rank's links to the others of its job. A link is made when either end first sends.
//!
//! A link whose connection closes or stalls is dialled again. That tells a death, where the port
//! refuses, from a reset. It also ends an outage at once: TCP alone doubles the pause between its
//! retries, so it would take up to twice the outage, and give up for good after 15 minutes.

use std::{
    collections::HashMap,
    io::ErrorKind,
    net::SocketAddr,
    time::{Duration, Instant},
};

use mio::{Events, Poll, Token};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Connection, Credentials, Frame, Listener, Rejection,
    handshake::Outgoing,
    link::{self, Link},
    listener,
};

/// How long a message may go unconfirmed before another connection is tried.
const STALL: Duration = Duration::from_secs(2);

/// How long an attempt has to reach the peer's host before the next one begins.
const ATTEMPT: Duration = Duration::from_millis(500);

/// How long a peer whose connection has closed may be out of reach before that is reported.
const BROKEN_AFTER: Duration = Duration::from_secs(2);

/// When both ends dial within this time, the higher rank's connection stays.
const CROSSING: Duration = Duration::from_secs(1);

/// What has become known of a peer.
#[derive(Clone, Debug)]
pub(crate) enum News<T> {
    Message(T),
    /// Its connection has closed, and its host is out of reach. It may still be running.
    Broken,
    /// It no longer listens, so it has ended or has left the job. Nothing follows.
    Refused,
}

#[derive(Default)]
struct Peer {
    link: Link,
    attempt: Option<Outgoing>,
    /// When the last attempt began, and when one last succeeded.
    dialled: Option<Instant>,
    answered: Option<Instant>,
    /// When the connection closed, until the peer's host has been reached again.
    closed: Option<Instant>,
    has_refused: bool,
}

pub(crate) struct Mesh {
    rank: usize,
    addresses: Vec<SocketAddr>,
    credentials: Credentials,
    poll: Poll,
    listener: Option<Listener>,
    peers: HashMap<usize, Peer>,
    /// The rank behind each socket. An entry may outlive its socket.
    ranks: HashMap<Token, usize>,
    /// The peers that have something to be written, and those that may have something to be read.
    unflushed: Vec<usize>,
    unread: Vec<usize>,
}

impl Mesh {
    /// The `listener` and the `connections` must be registered with `poll`.
    pub fn new(
        rank: usize,
        addresses: Vec<SocketAddr>,
        credentials: Credentials,
        poll: Poll,
        listener: Option<Listener>,
        connections: impl IntoIterator<Item = (usize, Connection)>,
    ) -> Self {
        let mut mesh = Self {
            rank,
            addresses,
            credentials,
            poll,
            listener,
            peers: HashMap::new(),
            ranks: HashMap::new(),
            unflushed: Vec::new(),
            unread: Vec::new(),
        };
        for (rank, connection) in connections {
            mesh.attach(rank, connection);
        }
        mesh
    }

    /// Queues a message for [`flush`](Self::flush).
    pub fn send(&mut self, audience: &[usize], message: &impl Serialize) {
        let mut frame = None;
        for &rank in audience.iter().filter(|&&rank| rank < self.addresses.len()) {
            let peer = self.peers.entry(rank).or_default();
            if !peer.has_refused {
                let frame = frame.get_or_insert_with(|| link::pack(message));
                peer.link.send(frame.clone());
                self.unflushed.push(rank);
            }
        }
    }

    pub fn flush(&mut self) {
        while let Some(rank) = self.unflushed.pop() {
            let peer = self.peers.entry(rank).or_default();
            peer.link.flush();
            if peer.link.connection().is_none() && peer.dialled.is_none() {
                self.dial(rank);
            }
        }
    }

    /// Waits for at most `patience`, or until the poller is woken, and passes on all news.
    pub fn receive<T: DeserializeOwned>(
        &mut self,
        events: &mut Events,
        patience: Duration,
        mut tell: impl FnMut(usize, News<T>),
    ) {
        let patience = patience * u32::from(self.unread.is_empty());
        // The only error that a valid poll gives is an interruption.
        let _ = self.poll.poll(events, Some(patience));
        for token in events.iter().map(|event| event.token()) {
            self.unread.extend(self.ranks.get(&token));
            if let Some(listener) = &mut self.listener
                && let Ok(Some(Ok((rank, connection)))) =
                    listener.handle(token, self.poll.registry())
            {
                self.welcome(rank, connection);
            }
        }
        while let Some(rank) = self.unread.pop() {
            self.read(rank, &mut tell);
        }
    }

    /// Keeps the clocks. To be called several times a second.
    pub fn tick<T>(&mut self, mut tell: impl FnMut(usize, News<T>)) {
        if let Some(listener) = &mut self.listener {
            listener.sweep(self.poll.registry());
        }
        let mut due = Vec::new();
        for (&rank, peer) in self.peers.iter_mut().filter(|(_, it)| !it.has_refused) {
            peer.link.flush();
            let is_reached = (peer.attempt.as_ref()).is_some_and(|it| it.connection.ends().is_ok());
            peer.closed.take_if(|_| is_reached);
            if (peer.closed.take_if(|at| at.elapsed() >= BROKEN_AFTER)).is_some() {
                tell(rank, News::Broken);
            }
            let pause = if is_reached {
                listener::PATIENCE
            } else {
                ATTEMPT
            };
            if peer.link.connection().is_some() && peer.link.stalled_for() < STALL {
                peer.attempt = None;
            } else if peer.dialled.is_none_or(|at| at.elapsed() >= pause) {
                due.push(rank);
            }
        }
        due.into_iter().for_each(|rank| self.dial(rank));
    }

    fn dial(&mut self, rank: usize) {
        let peer = self.peers.entry(rank).or_default();
        peer.dialled = Some(Instant::now());
        peer.attempt = Outgoing::open(self.addresses[rank], self.poll.registry()).ok();
        let token = peer.attempt.as_ref().map(|it| it.connection.token());
        self.ranks.extend(token.map(|token| (token, rank)));
    }

    fn welcome(&mut self, rank: usize, connection: Connection) {
        let is_unwanted = self.peers.get(&rank).is_some_and(|peer| {
            let has_crossed = peer.answered.is_some_and(|at| at.elapsed() < CROSSING);
            peer.has_refused || has_crossed && rank < self.rank
        });
        if rank < self.addresses.len() && !is_unwanted {
            self.attach(rank, connection);
        }
    }

    fn attach(&mut self, rank: usize, connection: Connection) {
        self.ranks.insert(connection.token(), rank);
        let peer = self.peers.entry(rank).or_default();
        peer.link.replace(Some(connection));
        (peer.attempt, peer.answered, peer.closed) = (None, None, None);
        // Events are edges, and the handshake may have consumed some.
        self.unread.push(rank);
    }

    fn read<T: DeserializeOwned>(&mut self, rank: usize, tell: &mut impl FnMut(usize, News<T>)) {
        let peer = self.peers.entry(rank).or_default();
        peer.link.flush();
        while let Some(received) = peer.link.receive().transpose() {
            match received {
                Ok(message) => tell(rank, News::Message(message)),
                Err(_) => {
                    // When TCP gives up on a long outage, that says nothing of the peer.
                    let was_in_touch = peer.link.stalled_for() < STALL;
                    peer.link.replace(None);
                    (peer.answered, peer.closed) = (None, was_in_touch.then(Instant::now));
                    return self.dial(rank);
                }
            }
        }
        let Some(mut attempt) = peer.attempt.take() else {
            return;
        };
        match attempt.advance(&self.credentials) {
            Ok(false) => peer.attempt = Some(attempt),
            Ok(true) => {
                attempt.connection.send(Frame::new(&self.rank));
                self.attach(rank, attempt.connection);
                self.peers.entry(rank).or_default().answered = Some(Instant::now());
            }
            // While the old connection stands, a refusal may be a firewall's.
            Err(_) if peer.link.connection().is_some() => {}
            // A process that is dying resets the callers that were queued at its port.
            Err(Rejection::Io(error)) if error.kind() == ErrorKind::ConnectionReset => {
                self.dial(rank);
            }
            Err(Rejection::Io(error)) if error.kind() != ErrorKind::ConnectionRefused => {}
            Err(_) => {
                *peer = Peer::default();
                peer.has_refused = true;
                tell(rank, News::Refused);
            }
        }
    }
}
