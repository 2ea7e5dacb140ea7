//! The hub's connections to the other ranks.

use std::{collections::HashMap, io, time::Duration};

use mio::Token;
use serde::de::DeserializeOwned;

use crate::net::{Connection, Frame};

/// A connection to a rank.
pub(crate) struct Link {
    pub connection: Connection,
    /// The time since the rank was last heard.
    pub silence: Duration,
}

impl Link {
    pub fn new(mut connection: Connection) -> Self {
        connection.trust();
        Self {
            connection,
            silence: Duration::ZERO,
        }
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let message = self.connection.receive()?;
        if message.is_some() {
            self.silence = Duration::ZERO;
        }
        Ok(message)
    }
}

/// Links, found by rank or by the token of an event.
#[derive(Default)]
pub(crate) struct Links {
    by_rank: HashMap<usize, Link>,
    by_token: HashMap<Token, usize>,
}

impl Links {
    pub fn insert(&mut self, rank: usize, connection: Connection) {
        self.by_token.insert(connection.token(), rank);
        self.by_rank.insert(rank, Link::new(connection));
    }

    pub fn remove(&mut self, rank: usize) {
        if let Some(link) = self.by_rank.remove(&rank) {
            self.by_token.remove(&link.connection.token());
        }
    }

    pub fn len(&self) -> usize {
        self.by_rank.len()
    }

    pub fn contains(&self, rank: usize) -> bool {
        self.by_rank.contains_key(&rank)
    }

    pub fn rank_of(&self, token: Token) -> Option<usize> {
        self.by_token.get(&token).copied()
    }

    pub fn get(&mut self, rank: usize) -> Option<&mut Link> {
        self.by_rank.get_mut(&rank)
    }

    pub fn iter(&mut self) -> impl Iterator<Item = (usize, &mut Link)> {
        self.by_rank.iter_mut().map(|(&rank, link)| (rank, link))
    }

    pub fn send_to_all(&mut self, frame: &Frame) {
        self.iter()
            .for_each(|(_, link)| link.connection.send(frame.clone()));
    }

    pub fn flush(&mut self) {
        self.iter().for_each(|(_, link)| link.connection.flush());
    }
}
