//! Copies between the host and a communicator's stream, which the crates for frameworks use too.
//!
//! cudarc's copies may wait for the stream, and cannot return the error of a peer. So each comes after
//! a wait of the communicator's.

use cudarc::driver::{CudaSlice, DevicePtr};
use nccl::{Communicator, Element, ReduceOp, Result};

pub fn upload<T: Element>(comm: &Communicator, values: &[T]) -> Result<CudaSlice<T>> {
    comm.synchronize()?;
    Ok(comm.stream().clone_htod(values)?)
}

pub fn download<T: Element>(comm: &Communicator, values: &impl DevicePtr<T>) -> Result<Vec<T>> {
    comm.synchronize()?;
    Ok(comm.stream().clone_dtoh(values)?)
}

/// Combines a few numbers of every rank, element by element.
pub fn reduce<T: Element>(comm: &Communicator, values: &[T], op: ReduceOp) -> Result<Vec<T>> {
    let mut values = upload(comm, values)?;
    comm.all_reduce_in_place(&mut values, op)?;
    download(comm, &values)
}
