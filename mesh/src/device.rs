//! The stream for this crate's own copies and kernels.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpucomm_buffer::stream::{bind, refuse_capture};
use nccl::Communicator;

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
