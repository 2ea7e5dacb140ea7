//! The first meeting of the ranks, at rank 0.

mod client;
mod peers;
mod server;

use std::net::TcpListener;

pub(super) use peers::Sockets;
pub(crate) use peers::{Joined, Participant};

use crate::{
    Result,
    net::{Credentials, Endpoint, Scope},
};

/// A rank's side of the rendezvous.
pub(crate) enum Side {
    /// For rank 0, with the address that the others were given.
    Server(TcpListener, String),
    /// For the others: places where rank 0 may listen, and who must be able to reach them.
    Client(Vec<Endpoint>, Scope),
}

/// Returns when all ranks have arrived.
pub(crate) fn rendezvous(
    participant: Participant,
    side: Side,
    credentials: &Credentials,
) -> Result<Joined> {
    match side {
        Side::Server(socket, address) => server::serve(participant, socket, address, credentials),
        Side::Client(endpoints, scope) => {
            client::connect(participant, &endpoints, scope, credentials)
        }
    }
}
