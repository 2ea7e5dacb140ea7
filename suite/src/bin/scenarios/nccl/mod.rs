//! The scenarios of the `nccl` crate.

mod arguments;
mod buckets;
mod captured;
mod device;
mod graphs;
mod launches;
mod lifecycle;
mod memory;
mod mesh;
mod moves;
mod numbers;
mod overlap;
mod peer;
mod reductions;
mod streams;

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use nccl::{Communicator, Element, Job, Sum, Version};

use crate::harness::{Suite, expect_equal, require};

pub fn run(suite: &mut Suite) -> Result<()> {
    let job = suite.job().clone();
    let stream = job.device()?.new_stream()?;
    if job.rank() == 0 {
        println!(
            "NCCL {} from {}",
            nccl::version()?,
            nccl::library_path()?.display()
        );
    }
    let comm = Communicator::connect(&job, &stream)?;
    let f = Fixture {
        rank: job.rank(),
        size: job.size(),
        job,
        stream,
        comm,
    };
    for section in [
        arguments::run,
        reductions::run,
        moves::run,
        streams::run,
        graphs::run,
        captured::run,
        overlap::run,
        buckets::run,
        mesh::run,
        memory::run,
        launches::run,
        device::run,
        peer::run,
        lifecycle::run,
    ] {
        section(suite, &f);
    }
    Ok(f.comm.finalize()?)
}

/// A connected rank.
struct Fixture {
    job: Job,
    stream: Arc<CudaStream>,
    comm: Communicator,
    rank: usize,
    size: usize,
}

impl Fixture {
    fn upload<T: Element>(&self, values: &[T]) -> Result<CudaSlice<T>> {
        Ok(self.stream.clone_htod(values)?)
    }

    fn zeros<T: Element>(&self, len: usize) -> Result<CudaSlice<T>> {
        Ok(self.stream.alloc_zeros(len)?)
    }

    fn download<T: Element>(&self, buffer: &impl DevicePtr<T>) -> Result<Vec<T>> {
        self.comm.synchronize()?;
        Ok(self.stream.clone_dtoh(buffer)?)
    }

    fn expect<T: Element>(&self, buffer: &impl DevicePtr<T>, want: &[T]) -> Result<()> {
        expect_equal(&self.download(buffer)?, want)
    }

    /// `len` copies of this rank's number plus one.
    fn ones(&self, len: usize) -> Result<CudaSlice<u32>> {
        self.upload(&vec![self.rank as u32 + 1; len])
    }

    /// The sum of [`Fixture::ones`] over all ranks.
    fn total(&self) -> u32 {
        (1..=self.size as u32).sum()
    }

    fn next(&self) -> usize {
        (self.rank + 1) % self.size
    }

    fn previous(&self) -> usize {
        (self.rank + self.size - 1) % self.size
    }

    /// Checks that `comm` consists of these ranks of the job, in this order, and works.
    fn expect_members(&self, comm: &Communicator, members: &[usize]) -> Result<()> {
        let mut all = self.zeros::<u32>(members.len())?;
        let mut sum = self.ones(1)?;
        comm.all_gather(&self.ones(1)?, &mut all)?;
        comm.all_reduce_in_place(&mut sum, Sum)?;
        comm.synchronize()?;
        let want: Vec<_> = members.iter().map(|&rank| rank as u32 + 1).collect();
        expect_equal(&self.stream.clone_dtoh(&all)?, &want)?;
        expect_equal(&self.stream.clone_dtoh(&sum)?, &[want.iter().sum()])?;
        expect_equal(
            &[members[comm.rank()], comm.size()],
            &[self.rank, members.len()],
        )
    }

    fn expect_everyone(&self, comm: &Communicator) -> Result<()> {
        self.expect_members(comm, &Vec::from_iter(0..self.size))
    }

    fn needs_two_ranks(&self) -> Result<()> {
        require(self.size > 1, "needs two ranks")
    }
}

/// Skips the scenario if the loaded NCCL is older than `2.minor.patch`.
fn needs(minor: u32, patch: u32) -> Result<()> {
    let needed = Version::new(2, minor, patch);
    require(nccl::version()? >= needed, format!("needs NCCL {needed}"))
}
