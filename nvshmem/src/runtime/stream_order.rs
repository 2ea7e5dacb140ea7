//! Keeps a team's collectives in order when they move between streams.

use std::sync::Arc;

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaStream, DriverError};
use gpucomm_bootstrap::backend::{GpuUser, TrackedStream};
use gpucomm_buffer::stream::is_same;

use crate::{Error, Result};

/// The stream that last used a team's synchronization counters, and the team that launched there.
#[derive(Debug, Default)]
pub(crate) struct StreamOrder(Option<(Arc<TrackedStream>, u32)>);

impl StreamOrder {
    /// Makes `stream`, whose context is current, wait for that last use.
    #[inline]
    pub fn wait(&self, gpu: &GpuUser, stream: &CudaStream) -> Result<()> {
        if let Some((last, team)) = &self.0
            && !is_same(last.raw(), stream.cu_stream())
            && let Some(end) = gpu.end_of_team(last, *team).map_err(explain)?
        {
            // SAFETY: the stream is borrowed, and its context is current.
            unsafe { end.hold_back(stream.cu_stream()) }?;
        }
        Ok(())
    }

    /// Notes that `team` has used the counters on `stream`.
    #[inline]
    pub fn set(&mut self, stream: &Arc<TrackedStream>, team: u32) {
        if !self
            .0
            .as_ref()
            .is_some_and(|last| Arc::ptr_eq(&last.0, stream) && last.1 == team)
        {
            self.0 = Some((stream.clone(), team));
        }
    }
}

#[cold]
fn explain(error: DriverError) -> Error {
    match error.0 {
        CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED => Error::Capturing,
        _ => error.into(),
    }
}
