//! This crate's own copies and kernels on a communicator's stream.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaView};
use gpucomm_buffer::stream::{bind, refuse_capture};
use nccl::{Buffer, BufferMut, Communicator, Element, Transfer};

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

/// Lays `parts` end to end, with one launch for many. The crates for frameworks pack gradients with it.
///
/// # Errors
///
/// Fails if the communicator has, if its stream is being captured, or if a part is on another GPU.
pub fn join<T: Element>(comm: &Communicator, parts: &[CudaView<T>]) -> Result<CudaSlice<T>> {
    let (stream, kernels) = (enter(comm)?, comm.kernels()?);
    let parts = parts.iter().map(|part| part.lease(stream));
    let parts = parts.collect::<Result<Vec<_>, _>>()?;
    // SAFETY: any bits are a valid element, and the copies write them all.
    let mut whole = unsafe { stream.alloc(parts.iter().map(|part| part.len()).sum()) }?;
    let lease = whole.lease_mut(stream)?;
    let transfers = parts.iter().scan(lease.ptr(), |end, part| {
        let (src, dst, bytes) = (part.ptr(), *end, part.num_bytes() as u64);
        *end += bytes;
        Some(Transfer { src, dst, bytes })
    });
    // SAFETY: the context is current, all are leased to the stream, and the parts just fill the whole.
    unsafe { kernels.copy(transfers, stream.cu_stream()) }?;
    drop(lease);
    Ok(whole)
}
