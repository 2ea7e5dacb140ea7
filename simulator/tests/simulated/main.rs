//! The simulator catches the mistakes that it promises to catch.
//!
//! These tests make those mistakes on purpose, so they call the C functions directly. That is safe
//! here: a device address is only a number, which the simulator checks.

mod capture;
mod driver;
mod gdrcopy;
mod nccl;
mod nvshmem;
mod settings;

use gpucomm_testing::Simulation;

/// Work never grows old here, so the order in which it runs does not depend on the machine's load.
fn frozen(ranks: usize) -> Simulation {
    Simulation::new(ranks).env("GPUCOMM_SIM_DELAY_MS", "3600000")
}

/// Calls a C function of the simulator.
macro_rules! c {
    ($call:expr) => {
        // SAFETY: host pointers are valid; the simulator checks handles and device addresses.
        unsafe { $call }
    };
}
use c;
