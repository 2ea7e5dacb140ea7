//! What the examples share.
#![allow(dead_code, reason = "each example uses a part")]

pub mod gpt;
pub mod task;

use anyhow::Result;
use candle_core::Device;
use gpucomm_candle::Job;

/// The rank's GPU, or the CPU in a build without the feature `cuda`.
pub fn device(job: &Job) -> Result<Device> {
    Ok(Device::cuda_if_available(job.device()?.ordinal())?)
}

/// Prints `PASSED` once every rank has come this far.
pub fn pass(job: &Job) -> Result<()> {
    job.barrier()?;
    if job.rank() == 0 {
        println!("PASSED");
    }
    Ok(())
}
