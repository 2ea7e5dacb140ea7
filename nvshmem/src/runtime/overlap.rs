//! Operations on a side stream, which own their buffers while they run.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpucomm_bootstrap::backend;
use gpucomm_buffer::Lend;

use super::World;
use crate::{Error, Result};

/// Operations in flight on a side stream, with their buffers `B`; see [`World::overlap`].
pub type Work<B> = gpucomm_bootstrap::Work<B, Error>;

/// The error of a [`Work`], with its buffers. `?` turns it into an [`Error`].
pub type WorkError<B> = gpucomm_bootstrap::WorkError<B, Error>;

impl<B> From<WorkError<B>> for Error {
    fn from(error: WorkError<B>) -> Self {
        error.into_parts().0
    }
}

impl World {
    /// Starts operations on a side stream of the highest priority, and returns a handle that owns
    /// their `buffers`. They run after the work that `stream` holds now, and `stream` does not wait for
    /// them.
    ///
    /// `enqueue` gets the side stream. In place of symmetric memory it gets a `&mut`, and in place of
    /// any other buffer a [`Lent`](crate::Lent).
    ///
    /// # Errors
    ///
    /// Returns the error of `enqueue`, or one of the [common errors](World#common-errors), together
    /// with the buffers.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let (tokens, inbox) = (stream.clone_htod(&[7u32; 64])?, world.alloc::<u32>(64)?);
    ///
    /// let work = world.overlap(&stream, (tokens, inbox), |side, (tokens, inbox)| {
    ///     inbox.put(&tokens, 1 - world.my_pe(), side)?;
    ///     world.barrier_all(side)
    /// })?;
    /// // ... compute on `stream` ...
    /// let (tokens, inbox) = work.join(&stream)?;
    /// assert_eq!(inbox.to_vec(&stream)?, [7; 64]);
    /// # Ok(()) }
    /// ```
    pub fn overlap<B: Lend>(
        &self,
        stream: &Arc<CudaStream>,
        buffers: B,
        enqueue: impl for<'a> FnOnce(&Arc<CudaStream>, B::Lent<'a>) -> Result<()>,
    ) -> Result<Work<B>, WorkError<B>> {
        let runtime = &self.runtime;
        if let Err(error) = runtime.enter(stream) {
            return Err(WorkError::new(error, buffers));
        }
        // SAFETY: the stream is in the world's context, and its record keeps it alive.
        unsafe {
            let origin = runtime.channel.gpu().stream(stream, stream.cu_stream());
            backend::overlap(runtime.clone(), (), &origin, true, buffers, enqueue)
        }
    }
}
