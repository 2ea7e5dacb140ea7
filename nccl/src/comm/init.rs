//! What comes before NCCL's constructors: the channel, the ids, and the choice of constructor.

use std::collections::HashMap;
use std::ffi::c_int;

use cudarc::driver::CudaContext;
use gpucomm_bootstrap::backend::{self, Channel};
use nccl_sys::{ncclComm_t, ncclResult_t};

use crate::config::RawConfig;
use crate::error::check_rank;
use crate::library::c_int;
use crate::{Config, Error, Result, UniqueId};

/// A C call that makes a communicator: its name, and the call itself.
pub(crate) type Init = (
    &'static str,
    Box<dyn FnOnce(*mut ncclComm_t) -> ncclResult_t + Send>,
);

/// The channel of a communicator that has no job.
pub(crate) fn detached(
    operation: &'static str,
    rank: usize,
    size: usize,
    config: &Config,
) -> Result<Channel> {
    c_int(operation, size)?;
    check_rank(operation, rank, size)?;
    let timeout = config.timeout.map_or_else(backend::default_timeout, Ok)?;
    Ok(Channel::detached(rank, size, timeout)?)
}

/// NCCL's own threads work in the primary context, whatever context is current.
pub(super) fn check_context(context: &CudaContext) -> Result<()> {
    if CudaContext::new(context.ordinal())?.cu_ctx() != context.cu_ctx() {
        let problem = "the stream is not in the GPU's primary context; use `Job::device`";
        return Err(Error::usage("connect", problem));
    }
    Ok(())
}

/// Picks the oldest constructor that can do the job. `ids` is not empty, and `rank < size`.
pub(super) fn init_rank(
    mut ids: Vec<UniqueId>,
    rank: usize,
    size: usize,
    config: &Config,
) -> Result<Init> {
    let library = nccl_sys::load()?;
    let (rank, size) = (c_int("connect", rank)?, c_int("connect", size)?);
    let mut raw = config.to_raw(library)?;
    Ok(if ids.len() > 1 {
        let init = library.ncclCommInitRankScalable()?;
        (
            "ncclCommInitRankScalable",
            Box::new(move |out| {
                let (count, config) = (ids.len() as c_int, RawConfig::as_ptr(&mut raw));
                // SAFETY: `UniqueId` is transparent, and NCCL copies the ids and the settings.
                unsafe { init(out, size, rank, count, ids.as_mut_ptr().cast(), config) }
            }),
        )
    } else if raw.is_some() {
        let init = library.ncclCommInitRankConfig()?;
        (
            "ncclCommInitRankConfig",
            Box::new(move |out| {
                // SAFETY: `out` is writable, and NCCL copies the settings.
                unsafe { init(out, size, ids[0].0, rank, RawConfig::as_ptr(&mut raw)) }
            }),
        )
    } else {
        let init = library.ncclCommInitRank()?;
        // SAFETY: `out` is writable.
        (
            "ncclCommInitRank",
            Box::new(move |out| unsafe { init(out, size, ids[0].0, rank) }),
        )
    })
}

/// Exchanges ids. It refuses different releases, and two ranks on one GPU, before NCCL fails on
/// either without naming the ranks.
pub(super) fn exchange_ids(
    channel: &Channel,
    context: &CudaContext,
    config: &Config,
) -> Result<Vec<UniqueId>> {
    let (rank, size) = (channel.rank(), channel.size());
    let roots = config.roots.unwrap_or(1).clamp(1, size);
    let is_root = (0..roots).any(|root| root * size / roots == rank);
    let id = is_root.then(UniqueId::new).transpose()?;
    // NCCL takes ranks with different host ids for different machines.
    let host = std::env::var_os("NCCL_HOSTID").unwrap_or_default();
    let may_share = std::env::var_os("NCCL_MULTI_RANK_GPU_ENABLE").is_some_and(|it| it == "1");
    let gpu = (context.uuid()?.bytes, host, may_share.then_some(rank));
    let release = nccl_sys::load()?.version().to_string();

    let id = id.map(|id| id.to_bytes().to_vec());
    let all = channel.exchange("connect", &(id, gpu, release))?;
    if let Some(rank) = all.iter().position(|(.., release)| *release != all[0].2) {
        let releases = [0, rank].map(|rank| all[rank].2.clone());
        return Err(Error::MixedReleases { rank, releases });
    }
    let mut users = HashMap::new();
    for (second, (_, gpu, _)) in all.iter().enumerate() {
        if let Some(first) = users.insert(gpu, second) {
            return Err(Error::SharedGpu { first, second });
        }
    }
    let is_here = |(_, (uuid, ..), _): &&(_, (_, _, _), _)| *uuid == all[rank].1.0;
    backend::note_gpu_sharers(context, all.iter().filter(is_here).count());
    let ids = all.iter().filter_map(|(id, ..)| id.as_deref());
    ids.map(UniqueId::from_bytes).collect()
}
