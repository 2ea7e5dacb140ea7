//! What the scenario suite cannot check, because it takes another machine or a failure.

mod allocations;
mod failures;
mod leaving;
mod library;
mod machines;
mod threads;

use std::fmt::Display;

use cudarc::driver::CudaSlice;
use nccl::{Communicator, Job};

fn connect(job: &Job) -> anyhow::Result<(Communicator, CudaSlice<f32>)> {
    let stream = job.device()?.new_stream()?;
    Ok((
        Communicator::connect(job, &stream)?,
        stream.clone_htod(&[1.0; 8])?,
    ))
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
