//! The stream that a handle's operations run on.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;
use gpucomm_buffer::stream::{bind, refuse_capture};

use crate::Result;

/// A stream that operations are launched on.
#[derive(Clone, Debug)]
pub(crate) struct OpStream {
    /// The stream that cudarc's buffers are leased to.
    pub(crate) stream: Arc<CudaStream>,
    /// The stream that NCCL is given: the same, unless it is borrowed from another framework.
    pub(crate) raw: CUstream,
}

// SAFETY: CUDA streams may be used from any thread.
unsafe impl Send for OpStream {}
// SAFETY: as above.
unsafe impl Sync for OpStream {}

impl OpStream {
    pub(crate) fn new(stream: &Arc<CudaStream>) -> Self {
        Self {
            stream: stream.clone(),
            raw: stream.cu_stream(),
        }
    }

    #[inline]
    pub(crate) fn is_borrowed(&self) -> bool {
        self.raw != self.stream.cu_stream()
    }

    /// Makes the context current.
    #[inline]
    pub(crate) fn refuse_capture(&self) -> Result<()> {
        bind(self.stream.context())?;
        // SAFETY: `stream` keeps `raw` alive, or else its owner does.
        Ok(unsafe { refuse_capture(self.raw) }?)
    }
}
