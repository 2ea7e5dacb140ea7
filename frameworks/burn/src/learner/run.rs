//! The epochs of one training.
//!
//! The ranks meet in [`Run::count`] before each batch, and take each decision from its answer. So they
//! make the same calls, whichever of them runs out of items or is interrupted.

use burn::module::{Module, ModuleVisitor, Param};
use burn::optim::{GradientsAccumulator, GradientsParams};
use burn::tensor::{Device, Tensor};
use burn::train::{
    EventProcessorTraining, InferenceStep, Learner, LearnerEvent, LearnerModel, TrainLoader,
    TrainStep, TrainingComponents, TrainingItem, ValidLoader,
};
use gpucomm_mesh::host;
use nccl::Communicator;

use super::OPERATION;
use super::batches::Batches;
use crate::call::Call;
use crate::{Result, average_gradients, parameters};

pub(super) struct Run<'a, M: LearnerModel> {
    pub(super) comm: &'a Communicator,
    pub(super) components: TrainingComponents<M>,
    pub(super) learner: Learner<M>,
}

/// What the ranks have for the next step.
enum Count {
    /// The number of items in all their batches. It is 0 at the end of the data.
    Items(usize),
    Interrupted,
}

impl<M: LearnerModel> Run<'_, M> {
    pub(super) fn epochs(
        &mut self,
        first: usize,
        train: &TrainLoader<M>,
        valid: &ValidLoader<M>,
    ) -> Result<()> {
        let (items, last) = (train.num_items(), self.components.num_epochs);
        let device = self.agree(first, items)?;
        // Rank 0 reports the metrics, and rounding up keeps its part from being empty.
        let bound = |rank: usize| (items * rank).div_ceil(self.comm.size());
        let (start, end) = (bound(self.comm.rank()), bound(self.comm.rank() + 1));
        let train = train.slice(start, end).to_device(&device);
        let valid = valid.to_device(&device.inner());

        for epoch in first..=last {
            if !(self.train(epoch, &train)? && self.validate(epoch, &valid)?) {
                break;
            }
            let is_converged = self.is_reporter() && self.close(epoch);
            if host::reduce(self.comm, &[u8::from(is_converged)], nccl::Max)? == [1] {
                break;
            }
        }
        Ok(())
    }

    /// Compares the ranks' settings, and returns the model's device.
    fn agree(&self, first_epoch: usize, items: usize) -> Result<Device> {
        let mut call = Call::new(OPERATION);
        call.argument(format_args!("{items} training items"))
            .argument(format_args!("{} epochs", self.components.num_epochs))
            .argument(format_args!("the first epoch {first_epoch}"))
            .argument(format_args!("an accumulation of {}", self.accumulation()));
        let parameters = parameters::describe(&mut call, self.comm, &self.learner.model());
        // Each rank has read its checkpoint itself, and a host may have kept one of another run. A
        // checkpoint brings its ids, which are drawn at random in each run.
        if let (Some(_), Some(first)) = (self.components.checkpoint, parameters.first()) {
            call.argument(format_args!("a checkpoint of the run {}", first.id));
        }
        let device = (parameters.into_iter().map(|it| it.device)).find(Device::is_autodiff);
        if device.is_none() {
            call.refuse("the model has no parameter with autodiff; make it on `device.autodiff()`");
        }
        call.agree(self.comm)?;
        Ok(device.expect("a refused call is never agreed"))
    }

    /// Trains on this rank's items. Returns whether the ranks reached the end of them.
    fn train(&mut self, epoch: usize, loader: &TrainLoader<M>) -> Result<bool> {
        self.report_training(LearnerEvent::StartSplit {
            epoch_number: epoch,
            total_items: loader.num_items(),
        });
        let mut batches = Batches::new((loader.num_items() > 0).then(|| loader.iter()));
        let (mut sum, mut summed) = (GradientsAccumulator::new(), 0);
        let mut iteration = 0;
        let is_complete = loop {
            let batch = batches.next(&self.components.interrupter);
            let total = match self.count(batch.as_ref().map_or(0, |batch| batch.items))? {
                Count::Items(0) => break true,
                Count::Items(total) => total,
                Count::Interrupted => break false,
            };
            let output = batch.map(|batch| {
                let (output, model) = (self.learner.train_step(batch.input), self.learner.model());
                // The mean over the ranks must weigh each by its items.
                let factor = (batch.items * self.comm.size()) as f64 / total as f64;
                sum.accumulate(&model, scale(&model, output.grads, factor));
                (output.item, batch.progress)
            });
            (iteration, summed) = (iteration + 1, summed + 1);
            if summed == self.accumulation() {
                self.optimize(sum.grads())?;
                summed = 0;
            }
            if let Some((output, progress)) = output {
                let rate = Some(self.learner.lr_current());
                let item = TrainingItem::new(output, progress, Some(iteration), rate);
                self.report_training(LearnerEvent::ProcessedItem(item));
            }
        };
        if is_complete && summed > 0 {
            self.optimize(sum.grads())?;
        }
        self.report_training(LearnerEvent::EndSplit(epoch));
        Ok(is_complete)
    }

    fn optimize(&mut self, gradients: GradientsParams) -> Result<()> {
        let gradients = average_gradients(self.comm, &self.learner.model(), gradients)?;
        self.learner.lr_step();
        self.learner.optimizer_step(gradients);
        Ok(())
    }

    /// Validates on rank 0. The others follow it batch by batch, so that no deadline passes however
    /// long it takes. Returns whether it reached the end.
    fn validate(&mut self, epoch: usize, loader: &ValidLoader<M>) -> Result<bool> {
        self.report_validation(LearnerEvent::StartSplit {
            epoch_number: epoch,
            total_items: loader.num_items(),
        });
        let model = self.learner.model().valid();
        let mut batches = Batches::new(self.is_reporter().then(|| loader.iter()));
        let mut iteration = 0;
        let is_complete = loop {
            let batch = batches.next(&self.components.interrupter);
            match self.count(batch.as_ref().map_or(0, |batch| batch.items))? {
                Count::Items(0) => break true,
                Count::Items(_) => iteration += 1,
                Count::Interrupted => break false,
            }
            if let Some(batch) = batch {
                let output = InferenceStep::step(&model, batch.input);
                let item = TrainingItem::new(output, batch.progress, Some(iteration), None);
                self.report_validation(LearnerEvent::ProcessedItem(item));
            }
        };
        self.report_validation(LearnerEvent::EndSplit(epoch));
        Ok(is_complete)
    }

    /// Writes the checkpoint of a finished epoch. Returns whether to stop early.
    fn close(&mut self, epoch: usize) -> bool {
        self.report_training(LearnerEvent::EndEpoch(epoch));
        let it = &mut self.components;
        // Both decisions below read this epoch's metrics.
        it.interrupter.fail_on_error(it.event_processor.flush());
        if it.interrupter.error().is_some() {
            return false;
        }
        if let Some(checkpointer) = &mut it.checkpointer {
            checkpointer.checkpoint(&self.learner, epoch, &it.event_store);
        }
        (it.early_stopping.as_mut()).is_some_and(|rule| rule.should_stop(epoch, &it.event_store))
    }

    /// Adds up the ranks' `items`, and spreads an interruption. Collective and blocking.
    fn count(&self, items: usize) -> Result<Count> {
        let interrupter = &self.components.interrupter;
        let own = [items as u64, interrupter.should_stop().into()];
        let sums = host::reduce(self.comm, &own, nccl::Sum)?;
        if sums[1] == 0 {
            return Ok(Count::Items(sums[0] as usize));
        }
        if !interrupter.should_stop() {
            interrupter.stop(Some("another rank was interrupted"));
        }
        Ok(Count::Interrupted)
    }

    fn accumulation(&self) -> usize {
        self.components.grad_accumulation.unwrap_or(1).max(1)
    }

    fn is_reporter(&self) -> bool {
        self.comm.rank() == 0
    }

    fn report_training(&mut self, event: LearnerEvent<<M as TrainStep>::Output>) {
        if self.is_reporter() {
            let outcome = self.components.event_processor.process_train(event);
            self.components.interrupter.fail_on_error(outcome);
        }
    }

    fn report_validation(&mut self, event: LearnerEvent<<M as InferenceStep>::Output>) {
        if self.is_reporter() {
            let outcome = self.components.event_processor.process_valid(event);
            self.components.interrupter.fail_on_error(outcome);
        }
    }
}

fn scale(module: &impl Module, gradients: GradientsParams, factor: f64) -> GradientsParams {
    struct Scale {
        from: GradientsParams,
        to: GradientsParams,
        factor: f64,
    }

    impl ModuleVisitor for Scale {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if let Some(gradient) = self.from.remove::<D>(param.id) {
                self.to.register(param.id, gradient * self.factor);
            }
        }
    }

    if factor == 1.0 {
        return gradients;
    }
    let (from, to) = (gradients, GradientsParams::new());
    let mut scale = Scale { from, to, factor };
    module.visit(&mut scale);
    scale.to
}
