//! Agreeing on who survives a failure. Nothing here does I/O or reads a clock.
//!
//! One rank, the [`leader`], calls the roll twice a second. That is rank 0 for as long as it is
//! heard, and otherwise the lowest rank that is. The answers tell it who asks to go on, and it has
//! them choose the survivors by [`paxos`]. The calls also renew a [`lease`], under which a refused
//! connection proves a death. Leaders only drive: any number of them at once is safe.

mod facts;
mod leader;
mod lease;
mod note;
mod participant;
mod paxos;
#[cfg(test)]
mod tests;

pub(crate) use facts::{QUIET, Terms};
pub(crate) use note::Note;
pub(crate) use participant::{Recovery, Situation, Verdict};
pub(crate) use paxos::Team;
