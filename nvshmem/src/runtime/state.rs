//! The running library, which every handle shares, and the checks that every operation passes.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaContext, CudaStream};
use gpucomm_bootstrap::backend::{self, Channel, Waited};
use gpucomm_buffer::stream::Marker;
use nvshmem_sys::Library;
use parking_lot::Mutex;

use super::health::Health;
use super::heap::Heap;
use super::registry::Registry;
use super::release::Releases;
use super::settings::Limits;
use super::{Calls, Release, SplitTeam, StreamOrder, TeamState};
use crate::ffi::refuse_capture;
use crate::{Error, Result};

#[derive(Debug)]
pub(crate) struct Runtime {
    pub library: &'static Library,
    /// Every call into the library holds this: NVSHMEM is only `NVSHMEM_THREAD_SERIALIZED`.
    pub calls: Mutex<Calls>,
    pub context: Arc<CudaContext>,
    /// The context's default stream, for work that belongs to no stream of the user's.
    pub stream: Arc<CudaStream>,
    pub health: Arc<Health>,
    pub my_pe: usize,
    pub n_pes: usize,
    /// Whether PEs share a GPU without MPS.
    pub is_limited: bool,
    /// How many PEs use this PE's GPU.
    pub gpu_sharers: u64,
    pub limits: Limits,
    /// For each PE, whether its heap is mapped into this one.
    pub is_mapped: Box<[bool]>,
    /// The predefined teams by handle, until finalize. A limited run has only the world.
    pub predefined: Vec<Arc<TeamState>>,
    pub split_teams: Mutex<Vec<SplitTeam>>,
    pub heap: Mutex<Heap>,
    pub registry: Mutex<Registry>,
    pub releases: Mutex<Releases>,
    /// A symmetric word through which single values travel, and the first block of the heap.
    pub scratch: CUdeviceptr,
    pub scratch_order: Mutex<StreamOrder>,
}

impl Runtime {
    #[inline]
    pub fn world(&self) -> &Arc<TeamState> {
        &self.predefined[0]
    }

    /// Checks that the job is healthy, and makes the context current.
    #[inline]
    pub fn bind(&self) -> Result<()> {
        self.health.check()?;
        Ok(self.context.bind_to_thread()?)
    }

    /// Checks that an operation may be enqueued on `stream`, and makes the context current.
    #[inline]
    pub fn enter(&self, stream: &CudaStream) -> Result<()> {
        self.bind()?;
        if stream.context().cu_ctx() != self.context.cu_ctx() {
            let (stream, world) = (stream.context().ordinal(), self.context.ordinal());
            return Err(Error::WrongDevice { stream, world });
        }
        refuse_capture(stream)
    }

    /// Refuses what NVSHMEM answers with `exit` on a GPU shared without MPS.
    #[inline]
    pub fn require_mps(&self, operation: &'static str) -> Result<()> {
        if self.is_limited {
            return Err(Error::NeedsMps { operation });
        }
        Ok(())
    }

    /// Checks that the transport to `pe` can use the local memory in `range`.
    #[inline]
    pub fn check_local(
        &self,
        operation: &'static str,
        range: &Range<u64>,
        pe: usize,
    ) -> Result<()> {
        if self.is_mapped[pe] || self.heap.lock().contains(range) {
            return Ok(());
        }
        match self.registry.lock().contains(range) {
            true => Ok(()),
            false => Err(Error::Unregistered { operation, pe }),
        }
    }

    /// Waits for the work that `stream` holds now, until the job fails or its deadline passes.
    pub fn synchronize(&self, what: &'static str, stream: &CudaStream) -> Result<()> {
        self.enter(stream)?;
        // SAFETY: the stream is live, and `enter` has checked its context.
        let marker = unsafe { Marker::new(&self.context, stream.cu_stream()) }?;
        self.world().channel.wait(what, None, || {
            self.health.check()?;
            Ok(marker.is_reached()?.then_some(()))
        })
    }

    /// Waits for all work on this PE's GPU, whoever enqueued it, and makes the releases that were
    /// waiting for that.
    pub fn drain(&self, channel: &Channel) -> Result<()> {
        let _guard = channel.uninterruptible("waiting for the GPU's queued work");
        let due = self.take_releases();
        self.quiet_unfinished()?;
        self.context.synchronize()?;
        // SAFETY: `self` keeps the library running, and the GPU has drained since they were taken.
        unsafe { due.run(self.library, &self.calls) };
        Ok(())
    }

    pub(crate) fn take_releases(&self) -> Releases {
        std::mem::take(&mut self.releases.lock())
    }

    /// Releases something as a `Drop` must: never with a panic, not in the child of a fork, not
    /// after a failure, and without a long wait. A busy GPU leaves it to the next drain.
    pub(crate) fn release(&self, release: Release) {
        let due = Releases::from(release);
        if backend::forked() || std::thread::panicking() || self.bind().is_err() {
            return;
        }
        let context = self.context.clone();
        let drain = move || context.synchronize().is_ok();
        let is_first = self.releases.lock().is_empty();
        if is_first
            && self.quiet_unfinished().is_ok()
            && let Waited::Done(true) = backend::wait_in_drop(drain, |drained| drained)
        {
            let _guard = self.world().channel.uninterruptible("a release");
            // SAFETY: `self` keeps the library running, `bind` succeeded, and the GPU has drained.
            unsafe { due.run(self.library, &self.calls) };
        } else {
            self.releases.lock().append(due);
        }
    }

    /// Makes the non-blocking transfers part of the GPU's queued work.
    pub fn quiet_unfinished(&self) -> Result<()> {
        self.context.bind_to_thread()?;
        let mut calls = self.calls.lock();
        match calls.unfinished {
            Some(_) => calls.quiet(self.library, &self.stream),
            None => Ok(()),
        }
    }

    /// Waits until every member of `team` has drained its GPU. A call that waits for them in the
    /// library holds its lock, which another thread may need to send the signal that they wait for.
    pub fn drain_all(&self, team: &TeamState) -> Result<()> {
        self.drain(&team.channel)?;
        team.agree("waiting for the GPUs", Ok(())).map(drop)
    }

    /// Runs a step that the other PEs take too. They would wait for ever for a PE that gives up
    /// half way, so an error fails the job.
    pub fn in_step<T>(&self, step: impl FnOnce() -> Result<T>) -> Result<T> {
        step().inspect_err(|error| self.health.channel.fail(&error.to_string()))
    }
}
