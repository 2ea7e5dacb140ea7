//! The ways to make a communicator.

use std::env;
use std::ffi::c_int;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::communicator::{COMMUNICATORS, Communicator};
use super::config::{Config, Versioned};
use super::{INVALID_ARGUMENT, INVALID_USAGE, call, call_hastily, call_since, cuda_failed, group};
use crate::cuda::context::{self, Context};
use crate::cuda::device;
use crate::ffi::{Failure, In, Out, Result, Status, ensure};
use crate::mail::{self, ID_BYTES, Topic};
use crate::settings::Version;
use crate::task;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; ID_BYTES]);

impl UniqueId {
    fn topic(&self) -> Result<Topic> {
        Topic::from_id(&self.0).ok_or(Failure::new(
            INVALID_ARGUMENT,
            "the id did not come from ncclGetUniqueId",
        ))
    }
}

/// Waits for the other ranks, and refuses two on one GPU unless they claim different hosts.
async fn meet(communicator: Arc<Communicator>) -> Result {
    let mut gpu = DefaultHasher::new();
    (
        device::physical(communicator.context.device as c_int)?,
        env::var_os("NCCL_HOSTID"),
    )
        .hash(&mut gpu);
    let label = format!("init of {} ranks", communicator.size());
    let gpus = communicator
        .host
        .compare(&label, [gpu.finish() as i64])
        .await;
    let gpus = gpus.map_err(|failure| failure.with_status(INVALID_USAGE))?;
    for (rank, gpu) in gpus.iter().enumerate() {
        let first = gpus.iter().position(|other| other == gpu).unwrap_or(rank);
        ensure!(
            first == rank,
            INVALID_USAGE,
            "Duplicate GPU detected: rank {first} and rank {rank} are on the same device"
        );
    }
    Ok(())
}

fn create(
    out: Out<usize>,
    context: Context,
    config: Config,
    topic: Topic,
    rank: c_int,
    size: c_int,
) -> Result {
    out.set(0)?;
    ensure!(
        (0..size).contains(&rank),
        INVALID_ARGUMENT,
        "invalid rank {rank} of {size}"
    );
    let communicator = Communicator::new(context, config, topic, rank as usize, size as usize)?;
    let handle = COMMUNICATORS.insert(communicator.clone());
    out.set(handle)?;
    group::perform(&communicator.clone(), async move {
        let met = meet(communicator).await;
        // A non-blocking caller already has the handle, and must abort it.
        if met.is_err() && config.blocking {
            COMMUNICATORS.remove(handle).and(out.set(0))?;
        }
        met
    })
}

