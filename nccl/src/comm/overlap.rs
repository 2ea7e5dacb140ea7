//! Operations on a side stream, which own their buffers while they run.

use gpucomm_bootstrap::backend;
use gpucomm_buffer::Lend;

use super::OpStream;
use crate::{Communicator, Error, Result};

/// Operations in flight on a side stream, with their buffers `B`; see [`Communicator::overlap`].
pub type Work<B> = gpucomm_bootstrap::Work<B, Error>;

/// The error of a [`Work`], with its buffers. `?` turns it into an [`Error`].
pub type WorkError<B> = gpucomm_bootstrap::WorkError<B, Error>;

impl<B> From<WorkError<B>> for Error {
    fn from(error: WorkError<B>) -> Self {
        error.into_parts().0
    }
}

impl Communicator {
    /// Starts operations on a side stream, and returns a handle that owns their `buffers`. They run
    /// after the work that this handle's stream holds now, and that stream does not wait for them.
    ///
    /// `enqueue` gets a handle on the side stream, and a [`Lent`](crate::Lent) in place of each
    /// buffer. It may use other buffers too, but the streams that own those may then have to wait.
    ///
    /// # Errors
    ///
    /// Returns the error of `enqueue`, or one of the [common errors](Communicator#common-errors),
    /// together with the buffers.
    ///
    /// # Examples
    ///
    /// Gather the next layer's weights while this layer computes:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let (shard, full) = (stream.clone_htod(&[1.0f32; 512])?, stream.alloc_zeros::<f32>(1024)?);
    ///
    /// let work = comm.overlap((shard, full), |side, (shard, mut full)| {
    ///     side.all_gather(&shard, &mut full)
    /// })?;
    /// // ... compute on `stream` ...
    /// let (shard, full) = work.join(stream)?;
    /// assert_eq!(stream.clone_dtoh(&full)?, [1.0; 1024]);
    /// # Ok(()) }
    /// ```
    ///
    /// A lent buffer cannot leave the closure:
    ///
    /// ```compile_fail,E0521
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// let mut escaped = None;
    /// let values = comm.stream().alloc_zeros::<f32>(8)?;
    /// comm.overlap(values, |_, values| Ok(escaped = Some(values)))?.wait()?;
    /// # Ok(()) }
    /// ```
    pub fn overlap<B: Lend>(
        &self,
        buffers: B,
        enqueue: impl for<'a> FnOnce(&Self, B::Lent<'a>) -> Result<()>,
    ) -> Result<Work<B>, WorkError<B>> {
        let (core, has_priority) = (self.core.clone(), self.core.config.has_priority());
        // SAFETY: the stream is the communicator's, and lives as long as any of its handles.
        unsafe {
            backend::overlap(
                core,
                self.clone(),
                &self.tracked,
                has_priority,
                buffers,
                |side, lent| enqueue(&self.with_op_stream(OpStream::new(side)), lent),
            )
        }
    }

    /// A handle on the side stream of this one.
    pub(crate) fn side(&self) -> Result<Self> {
        let gpu = self.core.channel.gpu();
        self.with_stream(&gpu.side_of(&self.tracked, self.core.config.has_priority())?)
    }
}
