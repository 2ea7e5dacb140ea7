//! Keeps work in order when it moves between streams.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpucomm_buffer::stream::{is_same, on_any_thread, order};

use crate::Result;
use crate::ffi::refuse_capture;

/// The stream that last used something which only one operation may use at a time, such as a
/// team's synchronization counters.
#[derive(Debug, Default)]
pub(crate) struct StreamOrder(Option<Arc<CudaStream>>);

impl StreamOrder {
    /// Fails if entering would draw `stream` into a capture.
    #[inline]
    pub fn check(&self, stream: &CudaStream) -> Result<()> {
        match &self.0 {
            Some(last) if !is_same(last.cu_stream(), stream.cu_stream()) => refuse_capture(last),
            _ => Ok(()),
        }
    }

    /// Forgets the last stream, whose use has finished.
    pub fn clear(&mut self) {
        self.0 = None;
    }

    /// Makes `stream` wait for all that the last stream holds. Both belong to the world's
    /// context.
    #[inline]
    pub fn enter(&mut self, stream: &Arc<CudaStream>) -> Result<()> {
        self.check(stream)?;
        match &self.0 {
            Some(last) if is_same(last.cu_stream(), stream.cu_stream()) => return Ok(()),
            // SAFETY: the `Arc`s keep both streams alive, and they share a context.
            Some(last) => unsafe {
                order(
                    stream.context(),
                    on_any_thread(last.cu_stream()),
                    stream.cu_stream(),
                )?;
            },
            None => {}
        }
        self.0 = Some(stream.clone());
        Ok(())
    }
}
