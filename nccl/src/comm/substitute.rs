//! Handles whose collectives are another crate's kernels.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use gpucomm_bootstrap::backend::ForeignGraph;

use crate::backend::Substitute;
use crate::{Communicator, Error, Result};

impl Communicator {
    /// A handle that offers each collective to `substitute`. The communicator is not borrowed, and keeps
    /// the substitute until its kernels have run.
    #[doc(hidden)]
    pub fn with_substitute(&self, substitute: Arc<dyn Substitute>) -> Self {
        let (raw, gpu) = (&self.core.raw, self.core.channel.gpu());
        let weak = Arc::downgrade(&substitute);
        let watched = weak.clone();
        gpu.watch(move || watched.upgrade()?.problem());
        gpu.when_released(move || weak.upgrade().iter().for_each(|it| it.give_up()));
        raw.has_kernels.store(true, Ordering::Relaxed);

        let mut kept = raw.substitutes.lock();
        let retired = Vec::from_iter(kept.iter().filter(|it| Arc::strong_count(it) == 1).cloned());
        if raw.graphs.load(Ordering::Acquire) == 0 && gpu.is_idle() {
            kept.retain(|it| !retired.iter().any(|gone| Arc::ptr_eq(it, gone)));
        }
        kept.push(substitute.clone());
        drop(kept);
        let mut comm = self.clone();
        comm.substitute = Some(substitute);
        comm
    }

    /// Whether another framework owns the communicator.
    #[doc(hidden)]
    pub fn is_borrowed(&self) -> bool {
        !self.core.raw.is_owned
    }

    /// Fails the communicator, on all ranks. Returns the best account of why.
    #[doc(hidden)]
    pub fn fail(&self, error: Error) -> Error {
        self.core.fail(error)
    }

    /// A substitute's kernels share its workspace, so each comes after the last, as NCCL's do.
    pub(super) fn follow_last_kernel(&self, is_captured: bool) -> Result<()> {
        let mut order = self.core.order.lock();
        let graph = is_captured
            .then(|| self.foreign_graph())
            .transpose()?
            .flatten();
        let (gpu, capture) = (
            self.core.channel.gpu(),
            graph.as_ref().map(ForeignGraph::id),
        );
        // SAFETY: the handle keeps its stream alive, or else its owner does.
        unsafe { order.wait(gpu, self.op_stream.raw, capture) }?;
        if !is_captured {
            order.set(&self.tracked, 0);
        }
        Ok(())
    }

    /// Notes that one has just been captured.
    #[cold]
    pub(super) fn note_captured_kernel(&self) -> Result<()> {
        let Some(graph) = self.foreign_graph()? else {
            return Ok(());
        };
        let (mut order, context) = (self.core.order.lock(), &self.core.context);
        // SAFETY: as above.
        Ok(unsafe { order.set_captured(context, self.op_stream.raw, graph.id()) }?)
    }
}
