//! Trains a small network on all ranks, and checks it against one rank that sees every batch whole.
//!
//! ```sh
//! gpucomm run -n 4 --simulate -- target/debug/examples/data_parallel
//! ```

use std::ops::Range;

use anyhow::{Result, ensure};
use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{GradientsParams, SgdConfig};
use burn::tensor::{Device, Int, Tensor};
use nccl::{Communicator, Job};

const STEPS: usize = 60;
const ITEMS_PER_RANK: usize = 8;
const RATE: f64 = 0.1;

#[derive(Module, Debug)]
struct Net {
    hidden: Linear,
    head: Linear,
}

impl Net {
    fn new(device: &Device) -> Self {
        Self {
            hidden: LinearConfig::new(3, 16).init(device),
            head: LinearConfig::new(16, 1).init(device),
        }
    }

    /// The mean squared error in adding three numbers, on these items of an endless data set.
    fn loss(&self, items: Range<usize>, device: &Device) -> Tensor<1> {
        let items = Tensor::<1, Int>::arange(items.start as i64..items.end as i64, device);
        let rates = Tensor::<2>::from_data([[0.7, 1.3, 2.9]], device);
        let inputs = (items.float().unsqueeze_dim(1) * rates).sin();
        let outputs = self
            .head
            .forward(self.hidden.forward(inputs.clone()).tanh());
        (outputs - inputs.sum_dim(1)).square().mean()
    }
}

fn main() -> Result<()> {
    let job = Job::from_env()?;
    let comm = Communicator::connect(&job, &job.device()?.new_stream()?)?;
    #[cfg(feature = "cuda")]
    let device = Device::cuda(job.device()?.ordinal()).autodiff();
    #[cfg(not(feature = "cuda"))]
    let device = Device::flex().autodiff();

    let untrained = gpucomm_burn::broadcast_module(&comm, Net::new(&device), 0)?;
    let batch = ITEMS_PER_RANK * comm.size();

    let (mut net, mut optimizer) = (untrained.clone(), SgdConfig::new().init());
    for step in 0..STEPS {
        let first = step * batch + comm.rank() * ITEMS_PER_RANK;
        let loss = net.loss(first..first + ITEMS_PER_RANK, &device);
        let gradients = GradientsParams::from_grads(loss.backward(), &net);
        let gradients = gpucomm_burn::average_gradients(&comm, &net, gradients)?;
        net = optimizer.step(RATE, net, gradients);

        if step % 20 == 0 {
            let loss = gpucomm_burn::all_reduce(&comm, loss.inner(), nccl::Avg)?;
            if comm.rank() == 0 {
                println!("step {step}: loss {:.4}", loss.into_scalar::<f32>());
            }
        }
    }

    let (mut alone, mut optimizer) = (untrained.clone(), SgdConfig::new().init());
    for step in 0..STEPS {
        let loss = alone.loss(step * batch..(step + 1) * batch, &device);
        let gradients = GradientsParams::from_grads(loss.backward(), &alone);
        alone = optimizer.step(RATE, alone, gradients);
    }

    let [before, after, expected] =
        [untrained, net, alone].map(|net| net.loss(0..256, &device).into_scalar::<f32>());
    ensure!(
        after < before / 10.0,
        "the loss went from {before} to {after}"
    );
    ensure!(
        (after - expected).abs() < expected / 100.0,
        "the loss is {after}, and that of one rank {expected}"
    );
    comm.barrier()?;
    comm.synchronize()?;
    if comm.rank() == 0 {
        println!("PASSED");
    }
    Ok(())
}
