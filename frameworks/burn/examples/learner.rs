//! Fits a line with burn-train's learner on all ranks. Each rank's items lie in a narrow range, and the
//! example checks that every rank ends with the line that fits all of them best.
//!
//! ```sh
//! gpucomm run -n 4 --simulate -- target/debug/examples/learner DIRECTORY
//! ```

use anyhow::{Context, Result, ensure};
use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::optim::SgdConfig;
use burn::tensor::{Device, Tensor};
use burn::train::metric::LossMetric;
use burn::train::{InferenceStep, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep};
use nccl::{Communicator, Job};

const ITEMS: usize = 64;

#[derive(Module, Debug)]
struct Line {
    linear: Linear,
}

impl InferenceStep for Line {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, x: Tensor<2>) -> RegressionOutput {
        let (found, wanted) = (self.linear.forward(x.clone()), x.square());
        let loss = (found.clone() - wanted.clone()).square().mean();
        RegressionOutput::new(loss, found, wanted)
    }
}

impl TrainStep for Line {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, x: Tensor<2>) -> TrainOutput<RegressionOutput> {
        let output = InferenceStep::step(self, x);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

struct Column;

impl Batcher<f32, Tensor<2>> for Column {
    fn batch(&self, items: Vec<f32>, device: &Device) -> Tensor<2> {
        Tensor::<1>::from_data(items.as_slice(), device).unsqueeze_dim(1)
    }
}

fn main() -> Result<()> {
    let directory = std::env::args_os().nth(1);
    let directory = directory.context("name a directory for the logs and checkpoints")?;
    let job = Job::from_env()?;
    let comm = Communicator::connect(&job, &job.device()?.new_stream()?)?;
    #[cfg(feature = "cuda")]
    let device = Device::cuda(job.device()?.ordinal()).autodiff();
    #[cfg(not(feature = "cuda"))]
    let device = Device::flex().autodiff();

    let points = (0..ITEMS).map(|index| (2 * index + 1) as f32 / ITEMS as f32 - 1.0);
    let loader = || {
        let items = InMemDataset::new(points.clone().collect());
        DataLoaderBuilder::new(Column)
            .batch_size(ITEMS)
            .build(items)
    };
    let training = SupervisedTraining::new(directory, loader(), loader())
        .metrics((LossMetric::new(),))
        .with_default_checkpointers()
        .num_epochs(12);
    let linear = LinearConfig::new(1, 1).init(&device);
    let optimizer = SgdConfig::new().init();
    let line = gpucomm_burn::fit(&comm, training, Line { linear }, optimizer, 0.75)?.model;

    // The points are symmetric about 0, so the best line through their squares is level.
    let height = points.map(|x| x * x).sum::<f32>() / ITEMS as f32;
    let ends = line
        .linear
        .forward(Column.batch(vec![-1.0, 1.0], &device.inner()));
    let error = (ends - height).abs().max();
    let error = gpucomm_burn::all_reduce(&comm, error, nccl::Sum)?.into_scalar::<f32>();
    ensure!(
        error < 0.01 * comm.size() as f32,
        "the ranks' lines are {error} from the best one in all"
    );
    if comm.rank() == 0 {
        println!("PASSED");
    }
    Ok(())
}
