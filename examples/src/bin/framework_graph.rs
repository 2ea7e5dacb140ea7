//! NCCL and NVSHMEM in one graph that cudarc captures, replayed after their handles are dropped.

use anyhow::{Context, ensure};
use nccl::cudarc::driver::sys::CUgraphInstantiate_flags as Flags;
use nccl::cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use nccl::{Communicator, Job, Shared, Sum};

const LEN: usize = 256;

fn main() -> anyhow::Result<()> {
    let job = Job::from_env()?;
    let (rank, size, stream) = (job.rank(), job.size(), job.device()?.new_stream()?);
    let mut input = Shared::new(stream.alloc_zeros::<u64>(LEN * size)?);
    let mut output = Shared::new(stream.alloc_zeros::<u64>(LEN)?);

    let graph = {
        let (comm, world) = (
            Communicator::connect(&job, &stream)?,
            nvshmem::World::init(&job)?,
        );
        let (mut sums, inbox) = (world.alloc::<u64>(LEN)?, world.alloc::<u64>(LEN)?);

        // Each rank sums one part, and passes it to the next.
        stream.begin_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        comm.reduce_scatter(&input, &mut sums, Sum)?;
        inbox.put(&sums, (rank + 1) % size, &stream)?;
        world.barrier_all(&stream)?;
        inbox.get(&mut output, rank, &stream)?;
        world.barrier_all(&stream)?;
        stream.end_capture(Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?
    };
    // Only the graph keeps the communicator, the world and the symmetric memory now.
    let graph = graph.context("nothing was captured")?;

    for step in 1..=3 {
        let value = |rank: usize, at: usize| (step * (rank + 1) + at) as u64;
        stream.memcpy_htod(
            &Vec::from_iter((0..LEN * size).map(|at| value(rank, at))),
            &mut input,
        )?;
        graph.launch()?;

        let (got, part) = (stream.clone_dtoh(&output)?, (rank + size - 1) % size);
        let right = (part * LEN..).map(|at| (0..size).map(|it| value(it, at)).sum::<u64>());
        ensure!(
            right.take(LEN).eq(got.iter().copied()),
            "rank {rank} got wrong sums in replay {step}"
        );
        println!("Rank {rank}: replay {step} gave {}", got[0]);
    }
    drop(graph);
    gpucomm_examples::pass(&job)
}
