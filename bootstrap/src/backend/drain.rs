//! Waiting until a GPU is idle.

use cudarc::driver::{CudaContext, result};
use gpucomm_buffer::stream::bind;

use super::{Channel, LibraryError};
use crate::gpu::ends_of_all_work;

const WHAT: &str = "waiting for the GPU's queued work";

impl Channel {
    /// Waits for all work in `context`, whoever enqueued it, and leaves that context current.
    pub fn drain_gpu<E: LibraryError>(&self, context: &CudaContext) -> Result<(), E> {
        // Only this work can wait for peers, and a wait for it can end with an error.
        for end in ends_of_all_work(context) {
            self.wait(WHAT, None, || Ok::<_, E>(end.is_reached()?.then_some(())))?;
        }
        let guard = self.uninterruptible(WHAT);
        bind(context)?;
        result::ctx::synchronize()?;
        drop(guard);
        Ok(self.check_own()?)
    }
}
