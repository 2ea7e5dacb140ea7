//! Times training steps of the examples' GPT, with each way to average its gradients in turn.
//! As in the example `gpt`, a step ends by reading the ranks' mean loss.

#[path = "../examples/common/mod.rs"]
mod common;
mod hooks;

use std::time::Instant;

use anyhow::{Result, anyhow};
use candle_core::backprop::GradStore;
use candle_core::op::BackpropOp;
use candle_core::{CudaStorage, Storage, Tensor, Var};
use candle_nn::{AdamW, Optimizer};
use clap::Parser;
use gpucomm_candle::{Comm, DataParallel, Job, Mesh, ShardedAdamW, TensorParallel};
use nccl::cudarc::driver::{CudaSlice, CudaView};
use nccl::cudarc::nccl as plain;

use common::gpt::Gpt;
use common::task::{Task, adamw, mean_loss};
use hooks::Hooks;

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    task: Task,
    /// The turns of each contender.
    #[arg(long, default_value_t = 1001, value_parser = clap::value_parser!(u16).range(9..))]
    rounds: u16,
    /// Time only the first three contenders, which leaves time for more rounds.
    #[arg(long)]
    main: bool,
}

const CONTENDERS: [&str; 6] = [
    "no averaging",
    "a cudarc all-reduce for each gradient",
    "DataParallel",
    "no averaging, but a barrier",
    "ShardedAdamW",
    "buckets during the backward pass",
];

fn main() -> Result<()> {
    let Arguments { task, rounds, main } = Arguments::parse();
    let job = Job::from_env()?;
    let device = common::device(&job)?;
    let comm = Comm::connect(&job, &device)?;
    let mesh = Mesh::new(comm.communicator(), &[("data", None), ("tensor", Some(1))])?;
    let mut parallel = TensorParallel::new(&Comm::new(mesh.comm("tensor")?, &device)?)?;
    let config = task.prepare(&job)?;
    let tensors = config.load(&mut parallel, &task.folder)?;
    let model = Gpt::new(config, &parallel, tensors.clone())?;
    let (batches, variables) = (task.batches(&comm)?, parallel.all_vars());

    let plain = connect_plain(&job, &comm)?;
    // Each has its own communicator, so that its calls repeat as in a real job.
    let own = || Comm::connect(&job, &device);
    let hooks = Hooks::new(&own()?, &config, tensors)?;
    let meeting = own()?;
    let mut gradients = DataParallel::new(&own()?, &parallel)?;
    let mut sharded = ShardedAdamW::new(&own()?, &parallel, adamw())?;
    let mut optimizer = AdamW::new(variables.clone(), adamw())?;
    let mut step = |contender, batch: &Tensor| {
        let loss = match contender {
            5 => hooks.loss(&model, batch)?,
            _ => model.loss(batch)?,
        };
        let store = match contender {
            0 => loss.backward()?,
            1 => average_each(&plain, &variables, loss.backward()?)?,
            2 => gradients.backward(&loss)?,
            3 => {
                let store = loss.backward()?;
                meeting.communicator().barrier().map(|()| store)?
            }
            4 => return Ok(sharded.backward_step(&loss).map(|()| loss)?),
            _ => hooks.backward(&loss)?,
        };
        optimizer.step(&store)?;
        anyhow::Ok(loss)
    };

    // The host's speed drifts by more than communication costs, so single steps are compared in pairs.
    let count = if main { 3 } else { CONTENDERS.len() };
    let (mut millis, mut order) = (vec![Vec::new(); count], Vec::from_iter(0..count));
    let mut rng = fastrand::Rng::with_seed(0);
    for (round, batch) in (0..=rounds).zip(batches.iter().cycle()) {
        rng.shuffle(&mut order);
        for &contender in &order {
            let start = Instant::now();
            mean_loss(&comm, &step(contender, batch)?)?;
            millis[contender].extend((round > 0).then(|| 1e3 * start.elapsed().as_secs_f64()));
        }
        // A long run that is cut short has then still given figures.
        if job.rank() == 0 && (round == rounds || round % 250 == 125) {
            println!("After {round} rounds:");
            report(job.size(), &millis);
        }
    }
    Ok(())
}

/// Prints each contender's speed, and what it adds to the steps of the first.
fn report(ranks: usize, millis: &[Vec<f64>]) {
    for (name, own) in CONTENDERS.iter().zip(millis) {
        let speed = 1e3 / median(own.iter().copied())[1];
        let [low, added, high] = median(own.iter().zip(&millis[0]).map(|(a, b)| a - b));
        println!(
            "{ranks} ranks, {name}: {speed:.1} steps a second, {added:+.2} ms ({low:+.2} to {high:+.2})"
        );
    }
}

/// The median, between the ends of its 95% confidence interval.
fn median(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    let (middle, reach) = (values.len() / 2, values.len().isqrt());
    [middle - reach, middle, middle + reach].map(|at| values[at])
}

fn connect_plain(job: &Job, comm: &Comm) -> Result<plain::Comm> {
    let id = nccl::UniqueId::new()?.to_bytes();
    let id = job.broadcast(0, &id)?;
    let id = plain::Id::uninit(std::array::from_fn(|at| id[at] as _));
    let stream = comm.communicator().stream().clone();
    plain::Comm::from_rank(stream, job.rank(), job.size(), id).map_err(|it| anyhow!("{it:?}"))
}

fn average_each(comm: &plain::Comm, variables: &[Var], mut store: GradStore) -> Result<GradStore> {
    for variable in variables {
        if let Some(gradient) = store.remove(variable) {
            let average = write(&gradient, |dst| {
                read(&gradient, |src| {
                    let status = comm.all_reduce(src, dst, &plain::ReduceOp::Avg);
                    status.map(drop).map_err(|it| anyhow!("{it:?}"))
                })
            })?;
            store.insert(variable, average);
        }
    }
    Ok(store)
}

fn read(tensor: &Tensor, use_it: impl FnOnce(&CudaView<f32>) -> Result<()>) -> Result<()> {
    let tensor = tensor.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else {
        anyhow::bail!("the benchmark needs a GPU");
    };
    let start = layout.start_offset();
    use_it(
        &storage
            .as_cuda_slice()?
            .slice(start..start + tensor.elem_count()),
    )
}

/// A new tensor of the same shape, which `fill` writes.
fn write(like: &Tensor, fill: impl FnOnce(&mut CudaSlice<f32>) -> Result<()>) -> Result<Tensor> {
    let device = like.device().as_cuda_device()?;
    // SAFETY: any bits are a valid `f32`.
    let mut slice = unsafe { device.alloc(like.elem_count()) }?;
    fill(&mut slice)?;
    let storage = Storage::Cuda(CudaStorage::wrap_cuda_slice(slice, device.clone()));
    Ok(Tensor::from_storage(
        storage,
        like.shape(),
        BackpropOp::none(),
        false,
    ))
}
