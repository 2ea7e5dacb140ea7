use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs, io};

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataloader::{DataLoader, DataLoaderBuilder};
use burn::data::dataset::{Dataset, DatasetError};
use burn::module::Module;
use burn::nn::{BatchNorm, BatchNormConfig};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{GradientsAccumulator, GradientsParams, ModuleOptimizer, SgdConfig};
use burn::tensor::{Device, Tensor};
use burn::train::metric::LossMetric;
use burn::train::metric::store::{Aggregate, Direction, Split};
use burn::train::{
    InferenceStep, Interrupter, MetricEarlyStoppingStrategy, RegressionOutput, StoppingCondition,
    SupervisedTraining, TrainOutput, TrainStep,
};
use gpucomm_burn::{Error, broadcast_module, fit};
use gpucomm_testing::Simulation;
use nccl::{Communicator, Job};
use tempfile::TempDir;

use crate::failures::TOLD;
use crate::support::{
    Net, assert_close, assert_refused, assert_usable, connect, device, to_vec, values,
};

const RATE: f64 = 0.05;
const DIRECTORY: &str = "LEARNER_TEST_DIRECTORY";

/// `norm` has no effect on the loss. Its running state follows the items that this rank has seen.
#[derive(Module, Debug)]
struct Model {
    net: Net,
    norm: BatchNorm,
}

impl Model {
    fn new(seed: usize) -> Self {
        Self {
            net: Net::new(seed),
            norm: BatchNormConfig::new(1).init(&device()),
        }
    }
}

impl InferenceStep for Model {
    type Input = Vec<usize>;
    type Output = RegressionOutput;

    fn step(&self, items: Vec<usize>) -> RegressionOutput {
        let first = Tensor::<2>::full([items.len(), 1], items[0] as f32, &self.devices()[0]);
        self.norm.forward(first.clone().repeat_dim(0, 2));
        RegressionOutput::new(self.net.loss(items), first.clone(), first)
    }
}

impl TrainStep for Model {
    type Input = Vec<usize>;
    type Output = RegressionOutput;

