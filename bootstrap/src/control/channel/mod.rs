//! One rank's record of one channel, shared by the user's threads and the control loop.

mod blocking;
mod counts;
mod report;
mod state;

pub(crate) use state::{ChannelState, GpuWork, Teardown};
