//! Barriers and collectives over teams.

use std::ffi::c_int;
use std::sync::Arc;

use super::team::{self, Team, WORLD};
use super::{INVALID_VALUE, NOT_SUPPORTED, World, fatal, fatal_with_status, multicast};
use crate::cuda::stream::Handle;
use crate::doorbell;
use crate::ffi::{Result, Status, ensure};
use crate::memory::{self, Address};
use crate::number::{Operator, Type};
use crate::task::Task;

/// The real library fails an assertion on a larger source.
const LARGEST_REDUCE_SCATTER: usize = 256 << 10;

/// A barrier also completes this PE's transfers; a sync does not.
fn meet(
    name: &'static str,
    world: Arc<World>,
    team: team::Id,
    is_barrier: bool,
    stream: Handle,
) -> Result {
    let (team, id) = (world.team(team)?, stream.resolve()?);
    if crate::engine::lock().is_capturing(id)? {
        world.require_own_gpu()?;
    }
    world.clone().submit(
        stream,
        Task::new(name, move || {
            let (world, team) = (world.clone(), team.clone());
            async move {
                if is_barrier {
                    world.quiet()?;
                }
                let label = if is_barrier { "a barrier" } else { "a sync" };
                team.device.compare(label, []).await.map(drop)
            }
        }),
    )
}

#[unsafe(no_mangle)]
extern "C" fn nvshmemx_barrier_all_on_stream(stream: Handle) {
    const NAME: &str = "nvshmemx_barrier_all_on_stream";
    fatal(NAME, |world| meet(NAME, world, WORLD, true, stream));
}

#[unsafe(no_mangle)]
extern "C" fn nvshmemx_sync_all_on_stream(stream: Handle) {
    const NAME: &str = "nvshmemx_sync_all_on_stream";
    fatal(NAME, |world| meet(NAME, world, WORLD, false, stream));
}

