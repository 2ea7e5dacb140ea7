//! What the `nccl` and `nvshmem` crates build on. Not part of the stable interface.

mod channel;
mod gpu_channel;
mod teardown;
mod wait;

use std::time::Duration;

pub use channel::{Channel, Value};
pub use gpu_channel::GpuChannel;
pub use teardown::{LateWait, Waited, wait_in_drop};
pub use wait::{Guard, Launching};

use crate::{Result, environment::Environment};
pub use crate::{
    device::require_driver,
    fingerprint::fingerprint,
    gpu::{GpuUser, TrackedStream, ends_of_all_work, is_fault, unseen},
    operation::{Direction, Memory, Operation},
    process::{Ending, extend_environment, forked, tell_user},
    ranks::by_majority,
};

/// The timeout that `GPUCOMM_TIMEOUT` sets, or the default.
pub fn default_timeout() -> Result<Duration> {
    Environment::current().timeout()
}
