//! Copies between the host and a communicator's stream.
//!
//! cudarc's copies may wait for the stream, and cannot return the error of a peer. So each comes after
//! a wait of the communicator's.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use gpucomm_buffer::stream::{bind, refuse_capture};
use nccl::{Communicator, Element};

use crate::Result;

/// The stream of a healthy communicator, with its context current. A graph that captured this crate's
/// own copies and kernels would not keep their buffers.
pub(crate) fn enter(comm: &Communicator) -> Result<&Arc<CudaStream>> {
    comm.check()?;
    let stream = comm.stream();
    bind(stream.context())?;
    // SAFETY: the stream is borrowed, and its context is current.
    unsafe { refuse_capture(stream.cu_stream()) }?;
    Ok(stream)
}

pub(crate) fn upload<T: Element>(comm: &Communicator, values: &[T]) -> Result<CudaSlice<T>> {
    comm.synchronize()?;
    Ok(comm.stream().clone_htod(values)?)
}

pub(crate) fn download<T: Element>(
    comm: &Communicator,
    values: &impl DevicePtr<T>,
) -> Result<Vec<T>> {
    comm.synchronize()?;
    Ok(comm.stream().clone_dtoh(values)?)
}
