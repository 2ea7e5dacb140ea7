//! Layers whose weights are divided among ranks.
//!
//! Outside them every rank computes the same, so each has the whole gradient of what they return.

use candle_core::{Module, Tensor};
use candle_nn::Linear;

use crate::collective::{Call, Gradient};
use crate::{Comm, Error, Result, TensorParallel};

/// A linear layer of which each rank computes some of the outputs, from the whole input.
///
/// Give the outputs to a [`RowLinear`], or [gather](TensorParallel::gather) them. Only its backward
/// pass communicates.
#[derive(Clone, Debug)]
pub struct ColumnLinear {
    comm: Comm,
    linear: Linear,
}

impl ColumnLinear {
    /// `weight` has candle's shape, `[outputs, inputs]`. Both it and `bias` are split along dimension 0.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if the bias does not fit the weight.
    pub fn new(parallel: &TensorParallel, weight: Tensor, bias: Option<Tensor>) -> Result<Self> {
        check_bias(&weight, bias.as_ref(), "split both along the outputs")?;
        Ok(Self {
            comm: parallel.comm().clone(),
            linear: Linear::new(weight, bias),
        })
    }
}

impl Module for ColumnLinear {
    fn forward(&self, input: &Tensor) -> candle_core::Result<Tensor> {
        self.linear.forward(&sum_gradient(&self.comm, input)?)
    }
}

/// A linear layer of which each rank has some of the inputs. All get the whole output.
///
/// Only its forward pass communicates.
#[derive(Clone, Debug)]
pub struct RowLinear {
    comm: Comm,
    linear: Linear,
    bias: Option<Tensor>,
}

impl RowLinear {
    /// `weight` has candle's shape, `[outputs, inputs]`, and is split along dimension 1. `bias` is whole.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if the bias does not fit the weight.
    pub fn new(parallel: &TensorParallel, weight: Tensor, bias: Option<Tensor>) -> Result<Self> {
        let remedy = "split the weight along the inputs, and keep the bias whole";
        check_bias(&weight, bias.as_ref(), remedy)?;
        Ok(Self {
            comm: parallel.comm().clone(),
            linear: Linear::new(weight, None),
            bias,
        })
    }
}

impl Module for RowLinear {
    fn forward(&self, input: &Tensor) -> candle_core::Result<Tensor> {
        let output = sum(&self.comm, self.linear.forward(input)?)?;
        match &self.bias {
            Some(bias) => output.broadcast_add(bias),
            None => Ok(output),
        }
    }
}

/// An embedding of which each rank has some of the rows. All get the whole output.
///
/// Only its forward pass communicates.
#[derive(Clone, Debug)]
pub struct ShardedEmbedding {
    comm: Comm,
    weight: Tensor,
    /// For each id, `u32::MAX` less its row here, or 0 if another rank has it. candle selects zeros for
    /// the index `u32::MAX`, so that id still stands for padding.
    rows: Tensor,
    max: Tensor,
}

impl ShardedEmbedding {
    /// `weight` is split along dimension 0, which has `vocabulary` rows on all ranks together.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] unless `weight` is this rank's part of that many rows.
    pub fn new(parallel: &TensorParallel, weight: Tensor, vocabulary: usize) -> Result<Self> {
        let cut = parallel.cut_of("the embedding", &weight, 0, vocabulary)?;
        let mut rows = vec![0; vocabulary];
        for (id, entry) in cut.own_ranges().flatten().zip((0..=u32::MAX).rev()) {
            rows[id] = entry;
        }
        Ok(Self {
            comm: parallel.comm().clone(),
            rows: Tensor::new(rows, weight.device())?,
            max: Tensor::new(u32::MAX, weight.device())?,
            weight,
        })
    }
}

impl Module for ShardedEmbedding {
    fn forward(&self, ids: &Tensor) -> candle_core::Result<Tensor> {
        let entries = self
            .rows
            .index_select(&ids.flatten_all()?.contiguous()?, 0)?;
        let own = (self.weight).index_select(&self.max.broadcast_sub(&entries)?, 0)?;
        sum(&self.comm, own)?.reshape([ids.dims(), &self.weight.dims()[1..]].concat())
    }
}

fn sum(comm: &Comm, part: Tensor) -> Result<Tensor> {
    match comm.size() {
        1 => Ok(part),
        _ => comm.call(&part, Call::AllReduce(nccl::Sum), Gradient::Same),
    }
}

pub(crate) fn sum_gradient(comm: &Comm, whole: &Tensor) -> Result<Tensor> {
    match comm.size() > 1 && whole.track_op() {
        true => comm.call(whole, Call::Copy, Gradient::SumOfRanks),
        false => Ok(whole.clone()),
    }
}

fn check_bias(weight: &Tensor, bias: Option<&Tensor>, remedy: &str) -> Result<()> {
    let (outputs, _) = weight.dims2()?;
    match bias.map(Tensor::dims) {
        Some(dims) if dims != [outputs] => Err(Error::usage(format!(
            "the weight has {outputs} outputs here, and the bias the shape {dims:?}; {remedy}"
        ))),
        _ => Ok(()),
    }
}
