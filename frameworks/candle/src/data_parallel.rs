//! Every rank has the whole model, and a share of each batch.

use std::path::Path;

use candle_core::Tensor;
use candle_core::backprop::GradStore;

use crate::checkpoint::{Reader, Writer};
use crate::replica::{Portion, Replica};
use crate::{Comm, Parameters, Result};

/// Averages a model's gradients over the ranks, for any of candle's optimizers.
///
/// The [crate's page](crate) has a whole training loop.
#[derive(Debug)]
pub struct DataParallel {
    replica: Replica,
}

impl DataParallel {
    /// Gives every rank the weights of rank 0. Collective and blocking.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`](crate::Error::Usage) on every rank if a variable differs between them
    /// in its name, type or shape, or is on another device. No weight has then changed. It also fails
    /// as [`Comm::broadcast`] does.
    pub fn new(comm: &Comm, parameters: impl Into<Parameters>) -> Result<Self> {
        let replica = Replica::new(comm, parameters.into())?;
        Ok(Self { replica })
    }

    /// Scales each step's gradients down so that their global norm is at most `max_norm`. All ranks
    /// must give the same. With infinity the norm is only [measured](Self::gradient_norm).
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`](crate::Error::Usage) unless it is above zero.
    pub fn set_max_norm(&mut self, max_norm: f64) -> Result<()> {
        self.replica.set_max_norm(max_norm)
    }

    /// The global norm of the last step's gradients before they were [clipped](Self::set_max_norm).
    pub fn gradient_norm(&self) -> Option<f64> {
        self.replica.norm
    }

    /// Adds the gradients of a micro-batch to those of the next [`backward`](Self::backward), with no
    /// collective. They are summed, so divide each loss by the number of micro-batches.
    ///
    /// # Errors
    ///
    /// Fails if candle's backward pass does, or if the model has gained a variable.
    pub fn accumulate(&mut self, loss: &Tensor) -> Result<()> {
        self.replica.accumulate(loss)
    }

    /// Takes the place of `loss.backward()`, and gives the averages of all ranks' gradients. Collective
    /// and blocking.
    ///
    /// A variable counts as zeros on a rank that did not use it. One that no rank used has no gradient.
    /// 16-bit gradients are summed in `f32`, and rounded once.
    ///
    /// # Errors
    ///
    /// Fails as [`accumulate`](Self::accumulate) and [`Comm::all_reduce`] do.
    pub fn backward(&mut self, loss: &Tensor) -> Result<GradStore> {
        let replica = &mut self.replica;
        let (own, mut store) = replica.backward(loss)?;
        let (averages, norm) = replica.average(own, Portion::All)?;
        for (bucket, flat) in replica.buckets.iter().zip(averages.flats) {
            let flat = flat.to_dtype(bucket.dtype)?;
            for (index, gradient) in bucket.unpack(&flat, &replica.parameters)? {
                if averages.is_used[index] {
                    store.insert(&replica.parameters[index].var, gradient);
                }
            }
        }
        (replica.accumulated, replica.norm) = (None, norm);
        Ok(store)
    }

    /// Writes the whole weights and the number `step` to a safetensors file, which replaces `path` in
    /// a single step. Collective and blocking.
    ///
    /// candle's optimizers do not show their state, so it is not saved. That of
    /// [`ShardedAdamW`](crate::ShardedAdamW) is.
    ///
    /// # Errors
    ///
    /// Fails on every rank if one has failed, if they give different steps, or if the file cannot be
    /// written. `path` then holds a whole checkpoint, if it held one before.
    pub fn save(&self, path: impl AsRef<Path>, step: usize) -> Result<()> {
        Writer::with_weights(&self.replica, step)?.commit(path.as_ref())
    }

    /// Reads the weights of a checkpoint that any number of ranks has saved, and gives its step. Every
    /// rank must see the file. Collective and blocking.
    ///
    /// # Errors
    ///
    /// Fails on every rank if one cannot read the file, or it does not fit the model. No weight has
    /// then changed.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<usize> {
        let checkpoint = Reader::open(&self.replica, path.as_ref())?;
        let weights = self.replica.agree(checkpoint.weights(&self.replica))?;
        checkpoint.restore(&mut self.replica, weights)
    }
}
