//! Handles whose collectives are another crate's kernels.

use std::sync::Arc;
use std::sync::atomic::Ordering;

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
        let (mut order, gpu) = (self.core.order.lock(), self.core.channel.gpu());
        // SAFETY: the handle keeps its stream alive, or else its owner does.
        Ok(unsafe {
            match is_captured {
                true => order.wait_captured(gpu, self.op_stream.raw),
                false => order.wait(gpu, self.op_stream.raw),
            }
        }?)
    }

    /// Notes that one has just been launched or captured.
    pub(super) fn note_kernel(&self, is_captured: bool) -> Result<()> {
        let mut order = self.core.order.lock();
        Ok(match is_captured {
            // SAFETY: as above.
            true => unsafe { order.set_captured(self.op_stream.raw) },
            false => order.set(&self.tracked, 0),
        }?)
    }
}
