//! The messages between two ranks: each arrives once and in order, over any number of connections.

use std::{
    collections::VecDeque,
    io,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Connection, Frame};

/// How long a confirmation waits for a message to travel with.
const CONFIRMATION_DELAY: Duration = Duration::from_millis(700);

#[derive(Serialize, Deserialize)]
enum Packet<T> {
    /// Opens a connection: so many messages came before the next.
    Resume(u64),
    /// So many messages have arrived.
    Confirm(u64),
    Message(T),
}

/// Encodes a message for [`Link::send`].
pub(super) fn pack(message: &impl Serialize) -> Frame {
    Frame::new(&Packet::Message(message))
}

#[derive(Default)]
pub(super) struct Link {
    connection: Option<Connection>,
    /// What a new connection must send again, and how many messages came before it.
    unconfirmed: VecDeque<Frame>,
    confirmed: u64,
    received: u64,
    /// How many messages the connection will repeat that have arrived before.
    repeats: u64,
    /// Since when the peer has been owed a confirmation.
    owing_since: Option<Instant>,
    /// Since when something has been unconfirmed, with not a byte from the peer.
    waiting_since: Option<Instant>,
}

impl Link {
    pub fn connection(&self) -> Option<&Connection> {
        self.connection.as_ref()
    }

    /// Goes on over `connection`, or over none. Gives the one that it replaces.
    pub fn replace(&mut self, mut connection: Option<Connection>) -> Option<Connection> {
        if let Some(connection) = &mut connection {
            connection.send(Frame::new(&Packet::<()>::Resume(self.confirmed)));
            let frames = self.unconfirmed.iter().cloned();
            frames.for_each(|frame| connection.send(frame));
            self.waiting_since = self.waiting_since.map(|_| Instant::now());
        }
        std::mem::replace(&mut self.connection, connection)
    }

    pub fn send(&mut self, frame: Frame) {
        self.confirm();
        self.waiting_since.get_or_insert_with(Instant::now);
        self.unconfirmed.push_back(frame.clone());
        if let Some(connection) = &mut self.connection {
            connection.send(frame);
        }
    }

    pub fn flush(&mut self) {
        if (self.owing_since).is_some_and(|since| since.elapsed() >= CONFIRMATION_DELAY) {
            self.confirm();
        }
        self.connection.iter_mut().for_each(Connection::flush);
    }

    /// How long the peer has left a message unanswered.
    pub fn stalled_for(&self) -> Duration {
        self.waiting_since
            .map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// The next message, or `None` once the socket has run dry. A close is an error.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        while let Some(connection) = &mut self.connection {
            let before = connection.bytes_read();
            let packet = connection.receive()?;
            let has_read = connection.bytes_read() > before;
            if has_read {
                self.waiting_since = self.waiting_since.map(|_| Instant::now());
            }
            // Part of a long message is confirmed too, to show its sender that the line works.
            if matches!(packet, Some(Packet::Message(_))) || packet.is_none() && has_read {
                self.owing_since.get_or_insert_with(Instant::now);
            }
            match packet {
                None => break,
                Some(Packet::Resume(count)) => self.repeats = self.received.saturating_sub(count),
                Some(Packet::Confirm(count)) => {
                    while self.confirmed < count && self.unconfirmed.pop_front().is_some() {
                        self.confirmed += 1;
                    }
                    self.waiting_since.take_if(|_| self.unconfirmed.is_empty());
                }
                Some(Packet::Message(_)) if self.repeats > 0 => self.repeats -= 1,
                Some(Packet::Message(message)) => {
                    self.received += 1;
                    return Ok(Some(message));
                }
            }
        }
        Ok(None)
    }

    fn confirm(&mut self) {
        if let Some(connection) = &mut self.connection
            && self.owing_since.take().is_some()
        {
            connection.send(Frame::new(&Packet::<()>::Confirm(self.received)));
        }
    }
}
