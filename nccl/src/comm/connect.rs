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
    #[doc(alias = "ncclCommInitRank")]
    pub fn connect(job: &Job, stream: &Arc<CudaStream>) -> Result<Self> {
        Self::connect_with(job, stream, &Config::new())
    }

    /// [`connect`](Self::connect) with settings.
    #[doc(alias = "ncclCommInitRankConfig")]
    pub fn connect_with(job: &Job, stream: &Arc<CudaStream>, config: &Config) -> Result<Self> {
        Self::start(job, stream, config)?.wait()
    }

    /// Starts to [connect](Self::connect_with), and returns once the ranks have met. NCCL's setup,
    /// which is the slow part, goes on in the background. Collective.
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
    /// wait, and there is no checked mode.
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
    /// Drive them from one thread each, or put each step in one [`group`](Self::group).
    #[doc(alias = "ncclCommInitAll")]
    pub fn for_devices(streams: &[Arc<CudaStream>]) -> Result<Vec<Self>> {
        const NAME: &str = "for_devices";
        let (size, config) = (streams.len(), Config::new());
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
        let made =
            detached(NAME, 0, size, &config)?.wait("ncclCommInitAll", None, || made.poll())?;
        let ranks = made.into_iter().zip(streams).enumerate();
        ranks
            .map(|(rank, (made, stream))| {
                let channel = detached(NAME, rank, size, &config)?;
                Ok(made.claim(channel, OpStream::new(stream), None, config.clone()))
            })
            .collect()
    }
}
