//! Data parallelism in which each rank keeps only its share of the optimizer's state.

use std::ops::Range;
use std::path::Path;

use candle_core::Tensor;
use candle_nn::ParamsAdamW;

use crate::bucket::{Bucket, widen};
use crate::checkpoint::{Reader, Writer, number};
use crate::replica::{Portion, Replica};
use crate::{Comm, Parameters, Result};

const FIRST_MOMENT: &str = "optimizer.first_moment.";
const SECOND_MOMENT: &str = "optimizer.second_moment.";
const MASTER: &str = "optimizer.master.";
const UPDATES_KEY: &str = "gpucomm.adamw_updates";

/// AdamW with its state divided among the ranks. It takes the place of both
/// [`DataParallel`](crate::DataParallel) and the optimizer.
///
/// Each rank updates its share of the weights, and gathers the others'. A 16-bit variable is a rounded
/// copy of master weights in `f32`, which follow it if you set it.
///
/// ```no_run
/// # fn example(comm: &gpucomm_candle::Comm, loss: &candle_core::Tensor) -> gpucomm_candle::Result<()> {
/// # let variables = candle_nn::VarMap::new();
/// let mut optimizer = gpucomm_candle::ShardedAdamW::new(comm, &variables, Default::default())?;
/// optimizer.backward_step(loss)?;
/// optimizer.save("last.safetensors", 1)?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct ShardedAdamW {
    replica: Replica,
    params: ParamsAdamW,
    /// One for each bucket.
    shares: Vec<Share>,
    updates: usize,
}

/// This rank's part of a bucket's state.
#[derive(Debug)]
struct Share {
    first_moment: Tensor,
    second_moment: Tensor,
    /// Only for 16-bit variables. Wider ones are their own masters.
    master: Option<Tensor>,
}

impl Share {
    fn tensors(&self) -> impl Iterator<Item = (&'static str, &Tensor)> {
        let moments = [
            (FIRST_MOMENT, &self.first_moment),
            (SECOND_MOMENT, &self.second_moment),
        ];
        moments
            .into_iter()
            .chain(self.master.iter().map(|it| (MASTER, it)))
    }
}

impl ShardedAdamW {
    /// Gives every rank the weights of rank 0. All must give the same `params`. Collective and blocking.
    ///
    /// # Errors
    ///
    /// Fails as [`DataParallel::new`](crate::DataParallel::new) does.
    pub fn new(
        comm: &Comm,
        parameters: impl Into<Parameters>,
        params: ParamsAdamW,
    ) -> Result<Self> {
        let mut this = Self {
            replica: Replica::new(comm, parameters.into())?,
            params,
            shares: Vec::new(),
            updates: 0,
        };
        this.shares = this.make_shares(|prefix, index| {
            Ok((prefix == MASTER).then(|| this.replica.parameters[index].var.detach()))
        })?;
        Ok(this)
    }

    /// Sets the learning rate. All ranks must give the same.
    pub fn set_learning_rate(&mut self, rate: f64) {
        self.params.lr = rate;
    }

    /// As [`DataParallel::set_max_norm`](crate::DataParallel::set_max_norm).
    ///
    /// # Errors
    ///
    /// Fails as that does.
    pub fn set_max_norm(&mut self, max_norm: f64) -> Result<()> {
        self.replica.set_max_norm(max_norm)
    }

    /// The global norm of the last step's gradients before they were [clipped](Self::set_max_norm).
    pub fn gradient_norm(&self) -> Option<f64> {
        self.replica.norm
    }

    /// The memory that this rank keeps between steps, for the moments and the master weights.
    pub fn state_bytes(&self) -> usize {
        let tensors = self.shares.iter().flat_map(Share::tensors);
        (tensors.map(|(_, it)| it.elem_count() * it.dtype().size_in_bytes())).sum()
    }

    /// As [`DataParallel::accumulate`](crate::DataParallel::accumulate).
    ///
    /// # Errors
    ///
    /// Fails as that does.
    pub fn accumulate(&mut self, loss: &Tensor) -> Result<()> {
        self.replica.accumulate(loss)
    }

    /// Averages the gradients of `loss` over the ranks, and updates the variables that any rank used.
    /// Collective and blocking.
    ///
    /// # Errors
    ///
    /// Fails as [`DataParallel::backward`](crate::DataParallel::backward) does. If a peer fails, neither
    /// the weights nor the state have changed.
    pub fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        let replica = &self.replica;
        let (averages, norm) = replica.average(replica.backward(loss)?.0, Portion::Share)?;
        let mut updated = Vec::new();
        for (at, gradient) in averages.flats.into_iter().enumerate() {
            updated.push(self.update(at, &gradient, &averages.is_used)?);
        }
        let (shares, weights): (_, Vec<_>) = updated.into_iter().unzip();
        let gather = |own: Tensor| replica.comm.all_gather(&own);
        let weights: Vec<_> = weights.into_iter().map(gather).collect::<Result<_>>()?;
        replica.synchronize()?;

