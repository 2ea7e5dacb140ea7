//! Operations. Each passes through these files in this order, and never goes back:
//!
//! 1. `collectives` has the public method.
//! 2. `record` leases the buffers, and has `check` turn the arguments into a `Call`.
//! 3. `group` passes the call on at once, or keeps it for a group or a graph.
//! 4. `submit` takes the locks, and has `announce` tell the job.
//! 5. `call` makes the C call.

mod announce;
mod call;
mod check;
mod collectives;
mod graph;
mod group;
mod record;
mod single_rank;
mod submit;
mod trivial;
mod warm_up;

pub(crate) use check::{Args, same_type};
pub use graph::{Capture, Graph};
pub use group::Group;
pub(crate) use group::{needs_shared, recycle};
pub(crate) use submit::abandon;
