//! Creates, uses and drops each kind of object many times, and checks that nothing piles up.
//!
//! `leaks [CYCLES]` runs 1,000 cycles by default, and a tenth of that for communicators. It makes a
//! thousand times as many calls.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nccl::{Buckets, Communicator, Config, Job, Shared, Sum, WindowOptions};
use nvshmem::World;

/// Enough for a leak of one buffer in each cycle to show through the driver's 2 MiB granularity.
const LEN: usize = 1 << 16;

#[derive(Debug)]
struct Usage {
    free_gpu_bytes: usize,
    descriptors: usize,
    threads: usize,
}

impl Usage {
    /// Measures while all ranks are still, since they may share the GPU.
    fn measure(job: &Job) -> Result<Self> {
        let context = job.device()?;
        context.synchronize()?;
        job.barrier()?;
        // Threads that have been told to end need a moment.
        std::thread::sleep(Duration::from_millis(200));
        let count = |folder| std::fs::read_dir(folder).map(Iterator::count);
        let usage = Self {
            free_gpu_bytes: context.mem_get_info()?.0,
            descriptors: count("/proc/self/fd")?,
            threads: count("/proc/self/task")?,
        };
        job.barrier()?;
        Ok(usage)
    }
}

/// Runs `cycle` many times, and fails if the process then holds more than before.
fn check(job: &Job, name: &str, cycles: usize, cycle: impl Fn() -> Result<()>) -> Result<()> {
    // The first cycles load kernels and start the libraries' own threads.
    (0..3).try_for_each(|_| cycle())?;
    let before = Usage::measure(job)?;
    (0..cycles).try_for_each(|_| cycle())?;
    let after = Usage::measure(job)?;
    ensure!(
        after.free_gpu_bytes >= before.free_gpu_bytes
            && after.descriptors <= before.descriptors
            && after.threads <= before.threads,
        "{cycles} cycles of {name} leak: {before:?} before, {after:?} after"
    );
    if job.rank() == 0 {
        println!("{cycles} cycles of {name}: {after:?}");
    }
    Ok(())
}

fn resident_kib() -> Result<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let mut words = status.split_whitespace().skip_while(|&it| it != "VmRSS:");
    Ok(words.nth(1).context("the kernel gives no VmRSS")?.parse()?)
}

/// Fails if calls make the process grow. They take turns on two communicators and two streams, so
/// that each needs an event. With one rank in each communicator, they are quick.
fn check_calls(job: &Job, comm: &Communicator, calls: usize) -> Result<()> {
    const SLACK_KIB: usize = 1024;
    let alone = || {
        comm.split(Some(job.rank()), 0, &Config::default())?
            .context("no communicator")
    };
    let first = alone()?;
    let side = first.with_stream(&job.device()?.new_stream()?)?;
    let turns = [first, alone()?, side];
    let mut buffer = Shared::new(comm.stream().alloc_zeros::<f32>(2)?);
    let mut run = |calls| {
        for (call, comm) in turns.iter().cycle().take(calls).enumerate() {
            comm.all_reduce_in_place(&mut buffer, Sum)?;
            if call % 100 == 0 {
                comm.synchronize()?;
            }
        }
        resident_kib()
    };
    let (before, after) = (run(calls / 10)?, run(calls)?);
    ensure!(
        after <= before + SLACK_KIB,
        "{calls} calls leak: {before} KiB before, {after} KiB after"
    );
    if job.rank() == 0 {
        println!("{calls} calls: {before} KiB before, {after} KiB after");
    }
    Ok(())
}

fn main() -> Result<()> {
    let count = std::env::args()
        .nth(1)
        .map_or(Ok(1000), |count| count.parse())?;
    let job = Job::from_env()?;
    let context = job.device()?;
    let stream = context.new_stream()?;

    check(&job, "a communicator", count / 10, || {
        let comm = Communicator::connect(&job, &stream)?;
        Ok(comm.barrier()?)
    })?;

    let comm = Communicator::connect(&job, &stream)?;
    check(&job, "a stream, a buffer and a completion", count, || {
        let side = comm.with_stream(&context.new_stream()?)?;
        side.all_reduce_in_place(&mut stream.alloc_zeros::<f32>(LEN)?, Sum)?;
        Ok(side.completion()?.wait()?)
    })?;
    check(&job, "registered memory and a window", count, || {
        let mut buffer = comm.alloc::<f32>(LEN)?;
        let registration = comm.register(&buffer)?;
        comm.all_reduce_in_place(&mut buffer, Sum)?;
        registration.deregister()?;
        Ok(comm
            .window(&mut buffer, WindowOptions::symmetric())?
            .deregister()?)
    })?;
    check(&job, "a graph", count, || {
        let mut buffer = Shared::new(stream.alloc_zeros::<f32>(LEN)?);
        let mut graph =
            comm.capture(|it| it.step(|it| it.all_reduce_in_place(&mut buffer, Sum)))?;
        graph.launch()?;
        Ok(comm.synchronize()?)
    })?;
    check(&job, "buckets", count, || {
        Buckets::<f32>::new(&comm, &[LEN, 3], Sum)?.finish()?;
        Ok(comm.synchronize()?)
    })?;
    check_calls(&job, &comm, count * 1000)?;
    comm.finalize()?;

    let world = World::init(&job)?;
    check(&job, "symmetric memory", count, || {
        // Larger, since NVSHMEM takes memory from the driver 512 MiB at a time.
        let buffer = world.alloc::<f32>(16 * LEN)?;
        buffer.put_value(0, 1.0, (world.my_pe() + 1) % world.n_pes(), &stream)?;
        Ok(world.barrier_all(&stream)?)
    })?;
    if !world.is_limited() {
        check(&job, "a team", count, || {
            let team = world.team().split_strided(0, 1, world.n_pes())?;
            Ok(team.iter().try_for_each(|team| team.barrier(&stream))?)
        })?;
    }
    gpucomm_examples::pass(&job)
}
