//! Waiting for operations, with a deadline.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUevent;
use gpucomm_bootstrap::backend::{self, Issuer};
use gpucomm_buffer::stream::{Marker, bind};

use crate::{Communicator, Error, Result};

/// The end of the work that a communicator's stream held at one moment.
///
/// A task can `.await` it, on any executor. That ends as [`wait`](Self::wait) does.
#[derive(Debug)]
#[must_use = "a completion does nothing unless it is waited on"]
pub struct Completion {
    marker: Arc<Marker>,
    comm: Communicator,
}

impl Communicator {
    /// Marks the work that this handle's stream holds now, to wait for it later.
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Wait for the loss, and not for the much larger operation that follows it:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let mut loss = stream.clone_htod(&[0.5f32])?;
    /// let mut gradients = stream.alloc_zeros::<f32>(1 << 20)?;
    ///
    /// comm.all_reduce_in_place(&mut loss, nccl::Avg)?;
    /// let loss_is_averaged = comm.completion()?;
    /// comm.all_reduce_in_place(&mut gradients, nccl::Avg)?;
    ///
    /// loss_is_averaged.wait()?;
    /// # Ok(()) }
    /// ```
    pub fn completion(&self) -> Result<Completion> {
        Ok(Completion {
            marker: self.mark()?,
            comm: self.clone(),
        })
    }

    /// Waits for the work that this handle's stream holds now; see [`Completion::wait`].
    ///
    /// # Errors
    ///
    /// Returns [`Error::Job`] if a peer fails or the deadline passes
    /// before the work is done. See also the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Trust a result only once the wait has returned `Ok`:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let mut tokens = stream.clone_htod(&[4096u64])?;
    /// comm.all_reduce_in_place(&mut tokens, nccl::Sum)?;
    ///
    /// if let Err(error) = comm.synchronize() {
    ///     eprintln!("the step failed because of rank {:?}", error.culprit());
    ///     return Err(error);
    /// }
    /// assert_eq!(stream.clone_dtoh(&tokens)?, [8192]);
    /// # Ok(()) }
    /// ```
    pub fn synchronize(&self) -> Result<()> {
        self.core.wait("synchronize", None, &*self.mark()?)?;
        backend::let_go_of_graphs();
        self.core.free_unused_buffers();
        Ok(())
    }

    fn mark(&self) -> Result<Arc<Marker>> {
        self.core.check()?;
        self.op_stream
            .refuse_capture()
            .map_err(|error| match error {
                Error::Buffer(gpucomm_buffer::Error::Cuda(error)) => self.core.fail_on_fault(error),
                _ => error,
            })?;
        let marked = self.core.channel.gpu().mark(&self.tracked);
        marked.map_err(|error| self.core.fail_on_fault(error))
    }
}

impl IntoFuture for Completion {
    type Output = Result<()>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.issuer().wait_async("a completion", &self.marker).await })
    }
}

impl Completion {
    fn issuer(&self) -> &dyn Issuer<Error> {
        &*self.comm.core
    }

    /// Makes later work on `stream` wait for this point. The host does not wait.
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](Communicator#common-errors).
    pub fn join(&self, stream: &CudaStream) -> Result<()> {
        self.comm.core.check()?;
        bind(stream.context())?;
        // SAFETY: the stream is borrowed, and its context is current.
        Ok(unsafe { self.marker.hold_back(stream.cu_stream()) }?)
    }

    /// The event at this point, for a raw stream to wait for. It is valid while `self` exists.
    pub fn cu_event(&self) -> CUevent {
        self.marker.cu_event()
    }

    /// Whether the work is done. It does not wait.
    ///
    /// # Errors
    ///
    /// Returns one of the [common errors](Communicator#common-errors) if the communicator has
    /// stopped or a peer has failed, whether or not the work is done.
    ///
    /// # Examples
    ///
    /// Keep the host busy while the GPUs communicate:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// # let mut gradients = stream.alloc_zeros::<f32>(1 << 20)?;
    /// # let prefetch_a_sample = std::thread::yield_now;
    /// comm.all_reduce_in_place(&mut gradients, nccl::Avg)?;
    /// let averaged = comm.completion()?;
    /// while !averaged.is_complete()? {
    ///     prefetch_a_sample();
    /// }
    /// # Ok(()) }
    /// ```
    pub fn is_complete(&self) -> Result<bool> {
        self.issuer().has_reached(&self.marker)
    }

    /// Blocks until the work is done. If a peer fails or the deadline passes first, the
    /// communicator is stopped and the error names the rank.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Job`] in those two cases. See also the
    /// [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Let the host run at most one step ahead of the GPU:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// # let mut gradients = stream.alloc_zeros::<f32>(1024)?;
    /// let mut previous_step = comm.completion()?;
    /// for _ in 0..100 {
    ///     // ... enqueue the forward and backward passes ...
    ///     comm.all_reduce_in_place(&mut gradients, nccl::Avg)?;
    ///     let this_step = comm.completion()?;
    ///     previous_step.wait()?;
    ///     previous_step = this_step;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn wait(&self) -> Result<()> {
        self.comm.core.wait("a completion", None, &self.marker)
    }

    /// As [`wait`](Self::wait), with a deadline of its own. To give up without stopping the
    /// communicator, poll [`is_complete`](Self::is_complete).
    ///
    /// # Errors
    ///
    /// Returns [`Error::Job`] if a peer fails or `timeout` passes before the
    /// work is done. See also the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Allow a step much less time than the job's deadline, which must leave room for a checkpoint:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// # let mut gradients = stream.alloc_zeros::<f32>(1024)?;
    /// use std::time::Duration;
    ///
    /// comm.all_reduce_in_place(&mut gradients, nccl::Avg)?;
    /// comm.completion()?.wait_timeout(Duration::from_secs(30))?;
    /// # Ok(()) }
    /// ```
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        self.comm
            .core
            .wait("a completion", Some(timeout), &self.marker)
    }
}
