//! One rank's record of one channel, shared by the user's threads and the control loop.

mod blocking;
mod compare;
mod counts;
mod gate;
mod history;
mod report;
mod series;
mod state;

pub(crate) use gate::{Counter, Gate};
pub(crate) use state::{ChannelState, GpuWork, Locked, Teardown};
