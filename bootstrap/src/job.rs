//! The ranks that were started together.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use cudarc::driver::CudaContext;
use parking_lot::Mutex;

use crate::{
    Launcher, Result,
    backend::{Channel, Exchange, Operation},
    control::{Joined, Session},
    device, gpu, launch,
    process::{self, RankMark},
};

/// This process's place among the ranks that were started together, and its line to them.
///
/// Clones share one membership. The rank leaves when the last clone and the last communicator
/// made from it are dropped, which is no failure unless another rank still needs it. The process of
/// rank 0 serves the others until they have left too, so its exit waits for them. All ranks must
/// make a job's collective calls, which include making a communicator, in the same order.
#[derive(Clone)]
pub struct Job(Arc<Inner>);

struct Inner {
    channel: Channel,
    origin: Origin,
    local: (usize, usize),
    /// The job that the survivors have made of this one. There is never a second.
    successor: Mutex<Option<Job>>,
}

impl Drop for Inner {
    /// A graph may have had the last handle of a communicator, and no later call would close it.
    fn drop(&mut self) {
        gpu::let_go_of_all_graphs();
    }
}

/// A job as the owner of an exchange, which may outlive the call that began it.
struct Owner(Job);

impl AsRef<Channel> for Owner {
    fn as_ref(&self) -> &Channel {
        self.0.channel()
    }
}

/// What the survivors of a job inherit from it.
pub(crate) struct Origin {
    pub launcher: Launcher,
    pub ranks: Vec<usize>,
    /// The local rank at the launch, which picks the GPU.
    pub device_slot: usize,
    pub device: OnceLock<Arc<CudaContext>>,
}

impl Job {
    pub(crate) fn start(
        joined: Joined,
        rank: usize,
        timeout: Duration,
        local: (usize, usize),
        origin: Origin,
        mark: Option<Arc<RankMark>>,
    ) -> Result<Self> {
        let (session, channel) = Session::start(joined, rank, timeout, mark)?;
        let job = Self(Arc::new(Inner {
            channel: Channel::new(session, channel, rank),
            origin,
            local,
            successor: Mutex::default(),
        }));
        tracing::info!(rank, size = job.size(), launcher = %job.launcher(), "joined the job");
        Ok(job)
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.channel().rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.channel().size()
    }

    /// This process's number among the ranks on its host.
    pub fn local_rank(&self) -> usize {
        self.0.local.0
    }

    /// The number of ranks on this host.
    pub fn local_size(&self) -> usize {
        self.0.local.1
    }

    /// What started this process.
    pub fn launcher(&self) -> Launcher {
        self.0.origin.launcher
    }

    /// The deadline of every wait that sets none of its own.
    pub fn timeout(&self) -> Duration {
        self.channel().timeout()
    }

    /// Whether operations are compared across ranks. They are if any rank asked for it.
    pub fn is_checked(&self) -> bool {
        self.channel().is_checked()
    }

    /// For each rank, the rank that it had at the launch. See [`survivors`](Self::survivors).
    pub fn original_ranks(&self) -> &[usize] {
        &self.0.origin.ranks
    }

    /// The context of this rank's GPU: the local rank, modulo the number of visible GPUs.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NoDriver`](crate::Error::NoDriver) if the NVIDIA driver is not installed,
    /// [`Error::NoGpu`](crate::Error::NoGpu) if it shows no GPU,
    /// [`Error::Cuda`](crate::Error::Cuda) if it fails, and [`Error::Forked`](crate::Error::Forked)
    /// in the child of a `fork`.
    pub fn device(&self) -> Result<Arc<CudaContext>> {
        process::refuse_fork()?;
        let Origin {
            device,
            device_slot,
            ..
        } = &self.0.origin;
        if let Some(context) = device.get() {
            return Ok(Arc::clone(context));
        }
        let context = device::open(*device_slot)?;
        Ok(Arc::clone(device.get_or_init(|| context)))
    }

