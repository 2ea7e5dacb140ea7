//! Trains a small network with data parallelism, and checks it against one rank on the whole batch.
#![forbid(unsafe_code)]

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, linear, loss::mse};
use gpucomm_candle::{Comm, DataParallel, Job, Sampler};

const STEPS: usize = 50;
const BATCH: usize = 32;

fn main() -> Result<()> {
    let job = Job::from_env()?;
    let device = Device::cuda_if_available(job.device()?.ordinal())?;
    let comm = Comm::connect(&job, &device)?;
    let rows_per_step = BATCH * comm.size();

    let variables = VarMap::new();
    let model = network(&variables, &device)?;
    let mut parallel = DataParallel::new(&comm, &variables)?;
    let first_weights = copy(&variables)?;
    let mut optimizer = AdamW::new_lr(variables.all_vars(), 1e-2)?;
    for rows in Sampler::new(&comm, STEPS * rows_per_step, BATCH)?.in_order() {
        optimizer.step(&parallel.backward(&loss(&model, rows, &device)?)?)?;
    }

    let alone = network(&first_weights, &device)?;
    let score = |model| anyhow::Ok(loss(model, 0..1000, &device)?.to_scalar::<f32>()?);
    let before = score(&alone)?;
    let mut optimizer = AdamW::new_lr(first_weights.all_vars(), 1e-2)?;
    for step in 0..STEPS {
        let rows = step * rows_per_step..(step + 1) * rows_per_step;
        optimizer.backward_step(&loss(&alone, rows, &device)?)?;
    }

    let (after, expected) = (score(&model)?, score(&alone)?);
    ensure!(
        after < before / 2.0,
        "the loss went from {before} to {after}"
    );
    ensure!(
        (after / expected - 1.0).abs() < 1e-3,
        "the loss is {after}, but {expected} on one rank"
    );
    job.barrier()?;
    if job.rank() == 0 {
        println!("The loss fell from {before:.4} to {after:.4}, as it does on one rank.\nPASSED");
    }
    Ok(())
}

fn network(variables: &VarMap, device: &Device) -> Result<impl Module + use<>> {
    let builder = VarBuilder::from_varmap(variables, DType::F32, device);
    let first = linear(8, 64, builder.pp("first"))?;
    let second = linear(64, 4, builder.pp("second"))?;
    Ok(move |input: &Tensor| input.apply(&first)?.tanh()?.apply(&second))
}

/// The error on some rows of a made-up data set.
fn loss(
    model: &impl Module,
    rows: impl IntoIterator<Item = usize>,
    device: &Device,
) -> Result<Tensor> {
    let row =
        |row: usize| (0..8).map(move |at| (((row * 8 + at) as f64).powi(2) * 0.618).sin() as f32);
    let inputs = Tensor::from_iter(rows.into_iter().flat_map(row), device)?.reshape(((), 8))?;
    let targets = (inputs.narrow(1, 0, 4)? - inputs.narrow(1, 4, 4)?)?.tanh()?;
    Ok(mse(&model.forward(&inputs)?, &targets)?)
}

fn copy(variables: &VarMap) -> Result<VarMap> {
    let copy = VarMap::new();
    for (name, var) in variables.data().lock().unwrap().iter() {
        let var = candle_core::Var::from_tensor(&var.detach())?;
        copy.data().lock().unwrap().insert(name.clone(), var);
    }
    Ok(copy)
}
