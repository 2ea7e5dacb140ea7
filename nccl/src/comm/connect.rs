//! Making a communicator from nothing: through a job, from ids, or for the GPUs of one process.

use std::ffi::c_int;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpucomm_bootstrap::backend::Channel;

use super::init::{check_context, detached, exchange_ids, init_rank};
use super::thread::Background;
use super::unclaimed::Unclaimed;
use super::{Communicator, Connecting, OpStream};
use crate::library::check;
use crate::{Config, Error, Job, Result, UniqueId};

impl Communicator {
    /// Connects all ranks of `job`, with operations on `stream`. Collective, blocking.
    ///
    /// # Errors
    ///
    /// - [`Error::Library`] if NCCL cannot be found or loaded.
    /// - [`Error::MixedReleases`] if the ranks have loaded different releases of NCCL.
    /// - [`Error::SharedGpu`] if two ranks use the same GPU.
    /// - [`Error::Usage`] if `stream` is not in its GPU's primary context, which is the one that
    ///   [`Job::device`] gives.
    /// - [`Error::Thread`] if the system will not start a thread.
    ///
    /// See also the [common errors](crate::Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// let job = nccl::Job::from_env()?;
    /// let stream = job.device()?.new_stream()?;
    ///
    /// let comm = nccl::Communicator::connect(&job, &stream)?;
    /// assert_eq!((comm.rank(), comm.size()), (job.rank(), job.size()));
    /// # Ok::<(), nccl::Error>(())
    /// ```
    #[doc(alias = "ncclCommInitRank")]
    pub fn connect(job: &Job, stream: &Arc<CudaStream>) -> Result<Self> {
        Self::connect_with(job, stream, &Config::new())
    }

    /// [`connect`](Self::connect) with settings.
    ///
    /// # Errors
    ///
    /// Returns [`Error::TooOld`] if the loaded NCCL lacks a setting of `config`, and
    /// [`Error::Usage`] if a number in it is too large for C's `int` or a name holds a NUL byte. It
    /// also fails as [`connect`](Self::connect) does.
    ///
    /// # Examples
    ///
    /// Leave most of the GPU to the computation that overlaps with this communicator:
    ///
    /// ```no_run
    /// # fn example(job: &nccl::Job) -> nccl::Result<()> {
    /// let stream = job.device()?.new_stream()?;
    /// let config = nccl::Config::new().name("data-parallel").max_ctas(8);
    /// let comm = nccl::Communicator::connect_with(&job, &stream, &config)?;
    /// # Ok(()) }
    /// ```
    #[doc(alias = "ncclCommInitRankConfig")]
    pub fn connect_with(job: &Job, stream: &Arc<CudaStream>, config: &Config) -> Result<Self> {
        Self::start(job, stream, config)?.wait()
    }

    /// Starts to [connect](Self::connect_with), and returns once the ranks have met. NCCL's setup,
    /// which is the slow part, goes on in the background. Collective.
    ///
    /// # Errors
    ///
    /// Fails as [`connect_with`](Self::connect_with) does, except that an error in NCCL's setup
    /// comes from [`Connecting::wait`](crate::Connecting::wait).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(job: &nccl::Job) -> nccl::Result<()> {
    /// let stream = job.device()?.new_stream()?;
    /// let connecting = nccl::Communicator::start(&job, &stream, &nccl::Config::new())?;
    /// // ... read the checkpoint while NCCL sets itself up ...
    /// let comm = connecting.wait()?;
    /// # Ok(()) }
    /// ```
    pub fn start(job: &Job, stream: &Arc<CudaStream>, config: &Config) -> Result<Connecting> {
        let channel = job.open_channel("nccl")?;
        Self::start_on(channel, job, stream, config)
    }

    pub(crate) fn start_on(
        channel: Channel,
        job: &Job,
        stream: &Arc<CudaStream>,
        config: &Config,
    ) -> Result<Connecting> {
        let ids = exchange_ids(&channel, stream.context(), config);
        let init = ids.and_then(|ids| init_rank(ids, channel.rank(), channel.size(), config));
        let members = Some(job.original_ranks().to_vec());
        Connecting::start(channel, stream, members, config, init)
    }

