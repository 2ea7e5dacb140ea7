//! One training step with data, tensor and pipeline parallelism, on any even number of ranks.

use gpucomm_examples::dense::{self, WIDTH};
use gpucomm_mesh::{Mesh, global_norm, recv_tensor, send_tensor};
use nccl::cudarc::driver::DevicePtr;
use nccl::{Avg, Buckets, Communicator, Job, Sum};

const LAYERS: usize = 4;

fn main() -> anyhow::Result<()> {
    let job = Job::from_env()?;
    let stream = job.device()?.new_stream()?;
    let world = Communicator::connect(&job, &stream)?;
    let stages = if job.size().is_multiple_of(4) { 2 } else { 1 };
    let shape = [
        ("data", None),
        ("pipeline", Some(stages)),
        ("tensor", Some(2)),
    ];
    let mesh = Mesh::new(&world, &shape)?;
    let (data, pipeline, tensor) = (
        mesh.comm("data")?,
        mesh.comm("pipeline")?,
        mesh.comm("tensor")?,
    );
    let (previous, next) = mesh.neighbours("pipeline")?;

    // This rank has half of the columns of each layer of its stage.
    let own_layers = LAYERS / stages * pipeline.rank()..LAYERS / stages * (pipeline.rank() + 1);
    let half = |all: &[f32]| all[tensor.rank() * all.len() / 2..][..all.len() / 2].to_vec();
    let layers = Vec::from_iter(own_layers.clone().map(|it| half(&dense::weights(it))));
    let mut buckets = Buckets::new(data, &vec![WIDTH * WIDTH / 2; layers.len()], Avg)?;

    let mut values = match previous {
        Some(peer) => recv_tensor(pipeline, peer)?.0,
        None => stream.clone_htod(&dense::sample(data.rank()))?,
    };
    let mut inputs = Vec::new();
    for layer in &layers {
        let input = half(&read(&world, &values)?);
        stream.memcpy_htod(&dense::forward(layer, &input), &mut values)?;
        tensor.all_reduce_in_place(&mut values, Sum)?;
        inputs.push(input);
    }
    // At the last stage, the output is its own gradient.
    if let Some(peer) = next {
        send_tensor(pipeline, &values, &[WIDTH], peer)?;
        values = recv_tensor(pipeline, peer)?.0;
    }
    for (index, (layer, input)) in layers.iter().zip(&inputs).rev().enumerate() {
        let (of_layer, of_input) = dense::backward(layer, input, &read(&world, &values)?);
        tensor.all_gather(&stream.clone_htod(&of_input)?, &mut values)?;
        buckets.pack(index, &stream.clone_htod(&of_layer)?)?;
    }
    if let Some(peer) = previous {
        send_tensor(pipeline, &values, &[WIDTH], peer)?;
    }
    buckets.finish()?;
    let gradients = (0..layers.len()).rev().map(|index| buckets.tensor(index));
    let gradients: Vec<_> = gradients.collect::<Result<_, _>>()?;
    let norm = global_norm(&mesh.flatten(&["pipeline", "tensor"])?, &gradients, &[])?;

    let right = dense::gradients(
        &Vec::from_iter((0..LAYERS).map(dense::weights)),
        data.size(),
    );
    for (gradient, right) in gradients.iter().zip(&right[own_layers]) {
        dense::expect_close(&read(&world, gradient)?, &half(right))?;
    }
    let squares: f32 = right.concat().iter().map(|it| it * it).sum();
    dense::expect_close(&[norm as f32], &[squares.sqrt()])?;
    println!("Rank {}: the gradients have the norm {norm:.4}", job.rank());
    gpucomm_examples::pass(&job)
}

fn read(comm: &Communicator, values: &impl DevicePtr<f32>) -> nccl::Result<Vec<f32>> {
    comm.synchronize()?;
    Ok(comm.stream().clone_dtoh(values)?)
}
