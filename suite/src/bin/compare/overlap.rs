//! How long a late peer holds the compute stream, and what it costs to await an operation.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use cudarc::driver::{CudaSlice, DevicePtr};
use futures_lite::future::block_on;
use nccl::{Communicator, Config, Job, RawBuffer, Shared, Sum, Work};

use crate::timing::{Contender, time_in_turns};

const LATE: Duration = Duration::from_millis(400);
const LEN: usize = 1024;

pub fn compare() -> Result<()> {
    let job = Job::from_env()?;
    let comm = Communicator::connect(&job, &job.device()?.new_stream()?)?;
    comm.warm_up()?;
    patterns(&job, &comm)?;
    waits(&job, &comm)
}

/// Prints the time from the call until the compute stream has done what `meanwhile` gives it.
fn time<B>(
    (job, comm): (&Job, &Communicator),
    name: &str,
    mut start: impl FnMut() -> Result<Work<B>>,
    mut meanwhile: impl FnMut() -> Result<()>,
) -> Result<()> {
    let mut held = Duration::ZERO;
    // The first turn only warms up.
    for late in [Duration::ZERO, LATE] {
        job.barrier()?;
        sleep(late * job.rank() as u32);
        let began = Instant::now();
        let work = start()?;
        meanwhile()?;
        comm.stream().synchronize()?;
        held = began.elapsed();
        work.wait().map_err(nccl::Error::from)?;
    }
    if job.rank() == 0 {
        println!(
            "compute held for {:>9.3} ms: {name}",
            held.as_secs_f64() * 1e3
        );
    }
    Ok(())
}

fn patterns(job: &Job, comm: &Communicator) -> Result<()> {
    let (both, compute) = ((job, comm), comm.stream());
    let other = compute.context().new_stream()?;
    let [part, whole] = [LEN, LEN * comm.size()];
    let own = |len| compute.alloc_zeros::<f32>(len);
    let foreign = |len| other.alloc_zeros::<f32>(len);
    let gather = |buffers: (CudaSlice<f32>, CudaSlice<f32>)| {
        anyhow::Ok(comm.overlap(buffers, |side, (src, mut dst)| {
            side.all_gather(&src, &mut dst)
        })?)
    };
    let idle = || Ok(());

    let sum = |len| {
        anyhow::Ok(comm.overlap(own(whole)?, |side, mut it| {
            side.all_reduce_in_place(&mut it.slice(..len)?, Sum)
        })?)
    };
    time(both, "all-reduce of its slice", || sum(whole), idle)?;
    time(
        both,
        "all-reduce of a part of its slice",
        || sum(part / 2),
        idle,
    )?;
    time(
        both,
        "all-gather from its slice",
        || gather((own(part)?, foreign(whole)?)),
        idle,
    )?;
    time(
        both,
        "all-gather into its slice",
        || gather((foreign(part)?, own(whole)?)),
        idle,
    )?;
    let prefetch = || gather((foreign(part)?, foreign(whole)?));
    time(
        both,
        "all-gather of another stream's slices",
        prefetch,
        idle,
    )?;
    let scatter = || {
        Ok(
            comm.overlap((own(whole)?, foreign(part)?), |side, (src, mut dst)| {
                side.reduce_scatter(&src, &mut dst, Sum)
            })?,
        )
    };
    time(both, "reduce-scatter from its slice", scatter, idle)?;

    let (slice, shared, mut out) = (foreign(whole)?, Shared::new(foreign(whole)?), own(whole)?);
    let alone = comm
        .split(Some(comm.rank()), 0, &Config::new())?
        .expect("it has a colour");
    time(both, "prefetch, while it reads a slice", prefetch, || {
        Ok(compute.memcpy_dtod(&slice, &mut out)?)
    })?;
    time(both, "prefetch, while it reads a Shared", prefetch, || {
        Ok(compute.memcpy_dtod(&shared, &mut out)?)
    })?;
    time(
        both,
        "prefetch, while it runs a collective",
        prefetch,
        || Ok(alone.all_reduce(&slice, &mut out, Sum)?),
    )?;

    let shard = own(part)?;
    let from_raw = || {
        // SAFETY: `shard` has that length, and outlives the wait.
        let raw = unsafe { RawBuffer::<f32>::new(shard.device_ptr(compute).0, part) };
        Ok(
            comm.overlap((raw, foreign(whole)?), |side, (src, mut dst)| {
                side.all_gather(&src, &mut dst)
            })?,
        )
    };
    time(both, "all-gather from a RawBuffer", from_raw, idle)
}

fn waits(job: &Job, comm: &Communicator) -> Result<()> {
    const CALLS: usize = 100;
    let contender = |name, awaits: bool| {
        let mut values = comm.stream().alloc_zeros::<f32>(256)?;
        let run = move || {
            let start = Instant::now();
            block_on(async {
                for _ in 0..CALLS {
                    comm.all_reduce_in_place(&mut values, Sum)?;
                    match awaits {
                        true => comm.completion()?.await?,
                        false => comm.synchronize()?,
                    }
                }
                Ok(start.elapsed().as_secs_f64())
            })
        };
        anyhow::Ok::<Contender<'_>>((name, Box::new(run)))
    };
    let contenders = vec![contender("blocking", false)?, contender("awaited", true)?];
    time_in_turns(job, "all_reduce and its wait", 61, CALLS, contenders)
}
