//! Collectives through the peers' memory, and the dispatch and combine of a mixture of experts.

use anyhow::ensure;
use gpucomm_peer::{Operation, Peer};
use nccl::{Communicator, DataType, Job, Sum};

const WIDTH: usize = 64;

fn main() -> anyhow::Result<()> {
    let job = Job::from_env()?;
    let (rank, size, stream) = (job.rank(), job.size(), job.device()?.new_stream()?);
    let peer = Peer::new(&Communicator::connect(&job, &stream)?)?;
    let total = (size * (size + 1) / 2) as f32;

    // A small sum on an ordinary buffer, and a large one on a buffer that the peers can reach.
    let mut small = stream.clone_htod(&[rank as f32 + 1.0; 1000])?;
    let mut large = peer.alloc::<f32>(1 << 20)?;
    stream.memcpy_htod(&vec![rank as f32 + 1.0; large.len()], &mut large)?;
    peer.all_reduce_in_place(&mut small, Sum)?;
    let mut graph =
        peer.capture(|it| it.step(|group| group.all_reduce_in_place(&mut large, Sum)))?;
    graph.launch()?;
    peer.synchronize()?;
    let sums = [stream.clone_dtoh(&small)?, stream.clone_dtoh(&large)?];
    ensure!(
        sums.concat().iter().all(|&sum| sum == total),
        "rank {rank} got wrong sums"
    );
    for (len, is_own) in [(small.len(), false), (large.len(), true)] {
        let choice = peer.route(Operation::AllReduce, DataType::F32, len, is_own);
        println!("Rank {rank}: {len} elements went by {choice}");
    }

    // The expert on rank e gets e + 1 tokens from each rank. The counts stay on the GPU.
    let counts = Vec::from_iter(1..=size as u32);
    let tokens = Vec::from_iter((0..total as usize * WIDTH).map(|at| (rank + size * at) as f32));
    let (src, counts) = (stream.clone_htod(&tokens)?, stream.clone_htod(&counts)?);
    let mut inbox = stream.alloc_zeros::<f32>(size * size * WIDTH)?;
    let (mut arrived, mut back) = (stream.alloc_zeros(size)?, stream.alloc_zeros(tokens.len())?);
    peer.dispatch(&src, &counts, &mut inbox, &mut arrived, WIDTH)?;
    peer.combine(&inbox, &arrived, &mut back, WIDTH)?;
    peer.synchronize()?;
    ensure!(
        stream.clone_dtoh(&arrived)? == vec![rank as u32 + 1; size],
        "rank {rank} got wrong counts"
    );
    ensure!(
        stream.clone_dtoh(&back)? == tokens,
        "rank {rank} did not get its tokens back"
    );
    gpucomm_examples::pass(&job)
}
