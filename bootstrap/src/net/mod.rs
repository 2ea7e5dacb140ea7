//! Sockets: framed connections, the handshake that admits a rank, and the links among a job's ranks.

mod address;
mod connection;
mod dial;
mod handshake;
mod link;
mod listener;
mod mesh;

pub(crate) use address::{Endpoint, Port, Reservation, Scope, host_name, reachable_addresses};
pub(crate) use connection::{Connection, Frame};
pub(crate) use dial::{Backoff, Dialler};
pub(crate) use handshake::{Credentials, Rejection};
pub(crate) use listener::Listener;
pub(crate) use mesh::{Mesh, News};
