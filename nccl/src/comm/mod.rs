//! Making, resizing and ending a communicator.
//!
//! A [`Communicator`] is a handle with a stream. All its handles share one [`Core`], which joins the
//! C communicator ([`RawComm`]) to the job's channel.

mod borrow;
mod captured;
mod close;
mod communicator;
mod completion;
mod connect;
mod connecting;
mod core;
mod deregister;
mod init;
mod locks;
mod overlap;
mod raw_comm;
mod recover;
mod registered;
mod resize;
mod sharing;
mod streams;
mod substitute;
mod thread;
mod unclaimed;
mod wait;

pub(crate) use self::core::Core;
pub(crate) use captured::GraphUse;
pub use communicator::Communicator;
pub use completion::Completion;
pub use connecting::Connecting;
pub(crate) use locks::{in_lock_order, locked_all};
pub use overlap::{Work, WorkError};
pub(crate) use raw_comm::{RawComm, State, Stop};
pub(crate) use registered::{Entry, RawDevice, Registered};
use streams::OpStream;
pub(crate) use thread::Background;