    fn step(&self, items: Vec<usize>) -> TrainOutput<RegressionOutput> {
        let output = InferenceStep::step(self, items);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

/// The numbers below `len`. It calls `on_read` with each.
struct Numbers<F> {
    len: usize,
    on_read: F,
}

impl<F: Fn(usize) -> io::Result<()> + Send + Sync> Dataset<usize> for Numbers<F> {
    fn get(&self, index: usize) -> Result<usize, DatasetError> {
        (self.on_read)(index).map_err(DatasetError::new)?;
        Ok(index)
    }

    fn len(&self) -> usize {
        self.len
    }
}

struct Unchanged;

impl Batcher<usize, Vec<usize>> for Unchanged {
    fn batch(&self, items: Vec<usize>, _: &Device) -> Vec<usize> {
        items
    }
}

type Loader = Arc<dyn DataLoader<Vec<usize>>>;

fn pairs() -> DataLoaderBuilder<usize, Vec<usize>> {
    DataLoaderBuilder::new(Unchanged).batch_size(2)
}

fn numbers(len: usize) -> impl Dataset<usize> {
    let on_read = |_| Ok(());
    Numbers { len, on_read }
}

fn training(directory: &Path, train: Loader) -> SupervisedTraining<Model> {
    SupervisedTraining::new(directory, train, pairs().build(numbers(5)))
        .metrics((LossMetric::new(),))
}

fn optimizer() -> ModuleOptimizer {
    let momentum = Some(MomentumConfig::new());
    SgdConfig::new().with_momentum(momentum).init()
}

/// The weights of one rank after these steps. A step sums the gradients of its batches.
fn alone(steps: &[&[&[usize]]]) -> Vec<f32> {
    let (mut net, mut optimizer) = (Net::new(0), optimizer());
    for batches in steps {
        let mut sum = GradientsAccumulator::new();
        for batch in *batches {
            let gradients = net.loss(batch.to_vec()).backward();
            sum.accumulate(&net, GradientsParams::from_grads(gradients, &net));
        }
        net = optimizer.step(RATE, net, sum.grads());
    }
    values(&net)
}

/// Runs ranks that share one directory.
fn run_in(
    directory: &Option<TempDir>,
    simulation: Simulation,
    rank: impl FnOnce(&Job, &Communicator, &Path) -> anyhow::Result<()>,
) {
    let path = directory.as_ref().map_or(Path::new(""), TempDir::path);
    simulation.env(DIRECTORY, path).run(|job| {
        let directory = PathBuf::from(env::var(DIRECTORY)?);
        rank(job, &connect(job)?, &directory)
    });
}

/// A rank runs the test again and ends in the middle of it, so it must make no directory of its own.
fn directory() -> Option<TempDir> {
    let is_rank = env::var_os(DIRECTORY).is_some();
    (!is_rank).then(|| TempDir::new().unwrap())
}

fn run(ranks: usize, rank: impl FnOnce(&Job, &Communicator, &Path) -> anyhow::Result<()>) {
    run_in(&directory(), Simulation::new(ranks), rank);
}

#[test]
fn ranks_with_uneven_parts_train_as_one_rank_does() {
    run(3, |job, comm, directory| {
        let training = training(directory, pairs().build(numbers(7))).num_epochs(2);
        let model = Model::new(job.rank());
        let result = fit(comm, training.summary(), model, optimizer(), RATE)?;
        // The parts are 0..3, 3..5 and 5..7, so only rank 0 has a second batch.
        let (first, second): (&[usize], &[usize]) = (&[0, 1, 3, 4, 5, 6], &[2]);
        let expected = alone(&[&[first], &[second], &[first], &[second]]);
        assert_close(&values(&result.model.net), &expected);
        assert_eq!(result.interrupted, None);

        let own = values(&result.model);
        assert_ne!(to_vec(result.model.norm.running_mean.value()), [0.0]);
        assert_eq!(values(&broadcast_module(comm, result.model, 2)?), own);
        if job.rank() == 0 {
            // A line for each of the three batches of the whole set, and one for their mean.
            let log = fs::read_to_string(directory.join("valid/epoch-2/Loss.log"))?;
            assert_eq!(log.lines().count(), 4, "{log}");
        }
        Ok(())
    });
}

#[test]
fn batches_are_accumulated_and_the_last_ones_are_not_lost() {
    run(2, |job, comm, directory| {
        let training = training(directory, pairs().build(numbers(11))).grads_accumulation(2);
        let result = fit(comm, training, Model::new(job.rank()), optimizer(), RATE)?;
        let expected = alone(&[&[&[0, 1, 6, 7], &[2, 3, 8, 9]], &[&[4, 5, 10]]]);
        assert_close(&values(&result.model.net), &expected);
        Ok(())
    });
}

#[test]
fn a_rank_may_have_no_items_and_a_loader_may_have_threads() {
    run(3, |job, comm, directory| {
        let loader = pairs().num_workers(2).shuffle(7).build(numbers(2));
        let training = training(directory, loader).num_epochs(2);
        let result = fit(comm, training, Model::new(job.rank()), optimizer(), RATE)?;
        let expected = alone(&[&[&[0, 1]], &[&[0, 1]]]);
        assert_close(&values(&result.model.net), &expected);
        Ok(())
    });
}

#[test]
fn a_checkpoint_resumes_on_another_number_of_ranks() {
    let directory = directory();
    let training = |directory: &Path| {
        training(directory, pairs().build(numbers(4))).with_default_checkpointers()
    };
    run_in(&directory, Simulation::new(2), |job, comm, directory| {
        let model = Model::new(job.rank());
        fit(comm, training(directory), model, optimizer(), RATE)?;
        Ok(())
    });
    run_in(&directory, Simulation::new(4), |job, comm, directory| {
        let training = training(directory).checkpoint(1).num_epochs(2);
        let result = fit(
            comm,
            training,
            Model::new(9 + job.rank()),
            optimizer(),
            RATE,
        )?;
        let expected = alone(&[&[&[0, 1, 2, 3]], &[&[0, 1, 2, 3]]]);
        assert_close(&values(&result.model.net), &expected);
        Ok(())
    });
}

#[test]
fn checkpoints_of_different_runs_are_refused() {
    run(2, |job, comm, directory| {
        let directory = directory.join(job.rank().to_string());
        let training =
            || training(&directory, pairs().build(numbers(4))).with_default_checkpointers();
        let single = comm
            .split(Some(job.rank()), 0, &nccl::Config::default())?
            .unwrap();
        fit(&single, training(), Model::new(0), optimizer(), RATE)?;

        let resumed = training().checkpoint(1).num_epochs(2);
        let outcome = fit(comm, resumed, Model::new(0), optimizer(), RATE).map(drop);
        assert_refused(comm, outcome, "rank 1 has a checkpoint of the run");
        Ok(())
    });
}

#[test]
fn all_ranks_stop_early_together() {
    run(2, |job, comm, directory| {
        // The loss falls, so by this rule the second epoch is no improvement.
        let rule = MetricEarlyStoppingStrategy::new(
            &LossMetric::new(),
            Aggregate::Mean,
            Direction::Highest,
            Split::Valid,
            StoppingCondition::NoImprovementSince { n_epochs: 1 },
        );
        let training = training(directory, pairs().build(numbers(4)));
        let training = training.num_epochs(9).early_stopping(rule);
        let result = fit(comm, training, Model::new(job.rank()), optimizer(), RATE)?;
        let expected = alone(&[&[&[0, 1, 2, 3]], &[&[0, 1, 2, 3]]]);
        assert_close(&values(&result.model.net), &expected);
        Ok(())
    });
}

#[test]
fn an_interruption_of_one_rank_stops_all_at_the_same_step() {
    run(2, |job, comm, directory| {
        let interrupter = Interrupter::new();
        let handle = interrupter.clone();
        let on_read = move |index| {
            if index == 6 {
                handle.stop(Some("enough"));
            }
            Ok(())
        };
        let training = training(directory, pairs().build(Numbers { len: 8, on_read }));
        let training = training.with_interrupter(interrupter);
        let result = fit(comm, training, Model::new(job.rank()), optimizer(), RATE)?;
        assert_close(&values(&result.model.net), &alone(&[&[&[0, 1, 4, 5]]]));
        let reason = ["another rank was interrupted", "enough"][job.rank()];
        assert_eq!(result.interrupted.unwrap().reason.unwrap(), reason);
        Ok(())
    });
}

fn checkpoints(directory: &Path) -> io::Result<Vec<String>> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().display().to_string());
    let names = fs::read_dir(directory.join("checkpoint"))?.map(name);
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

#[test]
fn an_error_in_the_data_of_one_rank_reaches_all() {
    run(2, |_, comm, directory| {
        let on_read = |index| match index {
            7 => Err(io::Error::other("item 7 is damaged")),
            _ => Ok(()),
        };
        let training = training(directory, pairs().build(Numbers { len: 8, on_read }));
        let training = training.with_default_checkpointers();
        let outcome = fit(comm, training, Model::new(0), optimizer(), RATE);
        let error = outcome.map(drop).unwrap_err();
        assert!(matches!(error, Error::Training { rank: 1, .. }), "{error}");
        assert!(error.to_string().contains("item 7 is damaged"), "{error}");
        assert!(checkpoints(directory)?.is_empty());
        assert_usable(comm);
        Ok(())
    });
}

#[test]
fn a_checkpoint_that_cannot_be_written_is_an_error_on_all_ranks() {
    run(2, |_, comm, directory| {
        fs::create_dir_all(directory.join("checkpoint/model-1.bpk"))?;
        let training = training(directory, pairs().build(numbers(4))).with_default_checkpointers();
        let outcome = fit(comm, training, Model::new(0), optimizer(), RATE);
        let error = outcome.map(drop).unwrap_err();
        assert!(matches!(error, Error::Training { rank: 0, .. }), "{error}");
        Ok(())
    });
}

#[test]
fn a_death_is_an_error_and_leaves_the_last_good_checkpoint() {
    // The first epoch ends with the 12th all-reduce, and the 16th has the gradients of the second.
    let simulation = Simulation::new(2)
        .env("GPUCOMM_SIM_FAULT", "ncclAllReduce#16@1=kill")
        .expect_failure(TOLD);
    run_in(&directory(), simulation, |_, comm, directory| {
        let training = training(directory, pairs().build(numbers(4))).num_epochs(3);
        let training = training.with_default_checkpointers();
        let outcome = fit(comm, training, Model::new(0), optimizer(), RATE);
        assert_eq!(outcome.map(drop).unwrap_err().culprit(), Some(1));
        let expected = ["model-1.bpk", "optim-1.bpk", "scheduler-1.bpk"];
        assert_eq!(checkpoints(directory)?, expected);
        println!("{TOLD}");
        Ok(())
    });
}

#[test]
fn settings_that_differ_or_cannot_work_are_refused() {
    run(2, |job, comm, directory| {
        let fit = |len, epochs, model| {
            let training = training(directory, pairs().build(numbers(len))).num_epochs(epochs);
            fit(comm, training, model, optimizer(), RATE).map(drop)
        };
        let outcome = fit(4 + job.rank(), 1, Model::new(0));
        assert_refused(comm, outcome, "rank 1 has 5 training items");
        let outcome = fit(4, 2 + job.rank(), Model::new(0));
        assert_refused(comm, outcome, "rank 0 has 2 epochs where rank 1 has 3");
        let outcome = fit(4, 1, Model::new(0).valid());
        assert_refused(comm, outcome, "device.autodiff()");
        Ok(())
    });
}
