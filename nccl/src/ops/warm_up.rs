//! Making NCCL's connections before the first operation that needs them.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpucomm_bootstrap::backend::Pace;

use crate::comm::Background;
use crate::{Communicator, Config, Job, Result, Sum};

/// NCCL picks its algorithm by size, and beyond this many `f32`s the choice no longer changes.
const LARGEST: usize = 1 << 22;

impl Communicator {
    /// Makes the connections and loads the kernels that later operations need, so that those no longer
    /// block the host until the peers arrive. Collective and blocking.
    ///
    /// It connects every pair of ranks for sends and receives, which takes GPU memory for each peer.
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](Communicator#common-errors).
    pub fn warm_up(&self) -> Result<()> {
        self.core.check()?;
        self.op_stream.refuse_capture()?;
        let (size, stream) = (self.size(), self.stream());
        let mut buffer = stream.alloc_zeros::<f32>(LARGEST.next_multiple_of(size))?;
        for len in std::iter::successors(Some(LARGEST), |&len| (len >= 8).then_some(len / 8)) {
            let part = &mut buffer.slice_mut(..len.next_multiple_of(size));
            self.all_reduce_in_place(part, Sum)?;
            self.reduce_scatter_in_place(part, Sum)?;
            self.all_gather_in_place(part)?;
            self.reduce_in_place(part, Sum, 0)?;
            self.broadcast_in_place(part, 0)?;
        }
        self.all_to_all(
            &stream.alloc_zeros::<f32>(size)?,
            &mut buffer.slice_mut(..size),
        )?;
        self.synchronize()?;
        self.core.channel.set_warm();
        Ok(())
    }

    /// [`connect_with`](Self::connect_with) and [`warm_up`](Self::warm_up) for a task, on any executor.
    /// Collective.
    ///
    /// The work goes on in the background from this call on, whether or not the future is awaited.
    ///
    /// # Errors
    ///
    /// The future fails as those calls do.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # async fn example(job: &nccl::Job) -> nccl::Result<()> {
    /// let stream = job.device()?.new_stream()?;
    /// let comm = nccl::Communicator::connect_async(job, &stream, &nccl::Config::new()).await?;
    ///
    /// let mut logits = stream.alloc_zeros::<f32>(1024)?;
    /// comm.all_reduce_in_place(&mut logits, nccl::Sum)?;
    /// comm.completion()?.await?;
    /// # Ok(()) }
    /// ```
    pub fn connect_async(
        job: &Job,
        stream: &Arc<CudaStream>,
        config: &Config,
    ) -> impl Future<Output = Result<Self>> + Send + use<> {
        let (open, job, stream, config) = (
            job.begin_to_open("nccl"),
            job.clone(),
            stream.clone(),
            config.clone(),
        );
        let connecting = Background::start(move || {
            let comm = Self::start_on(open?()?, &job, &stream, &config)?.wait()?;
            comm.warm_up().map(|()| comm)
        });
        async move {
            let (connecting, mut pace) = (connecting?, Pace::default());
            loop {
                if let Some(comm) = connecting.poll()? {
                    return Ok(comm);
                }
                pace.pause().await;
            }
        }
    }
}
