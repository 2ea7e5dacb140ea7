//! One rank's copy of a model: what plain and sharded data parallelism have in common.

use candle_core::Tensor;
use candle_core::backprop::GradStore;

use crate::bucket::{Bucket, sum_of_squares};
use crate::parameters::{Parameter, check_alike};
use crate::{Comm, Error, Parameters, Result};

#[derive(Debug)]
pub(crate) struct Replica {
    pub comm: Comm,
    pub parameters: Vec<Parameter>,
    pub buckets: Vec<Bucket>,
    /// The gradients of this step's earlier micro-batches.
    pub accumulated: Option<Gradients>,
    /// The global norm of the last step's gradients, before they were clipped.
    pub norm: Option<f64>,
    max_norm: Option<f64>,
    source: Parameters,
}

#[derive(Debug)]
pub(crate) struct Gradients {
    /// One for each bucket, in its wide type.
    pub flats: Vec<Tensor>,
    /// For each variable, whether a loss depended on it.
    pub is_used: Vec<bool>,
}

/// What each rank gets of the averages.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Portion {
    All,
    Share,
}

impl Replica {
    /// Gives every rank the weights of rank 0.
    pub fn new(comm: &Comm, source: Parameters) -> Result<Self> {
        let parameters = source.sorted();
        check_alike(comm, &parameters)?;
        for Parameter { var, .. } in &parameters {
            let first = comm.broadcast(&var.detach(), 0)?;
            comm.synchronize()?;
            var.set(&first)?;
        }
        Ok(Self {
            comm: comm.clone(),
            buckets: Bucket::lay_out(&parameters, comm.size()),
            parameters,
            accumulated: None,
            norm: None,
            max_norm: None,
            source,
        })
    }

    pub fn tensor_comm(&self) -> Option<&Comm> {
        self.source.tensor_comm.as_ref()
    }

    pub fn set_max_norm(&mut self, max_norm: f64) -> Result<()> {
        if max_norm.is_nan() || max_norm <= 0.0 {
            let problem = format!("the largest norm is {max_norm}; give one above zero");
            return Err(Error::usage(problem));
        }
        self.max_norm = Some(max_norm);
        Ok(())
    }

    /// Waits for the device, and returns the failure of either communicator.
    pub fn synchronize(&self) -> Result<()> {
        self.comm.synchronize()?;
        self.tensor_comm().map_or(Ok(()), Comm::synchronize)
    }

    /// Fails on every rank of the mesh if `outcome` is an error on any.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        self.comm.agree(match self.tensor_comm() {
            Some(comm) => comm.agree(outcome),
            None => outcome,
        })
    }

    /// A variable that is not known here would be trained on each rank alone, or not be saved.
    pub fn check_variables(&self) -> Result<()> {
        let variables = self.source.lock();
        let is_kept = |it: &Parameter| {
            variables
                .get(&it.name)
                .is_some_and(|v| v.id() == it.var.id())
        };
        if variables.len() != self.parameters.len() || !self.parameters.iter().all(is_kept) {
            return Err(Error::usage(
                "variables have been added or replaced; build the whole model before you make it \
                 parallel",
            ));
        }
        Ok(())
    }

    /// This rank's gradients with those that it has accumulated, and candle's store without them.
    pub fn backward(&self, loss: &Tensor) -> Result<(Gradients, GradStore)> {
        self.check_variables()?;
        let mut store = loss.backward()?;
        let earlier = self.accumulated.as_ref();
        let is_used = Vec::from_iter(self.parameters.iter().enumerate().map(|(index, it)| {
            store.get(&it.var).is_some() || earlier.is_some_and(|it| it.is_used[index])
        }));
        let mut flats = Vec::new();
        for (at, bucket) in self.buckets.iter().enumerate() {
            let take = |index: usize| Ok(store.remove(&self.parameters[index].var));
            let flat = bucket.pack(bucket.share(0, 1), &self.comm, take)?;
            flats.push(match earlier {
                Some(earlier) => (flat + &earlier.flats[at])?,
                None => flat,
            });
        }
        Ok((Gradients { flats, is_used }, store))
    }

    pub fn accumulate(&mut self, loss: &Tensor) -> Result<()> {
        self.accumulated = Some(self.backward(loss)?.0);
        Ok(())
    }

    /// Averages the ranks' gradients, and clips them. Collective.
    ///
    /// It blocks, since the optimizer's launches would otherwise pile up behind a failed collective,
    /// until the thread is stuck where no error can reach it.
    pub fn average(&self, own: Gradients, portion: Portion) -> Result<(Gradients, Option<f64>)> {
        let comm = &self.comm;
        let flags = Tensor::from_iter(own.is_used.iter().map(|&it| u8::from(it)), comm.device())?;
        let average = |flat: Tensor| match portion {
            Portion::All => comm.all_reduce(&flat, nccl::Avg),
            Portion::Share => comm.reduce_scatter(&flat, nccl::Avg),
        };
        let mut flats: Vec<_> = own.flats.into_iter().map(average).collect::<Result<_>>()?;
        let flags = comm.all_reduce(&flags, nccl::Max)?;
        self.synchronize()?;
        let is_used = match own.is_used.contains(&false) {
            true => Vec::from_iter(flags.to_vec1::<u8>()?.into_iter().map(|it| it != 0)),
            false => own.is_used,
        };

        let norm = self.max_norm.map(|max| self.clip(&mut flats, portion, max));
        Ok((Gradients { flats, is_used }, norm.transpose()?))
    }

    /// Scales the gradients down to a global norm of `max`, and gives the norm that they had.
    fn clip(&self, flats: &mut [Tensor], portion: Portion, max: f64) -> Result<f64> {
        let counts_whole_ones = self.tensor_comm().is_none_or(|comm| comm.rank() == 0);
        let mut squares = 0.0;
        for (bucket, flat) in self.buckets.iter().zip(&*flats) {
            if bucket.is_split || counts_whole_ones {
                squares += sum_of_squares(flat)?.to_scalar::<f64>()?;
            }
        }
        let data_comm = (portion == Portion::Share).then_some(&self.comm);
        for comm in data_comm.into_iter().chain(self.tensor_comm()) {
            squares = gpucomm_mesh::sum(comm.communicator(), squares)?;
        }
        let norm = squares.sqrt();
        if norm > max {
            for flat in flats {
                *flat = flat.affine(max / norm, 0.0)?;
            }
        }
        Ok(norm)
    }
}
