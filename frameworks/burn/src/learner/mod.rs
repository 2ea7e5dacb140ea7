//! Data parallelism in burn-train's learner.

mod batches;
mod run;

use std::sync::{Arc, OnceLock};

use burn::optim::ModuleOptimizer;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::train::renderer::CliMetricsRenderer;
use burn::train::{
    Learner, LearnerModel, LearningResult, SupervisedLearningStrategy, SupervisedTraining,
    SupervisedTrainingEventProcessor, TrainLoader, TrainingComponents, TrainingStrategy,
    ValidLoader,
};
use nccl::Communicator;

use self::run::Run;
use crate::{Error, Result, broadcast_module};

const OPERATION: &str = "fit";

/// Trains `model` on all ranks with data parallelism, in place of `training.launch(learner)`.
/// Collective and blocking.
///
/// Every rank passes the same `training`, with loaders of the whole data sets. Training starts from
/// the weights of rank 0, and each rank takes its own part of the training items. A step's gradients
/// are those of all the ranks' batches together, if the loss is a mean over the items.
///
/// Rank 0 validates, reports metrics, writes checkpoints and decides on stopping early. An
/// interruption on any rank stops all at the same step, and all return the same model.
///
/// # Errors
///
/// Returns [`Error::Usage`] if the ranks' settings or checkpoints differ or the model has no autodiff, and
/// [`Error::Training`] in place of the result's `error`. It also fails as [`broadcast_module`] and
/// [`average_gradients`](crate::average_gradients) do. No checkpoint is written after a failure.
///
/// # Panics
///
/// burn panics if it cannot read the checkpoint to resume from.
///
/// # Examples
///
/// ```no_run
/// # use burn::train::{LearnerModel, SupervisedTraining, TrainLoader, ValidLoader};
/// # fn example<M: LearnerModel>(
/// #     comm: &nccl::Communicator,
/// #     model: M,
/// #     (train, valid): (TrainLoader<M>, ValidLoader<M>),
/// # ) -> gpucomm_burn::Result<()> {
/// let training = SupervisedTraining::new("artifacts", train, valid).num_epochs(10);
/// let optimizer = burn::optim::AdamConfig::new().init();
/// let model = gpucomm_burn::fit(comm, training, model, optimizer, 1e-3)?.model;
/// # Ok(()) }
/// ```
pub fn fit<M: LearnerModel>(
    comm: &Communicator,
    mut training: SupervisedTraining<M>,
    model: M,
    optimizer: ModuleOptimizer,
    scheduler: impl Into<ModuleLrScheduler>,
) -> Result<LearningResult<M>> {
    // A `Learner` takes new weights only through the host, so they are broadcast before it is made.
    let learner = Learner::new(broadcast_module(comm, model, 0)?, optimizer, scheduler);
    if comm.rank() != 0 {
        // The log file and the terminal are rank 0's.
        training = training
            .with_application_logger(None)
            .renderer(Box::new(CliMetricsRenderer::new()));
    }
    let strategy = Arc::new(DataParallel {
        comm: comm.clone(),
        error: OnceLock::new(),
    });
    let mut result = training
        .with_training_strategy(TrainingStrategy::Custom(strategy.clone()))
        .launch(learner);
    if let Some(error) = strategy.error.get() {
        return Err(error.clone());
    }

    let reason = result.error.as_ref().map(ToString::to_string);
    let reasons = gpucomm_mesh::gather_values(comm, &reason)
        .map_err(|error| Error::from_mesh(OPERATION, error))?;
    if let Some((rank, reason)) = (0..).zip(reasons).find_map(|(rank, it)| Some((rank, it?))) {
        return Err(Error::Training { rank, reason });
    }
    // The parameters are the same already, but running states have followed each rank's batches.
    result.model = broadcast_module(comm, result.model, 0)?;
    Ok(result)
}

struct DataParallel {
    comm: Communicator,
    /// burn's `TrainingError` has no variant that could carry it.
    error: OnceLock<Error>,
}

impl<M: LearnerModel> SupervisedLearningStrategy<M> for DataParallel {
    fn fit(
        &self,
        components: TrainingComponents<M>,
        learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        first_epoch: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        let mut run = Run {
            comm: &self.comm,
            components,
            learner,
        };
        if let Err(error) = run.epochs(first_epoch, &train, &valid) {
            self.error.get_or_init(|| error);
        }
        (run.learner.model(), run.components.event_processor)
    }
}
