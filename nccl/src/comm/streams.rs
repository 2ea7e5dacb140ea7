//! The streams that a communicator's operations run on.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;
use gpucomm_buffer::stream::{Marker, is_idle, on_any_thread, refuse_capture};
use parking_lot::Mutex;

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

    /// The context must be current.
    #[inline]
    pub(crate) fn refuse_capture(&self) -> Result<()> {
        // SAFETY: `stream` keeps `raw` alive, or else its owner does.
        Ok(unsafe { refuse_capture(self.raw) }?)
    }

    fn is_idle(&self) -> bool {
        // SAFETY: `stream` keeps `raw` alive, or else its owner does.
        let is_idle = unsafe { is_idle(self.stream.context(), on_any_thread(self.raw)) };
        is_idle == Ok(true)
    }

    pub(crate) fn marker(&self) -> Result<Marker> {
        // SAFETY: `stream` keeps `raw` alive, or else its owner does.
        Ok(unsafe { Marker::new(self.stream.context(), self.raw) }?)
    }
}

/// Every stream that may hold operations.
#[derive(Default)]
pub(crate) struct Streams(Mutex<Vec<OpStream>>);

impl Streams {
    pub fn add(&self, stream: &OpStream) {
        let mut streams = self.0.lock();
        if streams.iter().any(|known| known.raw == stream.raw) {
            return;
        }
        // Default streams have many owners, so their count of references proves nothing.
        let is_spent = |known: &OpStream| {
            !known.is_borrowed()
                && known.raw.addr() > 2
                && Arc::strong_count(&known.stream) == 1
                && known.is_idle()
        };
        streams.retain(|known| !is_spent(known));
        streams.push(stream.clone());
    }

    pub fn are_idle(&self) -> bool {
        self.0.lock().iter().all(OpStream::is_idle)
    }

    pub fn any_is_borrowed(&self) -> bool {
        self.0.lock().iter().any(OpStream::is_borrowed)
    }

    pub fn markers(&self) -> Result<Vec<Marker>> {
        self.0.lock().iter().map(OpStream::marker).collect()
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