    /// Gives every rank the values of all, in rank order. Collective and blocking.
    ///
    /// Values may differ in length, up to 1 MiB each and 64 MiB together.
    ///
    /// # Errors
    ///
    /// Returns [`Error::TooLarge`](crate::Error::TooLarge) if the values exceed those limits, which
    /// leaves the job usable. It also fails as [`barrier`](Self::barrier) does.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(job: &gpucomm_bootstrap::Job) -> gpucomm_bootstrap::Result<()> {
    /// let shard = format!("shard-{}.bin", job.rank());
    ///
    /// let shards = job.all_gather(shard.as_bytes())?;
    /// assert_eq!(shards.len(), job.size());
    /// assert_eq!(shards[0], b"shard-0.bin");
    /// # Ok(()) }
    /// ```
    pub fn all_gather(&self, value: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.begin(Operation::named("all_gather"), value)?.wait()
    }

    /// [`all_gather`](Self::all_gather) for a task, on any executor.
    ///
    /// This rank takes part when it makes the call, whether or not it awaits the future. The same goes
    /// for the other futures of a job.
    ///
    /// # Errors
    ///
    /// The future fails as the blocking call does.
    pub fn all_gather_async(
        &self,
        value: &[u8],
    ) -> impl Future<Output = Result<Vec<Vec<u8>>>> + Send + use<> {
        let exchange = self.begin(Operation::named("all_gather"), value);
        async { exchange?.wait_async().await }
    }

    /// Gives every rank the `value` of `root`, of up to 1 MiB. Collective and blocking.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NoSuchRank`](crate::Error::NoSuchRank) if there is no rank `root`, and
    /// [`Error::TooLarge`](crate::Error::TooLarge) if the root's value exceeds the limit. It also
    /// fails as [`barrier`](Self::barrier) does.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(job: &gpucomm_bootstrap::Job) -> gpucomm_bootstrap::Result<()> {
    /// let proposal = format!("run-of-rank-{}", job.rank());
    ///
    /// let run_name = job.broadcast(0, proposal.as_bytes())?;
    /// assert_eq!(run_name, b"run-of-rank-0");
    /// # Ok(()) }
    /// ```
    pub fn broadcast(&self, root: usize, value: &[u8]) -> Result<Vec<u8>> {
        Ok(self.begin_broadcast(root, value)?.wait()?.swap_remove(root))
    }

    /// [`broadcast`](Self::broadcast) for a task.
    ///
    /// # Errors
    ///
    /// The future fails as the blocking call does.
    pub fn broadcast_async(
        &self,
        root: usize,
        value: &[u8],
    ) -> impl Future<Output = Result<Vec<u8>>> + Send + use<> {
        let exchange = self.begin_broadcast(root, value);
        async move { Ok(exchange?.wait_async().await?.swap_remove(root)) }
    }

    fn begin_broadcast(&self, root: usize, value: &[u8]) -> Result<Exchange<Owner>> {
        self.channel().job_rank(root)?;
        let operation = Operation {
            root: Some(root),
            ..Operation::named("broadcast")
        };
        let value = if root == self.rank() { value } else { &[] };
        self.begin(operation, value)
    }

    /// Returns when every rank has called it. It does not wait for any GPU.
    ///
    /// # Errors
    ///
    /// - [`Error::RankFailed`](crate::Error::RankFailed) if a rank has died, panicked or left
    ///   without making the call.
    /// - [`Error::Mismatch`](crate::Error::Mismatch) if another rank made a different call on the
    ///   job.
    /// - [`Error::Timeout`](crate::Error::Timeout) if the job's [deadline](Self::timeout) passes
    ///   first.
    /// - [`Error::Forked`](crate::Error::Forked) in the child of a `fork`.
    pub fn barrier(&self) -> Result<()> {
        self.begin(Operation::named("barrier"), &[])?.wait()?;
        gpu::let_go_of_graphs();
        Ok(())
    }

    /// [`barrier`](Self::barrier) for a task.
    ///
    /// # Errors
    ///
    /// The future fails as the blocking call does.
    pub fn barrier_async(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let exchange = self.begin(Operation::named("barrier"), &[]);
        async { exchange?.wait_async().await.map(drop) }
    }

