//! The hub: the part of one rank that serves all others. Nothing here does I/O.

mod blame;
mod diagnosis;
mod gatherings;
mod pairs;
mod release;
mod replies;
mod server;
mod stalls;
mod view;

pub(super) use server::Hub;
