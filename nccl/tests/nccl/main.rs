//! What the scenario suite cannot check, because it takes another machine or a failure.

mod allocations;
mod blame;
mod buckets;
mod buffers;
mod comparing;
mod failures;
mod frameworks;
mod holding;
mod kernels;
mod leaving;
mod library;
mod machines;
mod process;
mod threads;

use std::fmt::Display;

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, CudaSlice, DriverError};
use gpucomm_testing::Simulation;
use nccl::{Communicator, Config, Job};

fn connect(job: &Job) -> anyhow::Result<(Communicator, CudaSlice<f32>)> {
    let stream = job.device()?.new_stream()?;
    Ok((
        Communicator::connect(job, &stream)?,
        stream.clone_htod(&[1.0; 8])?,
    ))
}

/// The `tensor` and the `data` communicator of a mesh that is two ranks wide.
fn mesh(world: &Communicator) -> anyhow::Result<[Communicator; 2]> {
    let part = |color, name| {
        anyhow::Ok(
            world
                .split(Some(color), 0, &Config::new().name(name))?
                .unwrap(),
        )
    };
    Ok([
        part(world.rank() / 2, "tensor")?,
        part(world.rank() % 2, "data")?,
    ])
}

/// The job's deadline is far away, so it ends none of the waits.
fn patient(ranks: usize) -> Simulation {
    Simulation::new(ranks)
        .env("GPUCOMM_TIMEOUT", "600")
        .timeout(std::time::Duration::from_secs(40))
}

/// Work runs only when something waits for it.
fn late(ranks: usize) -> Simulation {
    patient(ranks).env("GPUCOMM_SIM_DELAY_MS", "60000")
}

/// Has cudarc put an error aside, as a failed drop does.
fn put_error_aside(context: &CudaContext) {
    context.record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_INVALID_VALUE)));
}

fn pause(millis: u64) {
    std::thread::sleep(std::time::Duration::from_millis(millis));
}

#[track_caller]
fn assert_error<T>(result: Result<T, impl Display>, texts: &[&str]) {
    let Err(error) = result else {
        panic!("succeeded, want an error with {texts:?}")
    };
    let message = error.to_string();
    assert!(
        texts.iter().all(|text| message.contains(text)),
        "want {texts:?} in: {message}"
    );
}
