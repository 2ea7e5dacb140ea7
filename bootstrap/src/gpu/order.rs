//! Keeps collectives that share scratch memory in order when they move between streams.

use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaContext, DriverError};
use gpucomm_buffer::Error;
use gpucomm_buffer::stream::{Marker, StreamId};

use super::streams::{CAPTURING, TrackedStream};
use super::user::GpuUser;

type Result<T> = std::result::Result<T, Error>;

/// Where a team's last collective went. Two at once would mix up their use of the team's scratch space.
#[derive(Debug, Default)]
pub struct StreamOrder {
    /// The stream, and the team under whose number the work is known there.
    launched: Option<(Arc<TrackedStream>, StreamId, u32)>,
    /// The capture, and the point in it.
    captured: Option<(u64, Marker)>,
}

impl StreamOrder {
    /// Makes `stream` wait for the last collective.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of the current context.
    #[inline]
    pub unsafe fn wait(&self, gpu: &GpuUser, stream: CUstream, capture: Option<u64>) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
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
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of `context`.
    #[cold]
    pub unsafe fn set_captured(
        &mut self,
        context: &Arc<CudaContext>,
        stream: CUstream,
        capture: u64,
    ) -> Result<()> {
        let mut end = Marker::new(context)?;
        // SAFETY: the caller vouches for the stream.
        unsafe { end.set(stream) }?;
        self.captured = Some((capture, end));
        Ok(())
    }
}

#[cold]
fn explain(error: DriverError) -> Error {
    match error {
        CAPTURING => Error::Capturing,
        _ => error.into(),
    }
}
