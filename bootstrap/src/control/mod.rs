//! The control plane of a job.
//!
//! Each rank runs one thread, the [`control_loop`], which does the I/O for its [`node`]. Rank 0's
//! node also holds the [`hub`], which gathers values, compares progress and relays news until all
//! ranks have left. No other rank takes its place, so its loss fails the job.
//!
//! User threads never touch a socket. They write into the [`ChannelState`] of a channel, and the
//! node sends the hub whatever is new there.

mod channel;
mod control_loop;
mod failure;
mod hub;
mod member;
mod message;
mod node;
mod rendezvous;
mod roster;
mod session;
#[cfg(test)]
mod tests;

pub(crate) use channel::{ChannelState, Counter, Gate, GpuWork, Locked};
pub(crate) use failure::{ChannelId, Failure, Waiter};
pub(crate) use member::{Member, Waiting};
pub(crate) use message::Update;
pub(crate) use rendezvous::{Age, Participant, challenge, connect, serve};
pub(crate) use roster::Joined;
pub(crate) use session::Session;
