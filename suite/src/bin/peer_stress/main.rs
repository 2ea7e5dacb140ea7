//! Holds random calls of `gpucomm-peer` against a reference on the host, bit for bit.
//!
//! All ranks draw the same calls from one seed. They wait at random, each by itself, and read the results
//! only after a batch, so that kernels of many kinds follow each other closely.

mod call;
mod reference;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use call::{Call, Memory};
use clap::Parser;
use gpucomm_peer::{Options, Peer, Route};
use nccl::{Communicator, Job};

/// Holds random calls of gpucomm-peer against a reference on the host.
#[derive(Parser)]
struct Args {
    #[arg(long, default_value_t = 100_000)]
    calls: usize,
    /// Of a graph of several calls, with new inputs each time.
    #[arg(long, default_value_t = 1000)]
    replays: usize,
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

const BATCH: usize = 50;

fn main() -> Result<()> {
    let args = Args::parse();
    let job = Job::from_env()?;
    let stream = job.device()?.new_stream()?;
    let comm = Communicator::connect(&job, &stream)?;
    let exact = Options::new().exact_sums(true);
    // The small workspace makes many calls take several launches.
    let small = exact.workspace(2 << 20).max_blocks(3);
    let settings = [
        exact,
        exact.pin(Route::Flagged),
        exact.pin(Route::Direct),
        small.pin(Route::Staged),
    ];
    let mut peers = Vec::new();
    for options in settings {
        let peer = Peer::with_options(&comm, &options)?;
        let choice = peer.route(
            gpucomm_peer::Operation::AllReduce,
            nccl::DataType::F32,
            1,
            false,
        );
        ensure!(
            choice.route != Route::Nccl,
            "it needs the kernels, and the route is {choice}"
        );
        let side = peer.with_stream(&stream.context().new_stream()?)?;
        peers.push((
            [Memory::ordinary(&peer)?, Memory::own(&peer)?],
            [peer, side],
        ));
    }

    let (mut shared, mut own) = (fastrand::Rng::with_seed(args.seed), fastrand::Rng::new());
    let start = Instant::now();
    let mut done = 0;
    while done < args.calls {
        let (memories, handles) = shared.choice(&peers).context("there are peers")?;
        let memory = &memories[shared.usize(..2)];
        let calls = Call::draw_many(&mut shared, job.size(), BATCH.min(args.calls - done));
        let mut buffers = memory.fill(&calls, job.rank())?;
        for (call, buffers) in calls.iter().zip(&mut buffers) {
            if own.u32(..16) == 0 {
                std::thread::sleep(Duration::from_micros(own.u64(..200)));
            }
            let handle = &handles[usize::from(shared.u32(..8) == 0)];
            handle.group(|group| call.record(group, buffers))?;
        }
        handles.iter().try_for_each(|handle| handle.synchronize())?;
        drop(buffers);
        memory.check(&calls, job.rank())?;
        done += calls.len();
    }

    for (memories, [peer, _]) in &peers {
        for memory in memories {
            let mut calls = Call::draw_many(&mut shared, job.size(), 5);
            let mut buffers = memory.fill(&calls, job.rank())?;
            let mut graph = peer.capture(|capture| {
                let mut steps = calls.iter().zip(&mut buffers);
                steps.try_for_each(|(call, buffers)| {
                    capture.step(|group| call.record(group, buffers))
                })
            })?;
            for _ in 0..args.replays.div_ceil(2 * peers.len()) {
                calls.iter_mut().for_each(|call| call.salt = shared.u64(..));
                memory.fill(&calls, job.rank())?;
                graph.launch()?;
                peer.synchronize()?;
                memory.check(&calls, job.rank()).context("in a graph")?;
            }
        }
    }
    if job.rank() == 0 {
        println!(
            "{done} calls and {} replays in {:.1?}",
            args.replays,
            start.elapsed()
        );
    }
    gpucomm_examples::pass(&job)
}
