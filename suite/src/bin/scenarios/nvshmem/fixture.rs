//! What the scenarios share.

use std::sync::Arc;

use anyhow::Result;
use nvshmem::cudarc::driver::CudaStream;
use nvshmem::{Job, Symmetric, World};

use super::sample::{Sample, data};
use crate::harness::{expect_equal, on_all_ranks, require};

pub struct Fixture {
    pub job: Job,
    pub world: World,
    pub stream: Arc<CudaStream>,
    pub me: usize,
    pub n: usize,
    pub next: usize,
    pub previous: usize,
}

impl Fixture {
    pub fn new(job: &Job) -> Result<Self> {
        let world = World::init(job)?;
        let (me, n) = (job.rank(), job.size());
        let stream = world.context().new_stream()?;
        Ok(Self {
            job: job.clone(),
            world,
            stream,
            me,
            n,
            next: (me + 1) % n,
            previous: (me + n - 1) % n,
        })
    }

    pub fn need_mps(&self) -> Result<()> {
        require(!self.world.is_limited(), "PEs share a GPU without MPS")
    }

    pub fn need_peers(&self) -> Result<()> {
        require(self.n > 1, "there is only one PE")
    }

    /// Whether every PE can map every other.
    pub fn all_mapped(&self) -> Result<bool> {
        let is_mapped = self.world.alloc::<u8>(1)?.peer_ptr(self.next)?.is_some();
        on_all_ranks(&self.job, is_mapped)
    }

    pub fn need_mapping(&self) -> Result<()> {
        require(self.all_mapped()?, "PEs are reached over a network")
    }

    /// A buffer that holds this PE's data, at an odd place in its block.
    pub fn source<T: Sample>(&self, len: usize) -> Result<Symmetric<T>> {
        let source = self.world.alloc(len + 1)?.slice(1..)?;
        source.copy_from_host(&data(self.me, 0..len), &self.stream)?;
        self.barrier()?;
        Ok(source)
    }

    /// A zeroed buffer with a guard element at each end.
    pub fn target<T: Sample>(&self, len: usize) -> Result<Target<T>> {
        let guarded = self.world.alloc(len + 2)?;
        Ok(Target {
            buffer: guarded.slice(1..len + 1)?,
            guarded,
            stream: self.stream.clone(),
        })
    }

    pub fn barrier(&self) -> Result<()> {
        Ok(self.world.barrier_all(&self.stream)?)
    }
}

pub struct Target<T> {
    pub buffer: Symmetric<T>,
    guarded: Symmetric<T>,
    stream: Arc<CudaStream>,
}

impl<T: Sample> Target<T> {
    /// Fails unless the buffer holds `want`, and its guards are untouched.
    pub fn expect(&self, want: &[T]) -> Result<()> {
        let guard = &[T::default()][..];
        expect_equal(
            &self.guarded.to_vec(&self.stream)?,
            &[guard, want, guard].concat(),
        )
    }
}