    /// Reports whether the job is still healthy. It does not block, and is cheap enough for every
    /// step of a long computation.
    ///
    /// # Errors
    ///
    /// Returns [`Error::RankFailed`](crate::Error::RankFailed) if a rank has died or panicked, and
    /// [`Error::Forked`](crate::Error::Forked) in the child of a `fork`. If one of the job's own
    /// collectives has failed, it repeats that error.
    pub fn check(&self) -> Result<()> {
        self.channel().check()
    }

    /// After a failure, makes a healthy job of the ranks that remain. Collective among them, and
    /// blocking.
    ///
    /// They keep their order and their GPUs, and are numbered from 0 again. A rank that was blamed
    /// for the failure has 2 s to call this too; any other has the job's timeout. If another rank
    /// is lost meanwhile, they go on without that one as well.
    ///
    /// A job has only one successor, and keeps it alive. So a repeated call, from any thread, gives
    /// the same job, or its survivors if it has failed in turn.
    ///
    /// # Errors
    ///
    /// - [`Error::Excluded`](crate::Error::Excluded) if the others have gone on without this rank.
    /// - [`Error::Minority`](crate::Error::Minority) if the ranks that call are no majority, nor
    ///   the half with rank 0, and cannot prove that all the others have died or left. The call can
    ///   be repeated.
    /// - [`Error::Io`](crate::Error::Io) if the system refuses a socket or a thread.
    /// - [`Error::Forked`](crate::Error::Forked) in the child of a `fork`.
    pub fn survivors(&self) -> Result<Self> {
        process::refuse_fork()?;
        let mut job = self.successor()?;
        while !job.channel().is_healthy() {
            job = job.successor()?;
        }
        if job.rank() == 0 && job.launcher() == Launcher::Gpucomm {
            launch::record_survivors(job.original_ranks());
        }
        Ok(job)
    }

    /// The job that follows this one, which has failed already if one of its ranks did not arrive.
    fn successor(&self) -> Result<Self> {
        let session = self.channel().session();
        gpu::tell_all(&session.member);
        let mut successor = self.0.successor.lock();
        if let Some(job) = &*successor {
            return Ok(job.clone());
        }
        let (ranks, rank, joined) = session.regroup()?;
        let origin = Origin {
            ranks: ranks.iter().map(|&it| self.original_ranks()[it]).collect(),
            device: self.0.origin.device.clone(),
            ..self.0.origin
        };
        let (local, mark) = (joined.roster.local(rank), session.mark.clone());
        let job = Self::start(joined, rank, self.timeout(), local, origin, mark)?;
        // The ranks stay in this job, where they can be asked, until all know of the next.
        let _ = job.channel().meet("survivors");
        *successor = Some(job.clone());
        drop(successor);
        let lost = self.size() - job.size();
        tracing::warn!(rank, lost, "going on with the survivors");
        Ok(job)
    }

    /// Opens a channel among all ranks. Collective. Messages call it by `kind`.
    #[doc(hidden)]
    pub fn open_channel(&self, kind: &'static str) -> Result<Channel> {
        self.begin_to_open(kind)?()
    }

    /// Takes this rank's turn in [`open_channel`](Self::open_channel). The result waits for the others.
    #[doc(hidden)]
    pub fn begin_to_open(
        &self,
        kind: &'static str,
    ) -> Result<impl FnOnce() -> Result<Channel> + Send + use<>> {
        let exchange = self.begin(Operation::named(kind), &[])?;
        let open = self.channel().duplicate(kind);
        Ok(move || exchange.wait().map(|_| open()))
    }

    fn begin(&self, operation: Operation, value: &[u8]) -> Result<Exchange<Owner>> {
        Exchange::begin(Owner(self.clone()), operation, value)
    }

    fn channel(&self) -> &Channel {
        &self.0.channel
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("launcher", &self.launcher())
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("local_rank", &self.local_rank())
            .field("local_size", &self.local_size())
            .finish_non_exhaustive()
    }
}