    /// Connects `size` ranks that all hold the same `ids`: one, or with NCCL 2.23 several, made on
    /// different ranks to spread a large start. Collective, blocking.
    ///
    /// Without a job nobody reports failed ranks, so only deadlines and NCCL's own errors end a
    /// wait, and calls that differ between the ranks are not refused.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Rank`] unless `rank` is below `size`, [`Error::Usage`] unless there are
    /// from 1 to `size` ids, and [`Error::Library`] for several ids before NCCL 2.23. It also fails
    /// as [`connect_with`](Self::connect_with) does, except that two ranks on one GPU give
    /// [`Error::Nccl`].
    ///
    /// # Examples
    ///
    /// Here `broadcast_from_rank_0` stands for the framework's own control plane:
    ///
    /// ```no_run
    /// # fn example(job: &nccl::Job) -> nccl::Result<()> {
    /// # let (rank, size, stream) = (job.rank(), job.size(), job.device()?.new_stream()?);
    /// # let broadcast_from_rank_0 = |bytes: Vec<u8>| job.broadcast(0, &bytes);
    /// use nccl::{Communicator, Config, UniqueId};
    ///
    /// let bytes = if rank == 0 { UniqueId::new()?.to_bytes().to_vec() } else { Vec::new() };
    /// let id = UniqueId::from_bytes(&broadcast_from_rank_0(bytes)?)?;
    /// let comm = Communicator::from_ids(&[id], rank, size, &stream, &Config::new())?;
    /// # Ok(()) }
    /// ```
    #[doc(alias = "ncclCommInitRankScalable")]
    pub fn from_ids(
        ids: &[UniqueId],
        rank: usize,
        size: usize,
        stream: &Arc<CudaStream>,
        config: &Config,
    ) -> Result<Self> {
        let channel = detached("from_ids", rank, size, config)?;
        if !(1..=size).contains(&ids.len()) {
            let problem = format!("there are {} ids; give from 1 to {size}", ids.len());
            return Err(Error::usage("from_ids", problem));
        }
        let init = init_rank(ids.to_vec(), rank, size, config);
        Connecting::start(channel, stream, None, config, init)?.wait()
    }

    /// Connects the GPUs of `streams`, all in this process, in that order of ranks. Blocking.
    ///
    /// Drive them from one thread each, or put each step in one [`group`](Self::group). They form a
    /// job of their own, so a thread's panic or abort reaches the others at once.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if `streams` is empty. It also fails as [`connect`](Self::connect)
    /// does.
    ///
    /// # Examples
    ///
    /// One thread sums a value across two GPUs:
    ///
    /// ```no_run
    /// use nccl::cudarc::driver::CudaContext;
    ///
    /// let streams = [CudaContext::new(0)?.new_stream()?, CudaContext::new(1)?.new_stream()?];
    /// let comms = nccl::Communicator::for_devices(&streams)?;
    ///
    /// let mut values = [streams[0].clone_htod(&[1.0f32])?, streams[1].clone_htod(&[2.0f32])?];
    /// comms[0].group(|group| {
    ///     for (comm, value) in comms.iter().zip(&mut values) {
    ///         group.on(comm).all_reduce_in_place(value, nccl::Sum)?;
    ///     }
    ///     Ok(())
    /// })?;
    /// comms[1].synchronize()?;
    /// assert_eq!(streams[1].clone_dtoh(&values[1])?, [3.0]);
    /// # Ok::<(), nccl::Error>(())
    /// ```
    #[doc(alias = "ncclCommInitAll")]
    pub fn for_devices(streams: &[Arc<CudaStream>]) -> Result<Vec<Self>> {
        const NAME: &str = "for_devices";
        let size = streams.len();
        if size == 0 {
            return Err(Error::usage(
                NAME,
                "there are no streams; give one for each GPU",
            ));
        }
        let device = |stream: &Arc<CudaStream>| stream.context().ordinal();
        for (second, stream) in streams.iter().enumerate() {
            check_context(stream.context())?;
            if let Some(first) = streams[..second]
                .iter()
                .position(|s| device(s) == device(stream))
            {
                return Err(Error::SharedGpu { first, second });
            }
        }
        let library = nccl_sys::load()?;
        let init = library.ncclCommInitAll()?;
        let devices: Vec<c_int> = streams
            .iter()
            .map(|stream| device(stream) as c_int)
            .collect();
        let channels = Job::open_local_channels("nccl", size)?;
        let made = Background::start(move || {
            let mut raws = vec![std::ptr::null_mut(); size];
            // SAFETY: both arrays have `size` entries.
            let status = unsafe { init(raws.as_mut_ptr(), size as c_int, devices.as_ptr()) };
            check(library, "ncclCommInitAll", status)?;
            // SAFETY: NCCL made each of these for us.
            Ok(raws
                .into_iter()
                .map(|raw| unsafe { Unclaimed::new(library, raw) })
                .collect::<Vec<_>>())
        })?;
        let made = channels[0].wait("ncclCommInitAll", None, || made.poll())?;
        let ranks = made.into_iter().zip(channels).zip(streams);
        ranks
            .map(|((made, channel), stream)| {
                made.claim(channel, OpStream::new(stream), None, Config::new(), None)
            })
            .collect()
    }
}
