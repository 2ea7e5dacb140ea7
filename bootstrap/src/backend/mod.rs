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

use crate::{Error, Result, environment::Environment, launch, process};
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

/// The errors that a job would get from the `GPUCOMM_*` variables of this process.
pub fn check_settings() -> Vec<Error> {
    let env = Environment::current();
    let outcomes = [
        env.timeout().err(),
        env.seconds("GPUCOMM_GRACE").err(),
        env.checked().err(),
        process::listed_effects(&env).err(),
    ];
    let all = outcomes.into_iter().chain(launch::check_settings(&env));
    all.flatten().collect()
}
