//! Sockets: framed connections, the listener that admits ranks, and the caller's side of it.

mod address;
mod connection;
mod dial;
mod listener;

pub(crate) use address::{Endpoint, Reservation, Scope, host_name, listen, reachable_addresses};
pub(crate) use connection::{Connection, Frame};
pub(crate) use dial::{Backoff, dial};
pub(crate) use listener::{Credentials, Greeting, Hello, Listener};
