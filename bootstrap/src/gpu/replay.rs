//! Nodes in a framework's graph that wait for events outside it, or record them, at each replay.

use std::{
    collections::BTreeSet,
    ptr::{null, null_mut},
    sync::{Arc, LazyLock},
};

use cudarc::driver::{
    DriverError, result,
    sys::{self, CUevent_wait_flags, CUgraph, CUgraphNode, CUresult, CUstream},
};
use gpucomm_buffer::stream::Marker;

use super::graph::{ForeignGraph, capture_info};

type AddDependencies =
    unsafe extern "C" fn(CUgraph, *const CUgraphNode, *const CUgraphNode, usize) -> CUresult;

/// Every driver has it, but cudarc only if it is built for a CUDA before 13.
static ADD_DEPENDENCIES: LazyLock<Option<AddDependencies>> =
    // SAFETY: that is the function's type.
    LazyLock::new(|| unsafe { crate::device::driver_function("cuGraphAddDependencies") });

/// Makes later work on `stream` wait for the point where `marker` stands when a replay is launched.
///
/// # Safety
///
/// `stream` is live, and is being captured in `graph`.
pub(super) unsafe fn wait_at_replay(
    graph: &ForeignGraph,
    stream: CUstream,
    marker: Arc<Marker>,
) -> Result<(), DriverError> {
    let event = marker.cu_event();
    graph.keep(marker)?;
    // SAFETY: the caller vouches for the stream, and the graph keeps the event.
    unsafe { result::stream::wait_event(stream, event, CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL) }
}

/// A node that records an event. Nothing in the graph comes after it, so it delays no kernel.
#[derive(Debug)]
pub(super) struct Recorder {
    node: CUgraphNode,
    /// CUDA refuses a dependency that exists.
    follows: BTreeSet<CUgraphNode>,
}

// SAFETY: any thread may add to a graph that is being captured.
unsafe impl Send for Recorder {}

impl Recorder {
    pub fn new(graph: &ForeignGraph, marker: Arc<Marker>) -> Result<Self, DriverError> {
        let (event, mut node) = (marker.cu_event(), null_mut());
        graph.keep(marker)?;
        // SAFETY: the graph is live during its capture, and keeps the event.
        unsafe { sys::cuGraphAddEventRecordNode(&mut node, graph.raw, null(), 0, event) }
            .result()?;
        let follows = BTreeSet::new();
        Ok(Self { node, follows })
    }

    /// Puts it after all that `stream` holds now.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of the current context, and is being captured in the node's graph.
    pub unsafe fn follow(&mut self, stream: CUstream) -> Result<(), DriverError> {
        let add = ADD_DEPENDENCIES.ok_or(DriverError(CUresult::CUDA_ERROR_NOT_SUPPORTED))?;
        let mut last = Vec::new();
        // SAFETY: the caller vouches for the stream.
        let graph = unsafe { capture_info(stream, Some(&mut last)) }?;
        for earlier in last.into_iter().filter(|&it| self.follows.insert(it)) {
            // SAFETY: both nodes are in that graph.
            unsafe { add(graph.raw, &earlier, &self.node, 1) }.result()?;
        }
        Ok(())
    }
}
