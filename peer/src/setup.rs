//! Finding out together whether the kernels can serve a communicator, and making their engine.

use std::{env, fs};

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use nccl::{Communicator, Error, Result};

use crate::agree::{self, Agreed};
use crate::board::Board;
use crate::engine::Engine;
use crate::kernels::{Kernels, MAX_BLOCKS, MAX_RANKS, THREADS};
use crate::mapping::{Mapping, PAGE};
use crate::options::Options;
use crate::route::Route;

const NAME: &str = "Peer::new";
const LARGEST_WORKSPACE: usize = 2 << 30;

/// The engine, or else why all calls go to NCCL. Collective and blocking.
pub(crate) fn engine(comm: &Communicator, options: &Options) -> Agreed<Engine> {
    let host = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let own = (format!("{options:?}"), host, getrandom::u64().unwrap_or(0));
    let all = agree::gather(comm, &own)?;
    if let Some(rank) = all.iter().position(|theirs| theirs.0 != all[0].0) {
        let (first, theirs) = (&all[0].0, &all[rank].0);
        let problem = format!("rank 0 has {first}, and rank {rank} {theirs}; give all the same");
        return Err(Error::usage(NAME, problem));
    }
    check(options)?;
    let size = comm.size();
    if !(2..=MAX_RANKS).contains(&size) {
        return Ok(Err(format!(
            "the kernels serve 2 to {MAX_RANKS} ranks, and there are {size}"
        )));
    }
    if all.iter().any(|theirs| theirs.1 != all[0].1) {
        return Ok(Err("the ranks are on several hosts".into()));
    }
    if options.pinned == Some(Route::Nccl) {
        return Ok(Err("it is pinned".into()));
    }

    let prepared = prepare(comm, options);
    let limits = agree::outcomes(comm, prepared.as_ref().map(|it| it.2))?;
    let (limits, (kernels, board, _)) = match limits.and_then(|all| Ok((all, prepared?))) {
        Ok(both) => both,
        Err(problem) => return Ok(Err(problem)),
    };
    let blocks = [0, 1].map(|nth| limits.iter().map(|it| it[nth]).fold(MAX_BLOCKS, u32::min));
    // The routes add small numbers to it.
    let (id, ranks) = (all[0].2 / 16, (comm.rank(), size));
    let workspace = Mapping::new(comm, options.workspace / PAGE * PAGE)?;
    Ok(workspace.map(|workspace| Engine::new(id, ranks, blocks, (kernels, board, workspace))))
}

fn check(options: &Options) -> Result<()> {
    let bytes = options.workspace;
    let problem = if !(PAGE..=LARGEST_WORKSPACE).contains(&bytes) {
        format!("a workspace cannot have {bytes} bytes; give it 2 MiB to 2 GiB")
    } else if options.max_blocks == 0 {
        "a kernel cannot have 0 blocks; allow at least 1".into()
    } else if options.has_exact_sums && options.pinned == Some(Route::Nccl) {
        "NCCL's sums are not exact; pin another route, or none".into()
    } else {
        return Ok(());
    };
    Err(Error::usage(NAME, problem))
}

/// This rank's part, with its most blocks for an even and for an uneven exchange.
fn prepare(comm: &Communicator, options: &Options) -> Result<(Kernels, Board, [u32; 2]), String> {
    if comm.is_borrowed() {
        return Err("the communicator is borrowed, so no failure could end a kernel".into());
    }
    if env::var_os("GPUCOMM_SIMULATED").is_some() {
        return Err("the simulator runs no kernels".into());
    }
    if env::var_os("NCCL_P2P_DISABLE").is_some_and(|value| value == "1") {
        return Err("NCCL_P2P_DISABLE is set".into());
    }
    let load = || {
        let (context, kernels) = (comm.stream().context(), Kernels::load(comm)?);
        let multiprocessors = context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let even = options.max_blocks.min(multiprocessors as u32);
        let uneven = even.min(kernels.uneven.max_blocks(THREADS, 0)?);
        Ok::<_, Error>((kernels, Board::new(context)?, [even, uneven]))
    };
    load().map_err(|error| error.to_string())
}
