//! The control plane of a job.
//!
//! Each rank runs one thread, the [`driver`], with one connection to the hub: the lowest rank that
//! is still there. The hub gathers values, compares progress and relays news. It holds nothing
//! that the members cannot send again, so when its rank leaves or dies the next one takes over.
//!
//! User threads never touch a socket. They write into the [`Ledger`] of a channel, and the driver
//! tells the hub whatever is new there.

mod diagnosis;
mod driver;
pub(crate) mod exit;
mod failure;
mod group;
mod hub;
mod ledger;
mod links;
mod member;
mod message;
mod rendezvous;
mod session;
#[cfg(test)]
mod tests;
mod watchdog;

pub use exit::Ending;
pub(crate) use failure::Failure;
pub(crate) use ledger::Ledger;
pub(crate) use member::Member;
use message::{Call, ChannelId, JOB_CHANNEL};
pub(crate) use rendezvous::{Applicant, Meeting, Venue};
pub(crate) use session::Session;
