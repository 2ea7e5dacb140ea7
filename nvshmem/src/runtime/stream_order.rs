//! Keeps a team's collectives in order when they move between streams.

use std::sync::Arc;

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaStream, DriverError};
use gpucomm_bootstrap::backend::{GpuUser, TrackedStream};
use gpucomm_buffer::stream::{Marker, StreamId};

use crate::{Error, Result};

/// Where a team's last collective went. Two at once would mix up their use of the team's scratch space.
#[derive(Debug, Default)]
pub(crate) struct StreamOrder {
    /// The stream, and the team under whose number the work is known there.
    launched: Option<(Arc<TrackedStream>, StreamId, u32)>,
    /// The capture, and the point in it.
    captured: Option<(u64, Marker)>,
}

impl StreamOrder {
    /// Makes `stream`, whose context is current, wait for the last collective.
    #[inline]
    pub fn wait(&self, gpu: &GpuUser, stream: &CudaStream, capture: Option<u64>) -> Result<()> {
        let stream = stream.cu_stream();
        // SAFETY: the stream is borrowed, and its context is current.
        let hold_back = |end: &Marker| unsafe { end.hold_back(stream) };
        match (capture, &self.captured, &self.launched) {
            (Some(capture), Some((known, end)), _) if capture == *known => Ok(hold_back(end)?),
            (None, _, Some((last, id, team))) if *id != StreamId::of(stream) => {
                let mut ends = gpu.ends_of_team(last, *team);
                ends.try_for_each(|end| hold_back(&*end?)).map_err(explain)
            }
            _ => Ok(()),
        }
    }

    /// Notes a collective that is about to be launched.
    #[inline]
    pub fn set(&mut self, stream: &Arc<TrackedStream>, team: u32) {
        let id = StreamId::of(stream.raw());
        if !matches!(self.launched, Some((_, known, of)) if (known, of) == (id, team)) {
            self.launched = Some((stream.clone(), id, team));
        }
    }

    /// Notes a collective that has just been captured.
    #[cold]
    pub fn set_captured(&mut self, stream: &CudaStream, capture: u64) -> Result<()> {
        let mut end = Marker::new(stream.context())?;
        // SAFETY: the stream is borrowed, and in the marker's context.
        unsafe { end.set(stream.cu_stream()) }?;
        self.captured = Some((capture, end));
        Ok(())
    }
}

#[cold]
fn explain(error: DriverError) -> Error {
    match error.0 {
        CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED => Error::Capturing,
        _ => error.into(),
    }
}
