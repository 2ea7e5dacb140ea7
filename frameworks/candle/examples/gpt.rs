//! Trains a small GPT with data parallelism, with sharding, or on a mesh with tensor parallelism.
//!
//! It leaves its losses in the folder, where `compare/pytorch.py` holds them against PyTorch's.
#![forbid(unsafe_code)]

mod common;

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use candle_nn::{AdamW, Optimizer};
use clap::Parser;
use gpucomm_candle::{Comm, DataParallel, Job, Mesh, ShardedAdamW, TensorParallel};

use common::gpt::Gpt;
use common::task::{MAX_NORM, Task, adamw, mean_loss};

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    task: Task,
    /// Divide the optimizer's state among the ranks.
    #[arg(long)]
    sharded: bool,
    /// The ranks that share one copy of the model.
    #[arg(long, default_value_t = 1)]
    tensor: usize,
}

fn main() -> Result<()> {
    let Arguments {
        task,
        sharded,
        tensor,
    } = Arguments::parse();
    let job = Job::from_env()?;
    let device = common::device(&job)?;
    let world = Comm::connect(&job, &device)?;
    let mesh = Mesh::new(
        world.communicator(),
        &[("data", None), ("tensor", Some(tensor))],
    )?;
    let data = Comm::new(mesh.comm("data")?, &device)?;
    let mut parallel = TensorParallel::new(&Comm::new(mesh.comm("tensor")?, &device)?)?;

    let config = task.prepare(&job)?;
    let tensors = config.load(&mut parallel, &task.folder)?;
    let model = Gpt::new(config, &parallel, tensors)?;
    let train = |step: &mut dyn FnMut(&Tensor) -> Result<()>| {
        let mut losses = Vec::new();
        for batch in task.batches(&data)? {
            let loss = model.loss(&batch)?;
            step(&loss)?;
            losses.push(mean_loss(&data, &loss)?);
        }
        anyhow::Ok(losses)
    };

    let losses = if sharded {
        let mut optimizer = ShardedAdamW::new(&data, &parallel, adamw())?;
        optimizer.set_max_norm(MAX_NORM)?;
        let weights: usize = parallel.all_vars().iter().map(|it| it.elem_count()).sum();
        let share = optimizer.state_bytes() as f64 / (2 * weights * size_of::<f32>()) as f64;
        if job.rank() == 0 {
            println!("Each rank keeps {share:.3} of the state that candle's AdamW would.");
        }
        train(&mut |loss| Ok(optimizer.backward_step(loss)?))?
    } else {
        let mut gradients = DataParallel::new(&data, &parallel)?;
        gradients.set_max_norm(MAX_NORM)?;
        let mut optimizer = AdamW::new(parallel.all_vars(), adamw())?;
        train(&mut |loss| Ok(optimizer.step(&gradients.backward(loss)?)?))?
    };

    let (first, last) = losses
        .first()
        .zip(losses.last())
        .context("there are no batches")?;
    ensure!(last < first, "the loss went from {first} to {last}");
    if job.rank() == 0 {
        let way = if sharded { "sharded" } else { "data" };
        let name = format!("{way}-{}-tensor-{tensor}", data.size());
        let path = task.folder.join(format!("losses-{name}.json"));
        std::fs::write(path, serde_json::to_vec(&losses)?)?;
        println!(
            "{name}: the loss fell from {first:.4} to {last:.4} in {} steps.",
            losses.len()
        );
    }
    common::pass(&job)
}
