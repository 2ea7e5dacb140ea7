//! How a tensor is divided among the ranks of tensor parallelism.

use std::fmt;
use std::ops::Range;

use candle_core::Tensor;

use crate::collective::{Call, Gradient};
use crate::{Comm, Error, Result};

/// Which part of a variable each rank of a [`TensorParallel`](crate::TensorParallel) keeps.
///
/// The ranks need not divide the dimension. Their parts then differ in length by one.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Split(pub(crate) Option<(usize, usize)>);

impl Split {
    /// Every rank keeps all of it.
    pub const WHOLE: Self = Self(None);

    /// Each rank keeps a part of dimension `dim`.
    pub const fn along(dim: usize) -> Self {
        Self::fused(dim, 1)
    }

    /// Dimension `dim` has `blocks` equal blocks, such as the queries, keys and values of one
    /// projection. Each rank keeps a part of each.
    pub const fn fused(dim: usize, blocks: usize) -> Self {
        Self(Some((dim, blocks)))
    }
}

/// A [`Split`] that fits its tensor.
#[derive(Clone, Debug)]
pub(crate) struct Cut {
    comm: Comm,
    pub dim: usize,
    blocks: usize,
    /// The length of a whole block.
    block: usize,
}

impl Cut {
    /// For the tensor `name`, whose whole shape is `dims`.
    pub fn new(
        name: &str,
        dims: &[usize],
        (dim, blocks): (usize, usize),
        comm: &Comm,
    ) -> Result<Self> {
        let problem = match dims.get(dim) {
            None => format!("it has no dimension {dim}"),
            Some(len) if blocks == 0 || !len.is_multiple_of(blocks) => {
                format!("dimension {dim} is not made of {blocks} equal blocks")
            }
            Some(len) if len / blocks < comm.size() => {
                format!(
                    "dimension {dim} is too short for {} ranks; use fewer",
                    comm.size()
                )
            }
            Some(len) => {
                let (comm, block) = (comm.clone(), len / blocks);
                return Ok(Self {
                    comm,
                    dim,
                    blocks,
                    block,
                });
            }
        };
        Err(Error::usage(format!(
            "{name} of shape {dims:?} cannot be split: {problem}"
        )))
    }

    pub fn whole_len(&self) -> usize {
        self.blocks * self.block
    }

    /// The indices that this rank keeps.
    pub fn own_ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let own = self.part_of_block(self.comm.rank());
        (0..self.blocks).map(move |at| at * self.block + own.start..at * self.block + own.end)
    }

    pub fn own_len(&self) -> usize {
        self.blocks * self.part_of_block(self.comm.rank()).len()
    }

    pub fn own_part(&self, whole: &Tensor) -> Result<Tensor> {
        let narrow = |range: Range<usize>| whole.narrow(self.dim, range.start, range.len());
        let parts: Vec<_> = self.own_ranges().map(narrow).collect::<Result<_, _>>()?;
        Ok(Tensor::cat(&parts, self.dim)?)
    }

    /// The inverse of [`own_part`](Self::own_part), with its gradient. Collective.
    pub fn join(&self, own: &Tensor) -> Result<Tensor> {
        let (ranks, dim) = (self.comm.size(), self.dim);
        let room = self.blocks * self.block.div_ceil(ranks);
        let padded = own.pad_with_zeros(dim, 0, room - self.own_len())?;
        let all = (self.comm).call(&padded.unsqueeze(0)?, Call::AllGather, Gradient::OwnPart)?;
        let mut parts = Vec::new();
        for block in 0..self.blocks {
            for rank in 0..ranks {
                let len = self.part_of_block(rank).len();
                parts.push(all.get(rank)?.narrow(dim, block * len, len)?);
            }
        }
        Ok(Tensor::cat(&parts, dim)?.contiguous()?)
    }

    fn part_of_block(&self, rank: usize) -> Range<usize> {
        let start = |rank| rank * self.block / self.comm.size();
        start(rank)..start(rank + 1)
    }
}

impl fmt::Display for Cut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "part {} of {}", self.comm.rank(), self.comm.size())
    }
}