fn create_here(out: Out<usize>, config: Config, topic: Topic, rank: c_int, size: c_int) -> Result {
    let context = context::current_or_default().map_err(cuda_failed)?;
    create(out, context, config, topic, rank, size)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Out<UniqueId>) -> Status {
    call("ncclGetUniqueId", || {
        id.set(UniqueId(Topic::random().to_id()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(out: Out<usize>, size: c_int, id: UniqueId, rank: c_int) -> Status {
    call("ncclCommInitRank", || {
        create_here(out, Config::DEFAULT, id.topic()?, rank, size)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    out: Out<usize>,
    size: c_int,
    id: UniqueId,
    rank: c_int,
    config: Versioned,
) -> Status {
    call_since(Version(2, 14, 0), "ncclCommInitRankConfig", || {
        create_here(
            out,
            Config::DEFAULT.or_from(&config)?,
            id.topic()?,
            rank,
            size,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankScalable(
    out: Out<usize>,
    size: c_int,
    rank: c_int,
    id_count: c_int,
    ids: In<UniqueId>,
    config: Versioned,
) -> Status {
    call_since(Version(2, 23, 0), "ncclCommInitRankScalable", || {
        ensure!(
            (1..=size).contains(&id_count),
            INVALID_ARGUMENT,
            "{id_count} ids for {size} ranks"
        );
        let topics: Result<Vec<_>> = ids
            .first(id_count as usize)?
            .iter()
            .map(UniqueId::topic)
            .collect();
        create_here(
            out,
            Config::DEFAULT.or_from(&config)?,
            Topic::of(topics?),
            rank,
            size,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitAll(out: Out<usize>, count: c_int, devices: In<c_int>) -> Status {
    call("ncclCommInitAll", || {
        ensure!(count > 0, INVALID_ARGUMENT, "invalid device count {count}");
        let devices = if devices.is_null() {
            (0..count).collect()
        } else {
            devices.first(count as usize)?
        };
        let topic = Topic::random();
        let mut all = Vec::new();
        for (rank, &device) in devices.iter().enumerate() {
            ensure!(
                !devices[..rank].contains(&device),
                INVALID_USAGE,
                "device {device} is listed twice"
            );
            let context = context::primary(device).map_err(cuda_failed)?;
            all.push(Communicator::new(
                context,
                Config::DEFAULT,
                topic,
                rank,
                devices.len(),
            )?);
        }
        (0..)
            .zip(all)
            .try_for_each(|(rank, one)| out.set_nth(rank, COMMUNICATORS.insert(one)))
    })
}

/// Makes a child of the `members` of `parent`. As in NCCL, `out` is written only once that is
/// done, so a non-blocking caller must keep it valid and watch the parent.
async fn descend(
    parent: &Communicator,
    out: Out<usize>,
    config: Config,
    topic: Topic,
    members: &[usize],
) -> Result {
    let Some(rank) = members.iter().position(|&member| member == parent.rank()) else {
        return out.set(0);
    };
    let child = Communicator::new(
        parent.context,
        config,
        topic.and(members),
        rank,
        members.len(),
    )?;
    meet(child.clone()).await?;
    out.set(COMMUNICATORS.insert(child))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommSplit(
    handle: usize,
    color: c_int,
    key: c_int,
    out: Out<usize>,
    config: Versioned,
) -> Status {
    const NO_COLOR: c_int = -1;
    call_hastily(Version(2, 18, 0), "ncclCommSplit", || {
        let parent = Communicator::ready(handle)?;
        let config = parent.config.or_from(&config)?;
        out.set(0)?;
        group::perform(&parent.clone(), async move {
            let all = parent
                .host
                .compare("ncclCommSplit", [color.into(), key.into()])
                .await?;
            let same = |&rank: &usize| color != NO_COLOR && all[rank][0] == color.into();
            let mut members: Vec<_> = (0..parent.size()).filter(same).collect();
            members.sort_by_key(|&rank| all[rank][1]);
            descend(&parent, out, config, parent.next("split", ""), &members).await
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommShrink(
    handle: usize,
    excluded: In<c_int>,
    count: c_int,
    out: Out<usize>,
    config: Versioned,
    flags: c_int,
) -> Status {
    const ABORT: c_int = 1;
    call_hastily(Version(2, 27, 0), "ncclCommShrink", || {
        let parent = Communicator::ready(handle)?;
        let config = parent.config.or_from(&config)?;
        ensure!(count > 0, INVALID_ARGUMENT, "no rank is excluded");
        let excluded = excluded.first(count as usize)?;
        let excluded: Vec<_> = excluded
            .into_iter()
            .map(|rank| parent.check_rank(rank))
            .collect::<Result<_>>()?;
        ensure!(
            !excluded.contains(&parent.rank()),
            INVALID_ARGUMENT,
            "an excluded rank must not make this call"
        );
        out.set(0)?;
        if flags & ABORT != 0 {
            parent.revoke();
        }
        group::perform(&parent.clone(), async move {
            let members: Vec<_> = (0..parent.size())
                .filter(|rank| !excluded.contains(rank))
                .collect();
            descend(
                &parent,
                out,
                config,
                parent.next(("shrink", &members), ""),
                &members,
            )
            .await
        })
    })
}

/// Leaves the id for each of the other ranks, which need not be told it.
#[unsafe(no_mangle)]
extern "C" fn ncclCommGetUniqueId(handle: usize, out: Out<UniqueId>) -> Status {
    call_since(Version(2, 29, 2), "ncclCommGetUniqueId", || {
        let parent = Communicator::ready(handle)?;
        let id = Topic::random().to_id();
        mail::post(
            (0..parent.size()).map(|rank| parent.host.topic.and(("grow", rank))),
            &id,
        )
        .map_err(|_| Failure::new(INVALID_USAGE, "the last id has not been used yet"))?;
        out.set(UniqueId(id))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGrow(
    handle: usize,
    size: c_int,
    id: Option<&UniqueId>,
    rank: c_int,
    out: Out<usize>,
    config: Versioned,
) -> Status {
    call_hastily(Version(2, 29, 2), "ncclCommGrow", || {
        if handle == 0 {
            let id = id.ok_or(Failure::new(INVALID_ARGUMENT, "a new rank needs the id"))?;
            return create_here(
                out,
                Config::DEFAULT.or_from(&config)?,
                id.topic()?,
                rank,
                size,
            );
        }
        let parent = Communicator::ready(handle)?;
        ensure!(
            rank == -1,
            INVALID_ARGUMENT,
            "an existing rank must pass -1 as its rank"
        );
        ensure!(
            size > parent.size() as c_int,
            INVALID_ARGUMENT,
            "{size} ranks are no more than the present {}",
            parent.size()
        );
        let config = parent.config.or_from(&config)?;
        let id = task::block_on(mail::take(parent.host.topic.and(("grow", parent.rank()))))?;
        let id = UniqueId(id.try_into().expect("posted by ncclCommGetUniqueId"));
        create(
            out,
            parent.context,
            config,
            id.topic()?,
            parent.rank() as c_int,
            size,
        )
    })
}
