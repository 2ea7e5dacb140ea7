//! Times training steps of the examples' GPT, with each way to average its gradients in turn.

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
use common::task::{Task, adamw};
use hooks::Hooks;

const ROUNDS: usize = 7;
const STEPS: usize = 10;

const CONTENDERS: [&str; 5] = [
    "no communication",
    "a cudarc all-reduce for each gradient",
    "DataParallel",
    "ShardedAdamW",
    "buckets during the backward pass",
];

fn main() -> Result<()> {
    let task = Task::parse();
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
    let hooks = Hooks::new(&comm, &config, tensors)?;
    let mut gradients = DataParallel::new(&comm, &parallel)?;
    let mut sharded = ShardedAdamW::new(&comm, &parallel, adamw())?;
    let mut optimizer = AdamW::new(variables.clone(), adamw())?;
    let mut step = |contender, batch: &Tensor| {
        let store = match contender {
            0 => model.loss(batch)?.backward()?,
            1 => average_each(&plain, &variables, model.loss(batch)?.backward()?)?,
            2 => gradients.backward(&model.loss(batch)?)?,
            3 => return Ok(sharded.backward_step(&model.loss(batch)?)?),
            _ => hooks.backward(&model, batch)?,
        };
        anyhow::Ok(optimizer.step(&store)?)
    };

    let mut seconds = CONTENDERS.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for (contender, seconds) in seconds.iter_mut().enumerate() {
            batches
                .iter()
                .take(2)
                .try_for_each(|it| step(contender, it))?;
            comm.synchronize()?;
            job.barrier()?;
            let start = Instant::now();
            (batches.iter().cycle().take(STEPS)).try_for_each(|it| step(contender, it))?;
            comm.synchronize()?;
            job.barrier()?;
            seconds.push(start.elapsed().as_secs_f64() / STEPS as f64);
        }
    }
    if job.rank() == 0 {
        let medians =
            seconds.map(|mut all| *all.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1);
        for (name, median) in CONTENDERS.iter().zip(medians) {
            let (speed, added) = (median.recip(), 1e3 * (median - medians[0]));
            println!(
                "{} ranks, {name}: {speed:.1} steps a second, {added:+.2} ms",
                job.size()
            );
        }
    }
    Ok(())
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
