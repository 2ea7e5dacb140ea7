//! Which rows of a data set each rank takes.

use crate::{Comm, Error, Result};

/// Gives each rank its share of a data set, as batches of row numbers.
///
/// All ranks get the same number of batches, of the same sizes. The last batch may be smaller than the
/// others. If the ranks do not divide it, it is filled with the epoch's first rows.
#[derive(Clone, Debug)]
pub struct Sampler {
    rank: usize,
    ranks: usize,
    rows: usize,
    batch: usize,
}

impl Sampler {
    /// For a data set of `rows`, of which each rank takes `batch` in a step. Collective and blocking.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if `batch` is zero, or the ranks give different numbers. It also fails
    /// as [`Comm::all_gather`] does.
    pub fn new(comm: &Comm, rows: usize, batch: usize) -> Result<Self> {
        let all = gpucomm_mesh::gather_values(comm.communicator(), &(rows, batch))?;
        if let Some(rank) = all.iter().position(|it| *it != all[0]) {
            let [first, other] = [all[0], all[rank]]
                .map(|(rows, batch)| format!("{rows} rows in batches of {batch}"));
            return Err(Error::usage(format!(
                "rank {rank} samples {other}, and rank 0 {first}; give all the same data set"
            )));
        }
        if batch == 0 {
            return Err(Error::usage("a batch has no rows; give at least one"));
        }
        Ok(Self {
            rank: comm.rank(),
            ranks: comm.size(),
            rows,
            batch,
        })
    }

    /// The batches of an epoch. Each step takes the next rows, and rank 0 the first of those.
    pub fn in_order(&self) -> impl ExactSizeIterator<Item = Vec<usize>> + use<> {
        self.batches(|at| at)
    }

    /// The batches of an epoch in a random order. It depends only on `seed`, such as the number of the
    /// epoch, so all ranks must give the same.
    pub fn shuffled(&self, seed: u64) -> impl ExactSizeIterator<Item = Vec<usize>> + use<> {
        let mut order = Vec::from_iter(0..self.rows);
        fastrand::Rng::with_seed(seed).shuffle(&mut order);
        self.batches(move |at| order[at])
    }

    fn batches<F: Fn(usize) -> usize>(
        &self,
        row_at: F,
    ) -> impl ExactSizeIterator<Item = Vec<usize>> + use<F> {
        let Self {
            rank,
            ranks,
            rows,
            batch,
        } = *self;
        let starts = (0..rows).step_by(batch.saturating_mul(ranks));
        starts.map(move |start| {
            let len = batch.min((rows - start).div_ceil(ranks));
            Vec::from_iter((0..len).map(|at| row_at((start + rank * len + at) % rows)))
        })
    }
}
