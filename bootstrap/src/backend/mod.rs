//! What the `nccl` and `nvshmem` crates build on. Not part of the stable interface.

mod channel;
mod drain;
mod exchange;
mod gpu_channel;
mod issuer;
mod teardown;
mod wait;
mod work;

use std::time::Duration;

pub use channel::Channel;
pub(crate) use exchange::Exchange;
pub use exchange::Value;
pub use gpu_channel::GpuChannel;
pub use issuer::{Issuer, LibraryError};
pub use teardown::{LateWait, Waited, wait_in_drop};
pub use wait::{Guard, Launching, Pace};
pub use work::{Work, WorkError, overlap};

use crate::{Error, Result, environment::Environment, launch, process};
pub use crate::{
    device::{driver_function, gpu_sharers, note_gpu_sharers, require_driver},
    fingerprint::fingerprint,
    gpu::{
        Captured, ForeignGraph, GpuUser, StreamOrder, TrackedStream, is_fault, let_go_of_graphs,
        let_go_of_graphs_until, unseen,
    },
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