        for (bucket, flat) in replica.buckets.iter().zip(weights) {
            for (index, weight) in bucket.unpack(&flat, &replica.parameters)? {
                if averages.is_used[index] {
                    replica.parameters[index].var.set(&weight)?;
                }
            }
        }
        (self.shares, self.updates) = (shares, self.updates + 1);
        (self.replica.accumulated, self.replica.norm) = (None, norm);
        Ok(())
    }

    /// As [`DataParallel::save`](crate::DataParallel::save), with the optimizer's state.
    ///
    /// # Errors
    ///
    /// Fails as that does.
    pub fn save(&self, path: impl AsRef<Path>, step: usize) -> Result<()> {
        let replica = &self.replica;
        let mut writer = Writer::with_weights(replica, step)?;
        writer.note(UPDATES_KEY, self.updates);
        for (bucket, share) in replica.buckets.iter().zip(&self.shares) {
            for (prefix, own) in share.tensors() {
                let flat = replica.comm.all_gather(own)?;
                for (index, tensor) in bucket.unpack(&flat, &replica.parameters)? {
                    writer.add(prefix, &replica.parameters[index], &tensor)?;
                }
            }
        }
        writer.commit(path.as_ref())
    }

    /// As [`DataParallel::load`](crate::DataParallel::load), with the optimizer's state.
    ///
    /// # Errors
    ///
    /// Fails as that does, and if the file has no such state.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<usize> {
        let replica = &self.replica;
        let checkpoint = Reader::open(replica, path.as_ref())?;
        let read = || {
            let remedy = "load weights that come with no state before you make the optimizer";
            let updates = number(&checkpoint.file, UPDATES_KEY, remedy)?;
            let shares = self.make_shares(|prefix, index| {
                let parameter = &replica.parameters[index];
                let has_master = checkpoint
                    .file
                    .contains(&format!("{MASTER}{}", parameter.name));
                let prefix = if prefix == MASTER && !has_master {
                    ""
                } else {
                    prefix
                };
                let dtype = widen(parameter.var.dtype());
                checkpoint.read(prefix, parameter, dtype).map(Some)
            })?;
            Ok((checkpoint.weights(replica)?, shares, updates))
        };
        let weights;
        (weights, self.shares, self.updates) = replica.agree(read())?;
        checkpoint.restore(&mut self.replica, weights)
    }

    fn own_range(&self, bucket: &Bucket) -> Range<usize> {
        bucket.share(self.replica.comm.rank(), self.replica.comm.size())
    }

    /// `tensor_of` gives a kind of state for the variable with an index, or none for zeros.
    fn make_shares(
        &self,
        tensor_of: impl Fn(&str, usize) -> Result<Option<Tensor>>,
    ) -> Result<Vec<Share>> {
        let make = |bucket: &Bucket| {
            let (range, comm) = (self.own_range(bucket), &self.replica.comm);
            let pack = |prefix| bucket.pack(range.clone(), comm, |at| tensor_of(prefix, at));
            let is_narrow = bucket.dtype != widen(bucket.dtype);
            Ok(Share {
                first_moment: pack(FIRST_MOMENT)?,
                second_moment: pack(SECOND_MOMENT)?,
                master: is_narrow.then(|| pack(MASTER)).transpose()?,
            })
        };
        self.replica.buckets.iter().map(make).collect()
    }

    /// The next state of one bucket, and this rank's share of its next weights.
    fn update(&self, at: usize, gradient: &Tensor, is_used: &[bool]) -> Result<(Share, Tensor)> {
        let (bucket, old) = (&self.replica.buckets[at], &self.shares[at]);
        let variable = |index: usize| Ok(Some(self.replica.parameters[index].var.detach()));
        let mut old_weights = bucket.pack(self.own_range(bucket), &self.replica.comm, variable)?;
        if let Some(master) = &old.master {
            let rounded = master.to_dtype(bucket.dtype)?.to_dtype(master.dtype())?;
            let is_unchanged = rounded.eq(&old_weights)?;
            old_weights = is_unchanged.where_cond(master, &old_weights)?;
        }

        let ParamsAdamW {
            lr,
            beta1,
            beta2,
            eps,
            weight_decay,
        } = self.params;
        let bias = |beta: f64| 1.0 - beta.powf(self.updates as f64 + 1.0);
        let first_moment = ((&old.first_moment * beta1)? + (gradient * (1.0 - beta1))?)?;
        let second_moment = ((&old.second_moment * beta2)? + (gradient.sqr()? * (1.0 - beta2))?)?;
        let spread = second_moment
            .sqrt()?
            .affine(bias(beta2).sqrt().recip(), eps)?;
        let change = ((&first_moment / spread)? * (lr / bias(beta1)))?;
        let weights = ((&old_weights * (1.0 - lr * weight_decay))? - change)?;

        for unused in bucket
            .overlaps(self.own_range(bucket))
            .filter(|it| !is_used[it.index])
        {
            for (new, old) in [
                (&first_moment, &old.first_moment),
                (&second_moment, &old.second_moment),
                (&weights, &old_weights),
            ] {
                new.slice_set(
                    &old.narrow(0, unused.in_range, unused.len)?,
                    0,
                    unused.in_range,
                )?;
            }
        }
        let rounded = weights.to_dtype(bucket.dtype)?;
        let master = old.master.is_some().then_some(weights);
        Ok((
            Share {
                first_moment,
                second_moment,
                master,
            },
            rounded,
        ))
    }
}
