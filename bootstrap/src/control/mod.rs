//! The control plane of a job.
//!
//! Each rank runs one thread, the [`control_loop`], with one connection to the hub: the lowest rank
//! that is still there. The hub gathers values, compares progress and relays news. It holds nothing
//! that the members cannot send again, so when its rank leaves or dies the next one takes over.
//!
//! User threads never touch a socket. They write into the [`ChannelState`] of a channel, and the
//! control loop sends the hub whatever is new there.

mod channel;
mod control_loop;
mod failure;
mod hub;
mod links;
mod member;
mod message;
mod rendezvous;
mod session;
#[cfg(test)]
mod tests;

pub(crate) use channel::{ChannelState, GpuWork};
pub(crate) use failure::{ChannelId, Failure, Waiter};
pub(crate) use member::Member;
pub(crate) use message::Update;
pub(crate) use rendezvous::{Joined, Participant, Side, rendezvous};
pub(crate) use session::Session;
