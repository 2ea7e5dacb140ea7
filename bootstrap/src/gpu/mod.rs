//! What is in flight on each GPU, and what happens to it after a failure: hold, tell, release.
//!
//! Revoking a communicator lets the work behind it run on unfinished buffers, here and on its peers.
//! A stream that is left alone does no harm. So a failure first only *holds* the stream. Once a call
//! has *told* the program, and the other ranks are safe too, the [`monitor`] *releases* it.

mod gate;
mod graph;
mod hold;
mod monitor;
mod order;
mod replay;
mod sides;
mod streams;
mod stuck;
mod told;
mod user;

pub(crate) use gate::{hold_back, pin_counter};
pub(crate) use graph::let_go_of_all_graphs;
pub use graph::{Captured, ForeignGraph, let_go_of_graphs, let_go_of_graphs_until};
pub use monitor::is_fault;
pub(crate) use monitor::{
    attach, detach, ends_of_all_work, held_failure, is_any_held, tell, tell_all,
};
pub use order::StreamOrder;
pub use streams::TrackedStream;
pub use told::unseen;
pub use user::GpuUser;
