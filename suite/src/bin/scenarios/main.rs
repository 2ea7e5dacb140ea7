//! The scenario suite: every safe operation against results computed on the CPU.
//!
//! The same binary runs on the simulator and on the real libraries, at any number of ranks.
//! `scenarios [PREFIX]...` runs the scenarios whose names start with a prefix, or all of them.

mod gdrcopy;
mod harness;
mod nccl;
mod nvshmem;

use std::process::ExitCode;

fn main() -> anyhow::Result<ExitCode> {
    let mut suite = harness::Suite::new(gpucomm_bootstrap::Job::from_env()?);
    suite.section("nccl", nccl::run);
    suite.section("gdrcopy", gdrcopy::run);
    suite.section("nvshmem", nvshmem::run);
    Ok(suite.finish())
}
