//! What the `nccl` and `nvshmem` crates build on. Not part of the stable interface.

mod channel;
mod operation;
mod teardown;
mod wait;

use std::time::Duration;

pub use channel::Channel;
pub use operation::{Direction, Operation};
pub use teardown::{Pending, Waited, wait_in_drop};
pub use wait::{Guard, Launching};

use crate::{Result, environment::Environment};
pub use crate::{control::Ending, device::require_driver, process::forked};

/// The timeout that `GPUCOMM_TIMEOUT` sets, or the default.
pub fn default_timeout() -> Result<Duration> {
    Environment::current().timeout()
}
