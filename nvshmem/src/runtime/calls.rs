//! The lock on the library, and the transfers that it has yet to complete.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpucomm_bootstrap::backend::{GpuUser, TrackedStream};
use gpucomm_buffer::stream::{StreamId, on_any_thread, refuse_capture};
use nvshmem_sys::Library;

use crate::Result;
use crate::ffi::raw;

/// The right to call the library.
#[derive(Debug, Default)]
pub(crate) struct Calls {
    /// The stream whose non-blocking transfers no quiet has covered yet.
    pub unfinished: Option<(Arc<CudaStream>, StreamId)>,
    /// The stream of the last operation.
    tracked: Option<Arc<TrackedStream>>,
}

impl Calls {
    /// Begins an operation on `stream`.
    #[inline(always)]
    pub fn track(&mut self, gpu: &GpuUser, stream: &Arc<CudaStream>) {
        if (self.tracked.as_ref()).is_none_or(|last| last.raw() != stream.cu_stream()) {
            self.change_stream(gpu, stream);
        }
    }

    #[cold]
    fn change_stream(&mut self, gpu: &GpuUser, stream: &Arc<CudaStream>) {
        self.tracked = None;
        // SAFETY: the record keeps its own stream alive.
        self.tracked = Some(unsafe { gpu.stream(stream, stream.cu_stream()) });
    }

    /// The record of the work on that operation's stream.
    #[inline(always)]
    pub fn tracked(&self) -> &Arc<TrackedStream> {
        self.tracked.as_ref().expect("an operation has begun")
    }

    /// Notes a non-blocking transfer on `stream`.
    pub fn start_transfer(&mut self, library: &Library, stream: &Arc<CudaStream>) -> Result<()> {
        self.before_quiet(library, stream)?;
        self.unfinished = Some((stream.clone(), StreamId::of(stream.cu_stream())));
        Ok(())
    }

    /// Prepares a quiet or a barrier on `stream`.
    ///
    /// NVSHMEM keeps one record of unfinished transfers for all streams, which any quiet clears. So
    /// those of another stream must be tied to it now, or its own quiet would not wait for them.
    #[inline]
    pub fn before_quiet(&mut self, library: &Library, stream: &CudaStream) -> Result<()> {
        if let Some((other, id)) = &self.unfinished
            && *id != StreamId::of(stream.cu_stream())
        {
            // SAFETY: the stream is live, and its context is current.
            unsafe { refuse_capture(other.cu_stream()) }?;
            let other = on_any_thread(other.cu_stream()).cast();
            // SAFETY: the library is running, `self` is its lock, and the stream is live.
            unsafe { library.nvshmemx_quiet_on_stream()?(other) };
        }
        self.unfinished = None;
        Ok(())
    }

    pub fn quiet(&mut self, library: &Library, stream: &CudaStream) -> Result<()> {
        self.before_quiet(library, stream)?;
        // SAFETY: the library is running, `self` is its lock, and the stream is live.
        unsafe { library.nvshmemx_quiet_on_stream()?(raw(stream)) };
        Ok(())
    }
}
