//! The first meeting of the ranks, at rank 0. Each side returns when all ranks have arrived.

mod client;
mod guests;
mod participant;
mod server;

pub(crate) use client::{challenge, connect};
pub(crate) use participant::{Age, Participant};
pub(crate) use server::serve;
