//! Keeps collectives that share scratch memory in order when they move between streams.
//!
//! A framework replays its graphs out of our sight. So while one exists there is an event that each
//! replay and each other collective waits for and then moves, which runs them in the order of their launches.

use std::sync::{Arc, Weak};

use cudarc::driver::sys::CUstream;
use cudarc::driver::{DriverError, result};
use gpucomm_buffer::Error;
use gpucomm_buffer::stream::{Marker, StreamId};

use super::graph::ForeignGraph;
use super::replay::{Recorder, wait_at_replay};
use super::streams::{CAPTURING, TrackedStream};
use super::user::GpuUser;

type Result<T> = std::result::Result<T, Error>;

/// Where a team's last collective went. Two at once would mix up their use of the team's scratch space.
///
/// Its unsafe methods require a live stream of the user's context, which is current.
#[derive(Debug, Default)]
pub struct StreamOrder {
    /// The stream, and the team under whose number the work is known there.
    launched: Option<(Arc<TrackedStream>, StreamId, u32)>,
    captures: Vec<Capture>,
    /// The end of the last collective or replay. The graphs own it.
    replayed: Weak<Marker>,
}

/// The team's collectives in one graph.
#[derive(Debug)]
struct Capture {
    id: u64,
    graph: Weak<()>,
    end: Marker,
    recorder: Recorder,
}

impl StreamOrder {
    /// Makes `stream`, which is not being captured, wait for the last collective.
    ///
    /// # Safety
    ///
    /// See the type.
    #[inline(always)]
    pub unsafe fn wait(&self, gpu: &GpuUser, stream: CUstream) -> Result<()> {
        let is_elsewhere = matches!(self.launched, Some((_, id, _)) if id != StreamId::of(stream));
        match is_elsewhere || self.replayed.strong_count() > 0 {
            // SAFETY: the caller's promise is the same.
            true => unsafe { self.wait_for_others(gpu, stream, is_elsewhere) },
            false => Ok(()),
        }
    }

    #[cold]
    unsafe fn wait_for_others(
        &self,
        gpu: &GpuUser,
        stream: CUstream,
        is_elsewhere: bool,
    ) -> Result<()> {
        let ends = is_elsewhere.then(|| self.ends(gpu)).into_iter().flatten();
        for end in ends.chain(self.replayed.upgrade().map(Ok)) {
            // SAFETY: the caller vouches for the stream.
            unsafe { end.map_err(explain)?.hold_back(stream) }?;
        }
        Ok(())
    }

    /// Notes a collective that has just been launched.
    #[inline(always)]
    pub fn set(&mut self, stream: &Arc<TrackedStream>, team: u32) -> Result<()> {
        let id = StreamId::of(stream.raw());
        if !matches!(self.launched, Some((_, known, of)) if (known, of) == (id, team)) {
            self.launched = Some((stream.clone(), id, team));
        }
        if let Some(end) = self.replayed.upgrade() {
            // SAFETY: `end` owns the event, and a stream lives while a call launches there.
            unsafe { result::event::record(end.cu_event(), stream.raw()) }?;
        }
        Ok(())
    }

    /// As [`wait`](Self::wait), for a stream that is being captured.
    ///
    /// # Safety
    ///
    /// See the type.
    #[cold]
    pub unsafe fn wait_captured(&mut self, gpu: &GpuUser, stream: CUstream) -> Result<()> {
        // SAFETY: the caller vouches for the stream, and none of the program's code runs here.
        let graph = unsafe { ForeignGraph::of(stream) }?.ok_or(Error::Capturing)?;
        self.captures.retain(|it| it.graph.strong_count() > 0);
        if let Some(capture) = self.captures.iter().find(|it| it.id == graph.id()) {
            // SAFETY: as above.
            return Ok(unsafe { capture.end.hold_back(stream) }?);
        }
        let replayed = match self.replayed.upgrade() {
            Some(replayed) => replayed,
            None => Arc::new(Marker::new(&gpu.context)?),
        };
        self.replayed = Arc::downgrade(&replayed);
        // The last collective may be older than the event. On a captured stream it has no end to wait for.
        let ends = self.ends(gpu).filter(|end| !matches!(end, Err(CAPTURING)));
        for end in ends.chain([Ok(replayed.clone())]) {
            // SAFETY: as above.
            unsafe { wait_at_replay(&graph, stream, end?) }?;
        }
        let life = Arc::new(());
        graph.count_in(&life)?;
        self.captures.push(Capture {
            id: graph.id(),
            graph: Arc::downgrade(&life),
            end: Marker::new(&gpu.context)?,
            recorder: Recorder::new(&graph, replayed)?,
        });
        // SAFETY: as above.
        unsafe { self.set_captured(stream) }
    }

    /// Notes a collective that has just been captured.
    ///
    /// # Safety
    ///
    /// See the type.
    #[cold]
    pub unsafe fn set_captured(&mut self, stream: CUstream) -> Result<()> {
        // SAFETY: the caller vouches for the stream, and none of the program's code runs here.
        let graph = unsafe { ForeignGraph::of(stream) }?.ok_or(Error::Capturing)?;
        let capture = self.captures.iter_mut().find(|it| it.id == graph.id());
        let capture = capture.ok_or(Error::Capturing)?;
        // SAFETY: as above, and the recorder is in that graph.
        unsafe {
            capture.end.set(stream)?;
            Ok(capture.recorder.follow(stream)?)
        }
    }

    fn ends(
        &self,
        gpu: &GpuUser,
    ) -> impl Iterator<Item = std::result::Result<Arc<Marker>, DriverError>> {
        let launched = self.launched.iter();
        launched.flat_map(|(stream, _, team)| gpu.ends_of_team(stream, *team))
    }
}

#[cold]
fn explain(error: DriverError) -> Error {
    match error {
        CAPTURING => Error::Capturing,
        _ => error.into(),
    }
}