#[unsafe(no_mangle)]
extern "C" fn nvshmemx_barrier_on_stream(team: team::Id, stream: Handle) -> Status {
    const NAME: &str = "nvshmemx_barrier_on_stream";
    fatal_with_status(NAME, |world| {
        world.require_own_gpu()?;
        meet(NAME, world, team, true, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvshmemx_team_sync_on_stream(team: team::Id, stream: Handle) -> Status {
    const NAME: &str = "nvshmemx_team_sync_on_stream";
    fatal_with_status(NAME, |world| {
        world.require_own_gpu()?;
        meet(NAME, world, team, false, stream)
    })
}

#[derive(Clone, Copy)]
enum Pattern {
    Broadcast { root: usize },
    Collect,
    AllToAll,
    Reduce(Type, Operator),
    ReduceScatter(Type, Operator),
}

impl Pattern {
    /// With multicast, how many blocks of threads share the work, and the size of an element.
    fn blocks(self, block: usize, size: usize) -> (usize, usize) {
        let is_large = block * size >= 1 << 20;
        match self {
            Self::Reduce(of, _) if block >= 256 << 10 => (multicast::blocks(16), of.size()),
            Self::ReduceScatter(of, _) if is_large => (multicast::blocks(16), of.size()),
            Self::Collect if is_large => (multicast::blocks(32 / size), 1),
            _ => (1, 1),
        }
    }

    /// `addresses` has the bits of both the source and the target.
    fn is_wrong_by_multicast(self, addresses: Address, block: usize, size: usize) -> bool {
        use Type::*;
        let is_aligned = |bytes| addresses.is_multiple_of(bytes);
        let has_split_words = block.is_multiple_of(2 * size) && !block.is_multiple_of(4 * size);
        block > 0
            && block.is_multiple_of(4)
            && match self {
                Self::Collect => !is_aligned(4) || (block > 16 && !block.is_multiple_of(16)),
                Self::Reduce(F16 | Bf16, Operator::Sum) => !is_aligned(4) || has_split_words,
                Self::ReduceScatter(F16 | Bf16, Operator::Sum) => !is_aligned(4),
                Self::ReduceScatter(I32 | U32 | I64 | U64, Operator::Sum) => true,
                _ => false,
            }
    }
}

struct Collective {
    pattern: Pattern,
    /// All that the PEs must agree on.
    label: String,
    team: Arc<Team>,
    target: Address,
    source: (Address, usize),
    block: usize,
}

impl Collective {
    async fn run(self: Arc<Self>) -> Result {
        let mine = memory::read(self.source.0, self.source.1)?;
        let parts = self.team.device.exchange(&self.label, mine).await?;
        let own = self.team.device.rank * self.block;
        let whole = parts.iter().map(Vec::as_slice);
        let own_blocks = parts.iter().map(|part| &part[own..][..self.block]);
        let result = match self.pattern {
            Pattern::Broadcast { root } => parts[root].clone(),
            Pattern::Collect => parts.concat(),
            Pattern::AllToAll => own_blocks.collect::<Vec<_>>().concat(),
            Pattern::Reduce(element, operator) => element.reduce(operator, whole),
            Pattern::ReduceScatter(element, operator) => element.reduce(operator, own_blocks),
        };
        memory::write(self.target, &result).map(|()| doorbell::ring())
    }
}

/// `block` is the number of bytes that one PE has for one other.
fn issue(
    name: &'static str,
    pattern: Pattern,
    team: team::Id,
    target: Address,
    source: Address,
    block: usize,
    stream: Handle,
) -> Status {
    fatal_with_status(name, |world| {
        world.require_own_gpu()?;
        let (id, team) = (team, world.team(team)?);
        let size = team.device.size;
        let all = block.saturating_mul(size);
        let (sent, received) = match pattern {
            Pattern::Broadcast { .. } | Pattern::Reduce(..) => (block, block),
            Pattern::Collect => (block, all),
            Pattern::AllToAll => (all, all),
            Pattern::ReduceScatter(..) => (all, block),
        };
        let mut label = format!("{name} of {block} bytes");
        if block > 0 {
            label += &format!(
                " from {} to {}",
                world.describe(source, sent)?,
                world.describe(target, received)?
            );
        }
        let apart = source + sent <= target || target + received <= source;
        match pattern {
            Pattern::Broadcast { root } => {
                ensure!(
                    root < size,
                    INVALID_VALUE,
                    "the root is not among the {size} PEs"
                );
                label += &format!(" at root {root}");
            }
            Pattern::Reduce(..) => ensure!(
                apart || size < 3,
                NOT_SUPPORTED,
                "a reduction in place gives wrong numbers from 3 PEs up"
            ),
            Pattern::ReduceScatter(..) => ensure!(
                sent <= LARGEST_REDUCE_SCATTER || world.has_multicast(id)?,
                NOT_SUPPORTED,
                "the source is larger than 256 KiB"
            ),
            Pattern::AllToAll => ensure!(apart, INVALID_VALUE, "the buffers overlap"),
            Pattern::Collect => {}
        }
        if world.has_multicast(id)? {
            let (blocks, element) = pattern.blocks(block, size);
            world.use_blocks(id, blocks)?;
            let share = block / element / blocks * element;
            for start in (0..blocks).map(|index| index * share) {
                let is_last = start == (blocks - 1) * share;
                let bytes = if is_last { block - start } else { share };
                ensure!(
                    !pattern.is_wrong_by_multicast(
                        (source + start) | (target + start),
                        bytes,
                        size
                    ),
                    NOT_SUPPORTED,
                    "NVLink multicast gives a wrong result for this type, length or alignment"
                );
            }
        }
        let collective = Arc::new(Collective {
            pattern,
            label,
            team,
            target,
            source: (source, sent),
            block,
        });
        world.submit(stream, Task::new(name, move || collective.clone().run()))
    })
}

/// Exports the collectives that only move bytes, each from its first release.
macro_rules! moves {
    ($($since:tt $name:ident $pattern:ident $(($root:ident))?,)*) => {$(
        mod $name {
            use super::*;

            extern "C" fn call(
                team: team::Id, target: Address, source: Address, len: usize, $($root: c_int,)?
                stream: Handle,
            ) -> Status {
                let pattern = Pattern::$pattern $({ root: $root as usize })?;
                issue(stringify!($name), pattern, team, target, source, len, stream)
            }
            crate::nvshmem::export_since!($since, stringify!($name), call);
        }
    )*};
}

moves! {
    (2, 0) nvshmemx_uint8_broadcast_on_stream Broadcast(root),
    (2, 0) nvshmemx_uint8_fcollect_on_stream Collect,
    (2, 0) nvshmemx_alltoallmem_on_stream AllToAll,
    (3, 0) nvshmemx_broadcastmem_on_stream Broadcast(root),
    (3, 0) nvshmemx_fcollectmem_on_stream Collect,
}

/// Exports the reduction, from the given release, and the reduce-scatter for each type with each
/// operator.
macro_rules! reductions {
    ($since:tt [$($c:ident $type:ident)*] $operators:tt) => {
        $(reductions!(@type $since $c $type $operators);)*
    };
    (@type $since:tt $c:ident $type:ident [$($word:literal $operator:ident)*]) => {$(
        reductions!(@one $since $c $type $word $operator "_reduce_on_stream" Reduce);
        reductions!(@one (3, 1) $c $type $word $operator "_reducescatter_on_stream" ReduceScatter);
    )*};
    (@one $since:tt $c:ident $type:ident $word:literal $operator:ident $suffix:literal $pattern:ident) => {
        const _: () = {
            mod export {
                use crate::nvshmem::collective::*;

                extern "C" fn reduce(
                    team: team::Id, target: Address, source: Address, count: usize, stream: Handle,
                ) -> Status {
                    let name = concat!("nvshmemx_", stringify!($c), "_", $word, $suffix);
                    let pattern = Pattern::$pattern(Type::$type, Operator::$operator);
                    let block = count.saturating_mul(Type::$type.size());
                    issue(name, pattern, team, target, source, block, stream)
                }
                crate::nvshmem::export_since!(
                    $since, concat!("nvshmemx_", stringify!($c), "_", $word, $suffix), reduce
                );
            }
        };
    };
}

reductions! {
    (2, 0) [int8 I8 int16 I16 int32 I32 int64 I64 uint8 U8 uint16 U16 uint32 U32 uint64 U64]
    ["sum" Sum "prod" Prod "min" Min "max" Max "and" And "or" Or "xor" Xor]
}

reductions! {
    (2, 0) [float F32 double F64]
    ["sum" Sum "prod" Prod "min" Min "max" Max]
}

reductions! {
    (3, 1) [half F16 bfloat16 Bf16]
    ["sum" Sum "prod" Prod "min" Min "max" Max]
}
