//! The running library, which every handle shares, and the checks that every operation passes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::{CudaContext, CudaStream, result};
use gpucomm_bootstrap::backend::{self, Channel, GpuChannel, GpuUser, Issuer, Waited};
use gpucomm_buffer::stream::bind;
use nvshmem_sys::Library;
use parking_lot::Mutex;

use super::drain::drain_other_gpus;
use super::heap::Heap;
use super::registry::Registry;
use super::release::Releases;
use super::scratch::Scratch;
use super::settings::Limits;
use super::team_state::Ledger;
use super::{Calls, Release, SplitTeam, TeamState};
use crate::{Error, Result};

/// Stands for the waits and the kernels that belong to no team.
pub(crate) const SIGNALS: Option<u32> = Some(0);

#[derive(Debug)]
pub(crate) struct Runtime {
    pub library: &'static Library,
    /// Every call into the library holds this: NVSHMEM is only `NVSHMEM_THREAD_SERIALIZED`.
    pub calls: Mutex<Calls>,
    pub context: Arc<CudaContext>,
    /// The context's default stream, for work that belongs to no stream of the user's.
    pub stream: Arc<CudaStream>,
    /// Carries no operations, so it can serve init and finalize while the teams come and go. They
    /// all fail together with it.
    pub channel: Arc<GpuChannel>,
    pub my_pe: usize,
    pub n_pes: usize,
    /// Whether PEs share a GPU without MPS.
    pub is_limited: bool,
    /// How many PEs use this PE's GPU.
    pub gpu_sharers: u64,
    pub limits: Limits,
    /// For each PE, whether its heap is mapped into this one.
    pub is_mapped: Box<[bool]>,
    /// The predefined teams by handle, until finalize. A limited run has only the world, and the
    /// cross-node team needs each host's PEs to be consecutive.
    pub predefined: Vec<Arc<TeamState>>,
    pub split_teams: Mutex<Vec<SplitTeam>>,
    /// The slots of the duplicates that NVSHMEM has made for large reductions, and never frees.
    pub duplicates: Mutex<Ledger>,
    pub heap: Mutex<Heap>,
    pub registry: Mutex<Registry>,
    pub releases: Mutex<Releases>,
    pub scratch: Scratch,
    /// Whether cudarc may have copied symmetric memory to another GPU.
    pub may_feed_other_gpus: AtomicBool,
    /// Whether the program has vouched for the slices that a framework captures.
    pub allows_slices: AtomicBool,
}

impl Issuer<Error> for Runtime {
    fn channel(&self) -> &Channel {
        &self.world().channel
    }

    fn gpu(&self) -> &GpuUser {
        self.channel.gpu()
    }
}

impl Runtime {
    #[inline]
    pub fn world(&self) -> &Arc<TeamState> {
        &self.predefined[0]
    }

    /// Checks that the job is healthy, and makes the context current.
    #[inline]
    pub fn bind(&self) -> Result<()> {
        self.channel.check()?;
        Ok(bind(&self.context)?)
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
        is_captured: bool,
    ) -> Result<()> {
        if self.is_mapped[pe] || self.heap.lock().contains(range) {
            return Ok(());
        }
        match self.registry.lock().contains(range) {
            true if is_captured => {
                let problem = "a graph cannot keep a registration; use symmetric memory";
                Err(Error::invalid(operation, problem))
            }
            true => Ok(()),
            false => Err(Error::Unregistered { operation, pe }),
        }
    }

    /// Waits for the work that `stream` holds now, until the job fails or its deadline passes.
    pub fn synchronize(&self, what: &'static str, stream: &Arc<CudaStream>) -> Result<()> {
        self.enter_blocking(stream)?;
        let gpu = self.channel.gpu();
        // SAFETY: the record keeps its own stream alive.
        let end = gpu.mark(&*unsafe { gpu.stream(stream, stream.cu_stream()) })?;
        <dyn Issuer<Error>>::wait(self, what, None, &end)
    }

    /// Waits for all work on this PE's GPU, whoever enqueued it, and makes the releases that were
    /// waiting for that.
    pub fn drain(&self, channel: &Channel) -> Result<()> {
        let due = self.take_releases();
        if let Err(error) = self
            .quiet_unfinished()
            .and_then(|()| channel.drain_gpu(&self.context))
        {
            self.releases.lock().append(due);
            return Err(error);
        }
        let _guard = channel.uninterruptible("a release");
        // SAFETY: `self` keeps the library running, and the GPU has drained since they were taken.
        unsafe { due.run(self.library, &self.calls) };
        Ok(())
    }

    /// Waits for the copies that other GPUs of this process may be making from symmetric memory.
    pub fn drain_other_gpus(&self) -> Result<()> {
        match self.may_feed_other_gpus.load(Ordering::Relaxed) {
            true => drain_other_gpus(&self.context, &self.channel),
            false => Ok(()),
        }
    }

    pub(crate) fn take_releases(&self) -> Releases {
        std::mem::take(&mut self.releases.lock())
    }

    /// Releases something as a `Drop` must: never with a panic, not in the child of a fork, not
    /// after a failure, and without a long wait. A busy GPU leaves it to the next drain.
    pub(crate) fn release(&self, release: Release) {
        let due = Releases::from(release);
        if backend::forked()
            || std::thread::panicking()
            || !self.channel.is_healthy()
            || bind(&self.context).is_err()
        {
            return;
        }
        let context = self.context.clone();
        let drain = move || {
            bind(&context)
                .and_then(|()| result::ctx::synchronize())
                .is_ok()
        };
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
        bind(&self.context)?;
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
    #[inline(always)]
    pub fn in_step<T>(&self, step: impl FnOnce() -> Result<T>) -> Result<T> {
        step().inspect_err(|error| self.channel.fail(&error.to_string()))
    }
}
