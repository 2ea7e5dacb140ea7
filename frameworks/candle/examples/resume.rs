//! The last rank dies in mid-training, and the others go on from the last checkpoint.
//!
//! Run it on 2 to 4 ranks, with `gpucomm run --keep-going`.
#![forbid(unsafe_code)]

mod common;

use anyhow::{Result, ensure};
use clap::Parser;
use gpucomm_candle::{Comm, Error, Job, Mesh, ShardedAdamW, TensorParallel};

use common::gpt::Gpt;
use common::task::{Task, adamw, mean_loss};

const STEPS_BETWEEN_CHECKPOINTS: usize = 10;
const FATAL_STEP: usize = 25;

fn main() -> Result<()> {
    let task = Task::parse();
    let job = Job::from_env()?;
    ensure!(job.size() > 1, "run this on at least two ranks");

    let mut losses = Vec::new();
    let Err(error) = train(&job, &task, &mut losses) else {
        anyhow::bail!("no rank died; give a folder with more than {FATAL_STEP} steps");
    };
    if error.downcast_ref().and_then(Error::culprit) != Some(job.size() - 1) {
        return Err(error);
    }
    println!("Rank {} at step {}: {error}", job.rank(), losses.len());

    let (job, before) = (job.survivors()?, losses.clone());
    train(&job, &task, &mut losses)?;
    let saved = FATAL_STEP / STEPS_BETWEEN_CHECKPOINTS * STEPS_BETWEEN_CHECKPOINTS;
    for (step, (old, new)) in before.iter().zip(&losses).enumerate().skip(saved) {
        ensure!(
            (new / old - 1.0).abs() < 1e-3,
            "step {step} had the loss {old}, and now {new}"
        );
    }
    let (resumed, last) = (losses[saved], losses[losses.len() - 1]);
    ensure!(last < resumed, "the loss went from {resumed} to {last}");
    if job.rank() == 0 {
        println!(
            "On {} ranks the loss fell on from {resumed:.4} to {last:.4}.",
            job.size()
        );
    }
    common::pass(&job)
}

/// Begins anew if there are no `losses` yet, and otherwise at the checkpoint.
fn train(job: &Job, task: &Task, losses: &mut Vec<f32>) -> Result<()> {
    let device = common::device(job)?;
    let comm = Comm::connect(job, &device)?;
    let mesh = Mesh::new(comm.communicator(), &[("data", None), ("tensor", Some(1))])?;
    let mut parallel = TensorParallel::new(&Comm::new(mesh.comm("tensor")?, &device)?)?;
    let config = task.prepare(job)?;
    let tensors = config.load(&mut parallel, &task.folder)?;
    let model = Gpt::new(config, &parallel, tensors)?;

    let mut optimizer = ShardedAdamW::new(&comm, &parallel, adamw())?;
    let (checkpoint, is_first_try) = (
        task.folder.join("checkpoint.safetensors"),
        losses.is_empty(),
    );
    if !is_first_try {
        losses.truncate(optimizer.load(&checkpoint)?);
    }
    for batch in task.batches(&comm)?.into_iter().skip(losses.len()) {
        if is_first_try && losses.len() == FATAL_STEP && job.rank() == job.size() - 1 {
            std::process::abort();
        }
        let loss = model.loss(&batch)?;
        optimizer.backward_step(&loss)?;
        losses.push(mean_loss(&comm, &loss)?);
        if losses.len().is_multiple_of(STEPS_BETWEEN_CHECKPOINTS) {
            optimizer.save(&checkpoint, losses.len())?;
        }
    }
    Ok(())
}
