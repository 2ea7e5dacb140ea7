//! Training with each layer's weights sharded over the ranks, and gathered one layer ahead.

use gpucomm_examples::dense;
use gpucomm_mesh::Sharded;
use nccl::cudarc::driver::CudaSlice;
use nccl::{Avg, Communicator, Job, Work};

const LAYERS: usize = 3;
const STEPS: usize = 5;
const RATE: f32 = 0.1;

fn main() -> anyhow::Result<()> {
    let job = Job::from_env()?;
    let stream = job.device()?.new_stream()?;
    let comm = Communicator::connect(&job, &stream)?;
    let shard = |layer| {
        anyhow::Ok(Sharded::new(
            &comm,
            &stream.clone_htod(&dense::weights(layer))?,
        )?)
    };
    let mut layers: Vec<_> = (0..LAYERS).map(shard).collect::<Result<_, _>>()?;
    // A framework would `join` the work on its stream. These layers are computed on the host.
    let read = |work: Work<CudaSlice<f32>>| anyhow::Ok(stream.clone_dtoh(&work.wait()?)?);

    for _ in 0..STEPS {
        let (mut values, mut inputs) = (dense::sample(comm.rank()), Vec::new());
        let mut sums = Vec::new();
        let mut order = (0..LAYERS).chain((0..LAYERS).rev());
        let mut prefetch = || order.next().map(|at| layers[at].all_gather()).transpose();
        let mut coming = prefetch()?;
        for turn in 0..2 * LAYERS {
            let gathered = std::mem::replace(&mut coming, prefetch()?);
            let weights = read(gathered.expect("each turn has a layer"))?;
            if turn < LAYERS {
                let output = dense::forward(&weights, &values);
                inputs.push(std::mem::replace(&mut values, output));
            } else {
                let at = 2 * LAYERS - 1 - turn;
                let (gradient, of_input) = dense::backward(&weights, &inputs[at], &values);
                values = of_input;
                sums.push(layers[at].reduce_scatter(&stream.clone_htod(&gradient)?, Avg)?);
            }
        }
        for (layer, sum) in layers.iter_mut().rev().zip(sums) {
            let (gradient, mut own) = (read(sum)?, stream.clone_dtoh(&layer.shard())?);
            dense::add(&mut own, &gradient, -RATE);
            stream.memcpy_htod(&own, &mut layer.shard_mut()?)?;
        }
    }

    let mut right = Vec::from_iter((0..LAYERS).map(dense::weights));
    for _ in 0..STEPS {
        let gradients = dense::gradients(&right, comm.size());
        (right.iter_mut().zip(&gradients)).for_each(|(it, by)| dense::add(it, by, -RATE));
    }
    for (layer, right) in layers.iter().zip(&right) {
        if let Some(checkpoint) = layer.gather(0)? {
            dense::expect_close(&checkpoint, right)?;
        }
    }
    println!(
        "Rank {}: kept the elements {:?} of each layer",
        job.rank(),
        layers[0].range()
    );
    gpucomm_examples::pass(&job)
}
