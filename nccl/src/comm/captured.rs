//! A communicator in CUDA graphs, its own or a framework's.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use gpucomm_bootstrap::backend::{self, ForeignGraph};

use super::{Core, RawComm};
use crate::{Communicator, Error, Result};

/// Counts one use of a communicator in a graph. NCCL's abort and destroy block while there is any.
pub(crate) struct GraphUse(Arc<RawComm>);

impl GraphUse {
    pub(crate) fn new(core: &Core) -> Self {
        core.raw.graphs.fetch_add(1, Ordering::AcqRel);
        Self(core.raw.clone())
    }
}

impl Drop for GraphUse {
    fn drop(&mut self) {
        self.0.graphs.fetch_sub(1, Ordering::AcqRel);
    }
}

impl Communicator {
    /// A handle whose operations on cudarc's slices and views may be captured in a framework's graph.
    /// Reference-counted buffers need no such promise, since the graph keeps them alive.
    ///
    /// As in any capture of cudarc's slices, its event tracking must be off.
    ///
    /// # Safety
    ///
    /// Each slice that is captured through this handle, or one that is made from it, stays allocated
    /// until the last replay of that graph has run.
    pub unsafe fn allow_slices_in_graphs(&self) -> Self {
        let mut comm = self.clone();
        comm.allows_slices = true;
        comm
    }

    /// The graph that a framework is capturing from this handle's stream. The context is current.
    #[inline(always)]
    pub(crate) fn foreign_graph(&self) -> Result<Option<ForeignGraph>> {
        // SAFETY: the handle keeps the stream alive, or else its owner does. No caller keeps the result
        // across the program's own code.
        Ok(unsafe { ForeignGraph::of(self.op_stream.raw) }?)
    }

    /// Has `graph` keep the communicator.
    pub(crate) fn enter_graph(&self, graph: &ForeignGraph) -> Result<()> {
        // What is borrowed must be given back with the program's last handle.
        let handle =
            (self.core.raw.is_owned && !self.op_stream.is_borrowed()).then(|| self.clone());
        self.core.channel.gpu().enter_graph(graph)?;
        Ok(graph.keep((GraphUse::new(&self.core), handle))?)
    }
}

impl Core {
    /// Fails if `has_graph` still holds once the graphs that were destroyed have let go.
    pub(crate) fn refuse_graphs(
        &self,
        name: &'static str,
        has_graph: impl Fn(&Self) -> bool,
    ) -> Result<()> {
        match backend::let_go_of_graphs_until(|| !has_graph(self)) {
            true => Ok(()),
            false => Err(Error::usage(
                name,
                "a graph uses the communicator; drop it first",
            )),
        }
    }
}
