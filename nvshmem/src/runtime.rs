//! The running library, which every handle shares, and the checks that every operation passes.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{CUdeviceptr, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, CudaStream, result};
use gpucomm_bootstrap::backend::Channel;
use gpucomm_buffer::stream::{Marker, is_same, on_any_thread};
use nvshmem_sys::{Library, cudaStream_t};

use crate::group::Group;
use crate::health::Health;
use crate::heap::Heap;
use crate::lane::Lane;
use crate::registration::Registry;
use crate::release::Releases;
use crate::settings::Limits;
use crate::split::SplitTeam;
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
    pub predefined: Vec<Arc<Group>>,
    pub split_teams: Mutex<Vec<SplitTeam>>,
    pub heap: Mutex<Heap>,
    pub registry: Mutex<Registry>,
    pub releases: Mutex<Releases>,
    /// A symmetric word through which single values travel, and the first block of the heap.
    pub scratch: CUdeviceptr,
    pub scratch_lane: Mutex<Lane>,
}

/// The right to call the library.
#[derive(Debug, Default)]
pub(crate) struct Calls {
    /// The stream whose non-blocking transfers no quiet has covered yet.
    unfinished: Option<Arc<CudaStream>>,
}

impl Calls {
    /// Notes a non-blocking transfer on `stream`.
    pub fn start_transfer(&mut self, library: &Library, stream: &Arc<CudaStream>) -> Result<()> {
        self.before_quiet(library, stream)?;
        self.unfinished = Some(stream.clone());
        Ok(())
    }

    /// Prepares a quiet or a barrier on `stream`.
    ///
    /// NVSHMEM keeps one record of unfinished transfers for all streams, which any quiet clears. So
    /// those of another stream must be tied to it now, or its own quiet would not wait for them.
    #[inline]
    pub fn before_quiet(&mut self, library: &Library, stream: &CudaStream) -> Result<()> {
        if let Some(other) = &self.unfinished
            && !is_same(other.cu_stream(), stream.cu_stream())
        {
            refuse_capture(other)?;
            let other = on_any_thread(other.cu_stream()).cast();
            // SAFETY: the library is running, `self` is its lock, and the stream is live.
            unsafe { library.nvshmemx_quiet_on_stream()?(other) };
        }
        self.unfinished = None;
        Ok(())
    }

    pub fn quiet(&mut self, library: &Library, stream: &CudaStream) -> Result<()> {
        self.before_quiet(library, stream)?;
        // SAFETY: the library is running, `self` is its lock, and the stream is live.
        unsafe { library.nvshmemx_quiet_on_stream()?(raw(stream)) };
        Ok(())
    }
}

impl Runtime {
    #[inline]
    pub fn world(&self) -> &Arc<Group> {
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
        if self.is_mapped[pe] || lock(&self.heap).contains(range) {
            return Ok(());
        }
        match lock(&self.registry).contains(range) {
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

    /// Makes the non-blocking transfers part of the GPU's queued work.
    pub fn quiet_unfinished(&self) -> Result<()> {
        self.context.bind_to_thread()?;
        let mut calls = lock(&self.calls);
        match calls.unfinished {
            Some(_) => calls.quiet(self.library, &self.stream),
            None => Ok(()),
        }
    }

    /// Waits until every member of `group` has drained its GPU. A call that waits for them in the
    /// library holds its lock, which another thread may need to send the signal that they wait for.
    pub fn drain_all(&self, group: &Group) -> Result<()> {
        self.drain(&group.channel)?;
        group
            .agree("waiting for the GPUs", Ok(Vec::new()))
            .map(drop)
    }

    /// Runs a step that the other PEs take too. They would wait for ever for a PE that gives up
    /// half way, so an error fails the job.
    pub fn in_step<T>(&self, step: impl FnOnce() -> Result<T>) -> Result<T> {
        step().inspect_err(|error| self.health.lifeline.fail(&error.to_string()))
    }
}

/// A graph could be replayed after the heap is gone.
#[inline]
pub(crate) fn refuse_capture(stream: &CudaStream) -> Result<()> {
    // SAFETY: the stream is live.
    match unsafe { result::stream::is_capturing(stream.cu_stream()) }? {
        CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => Ok(()),
        _ => Err(Error::Capturing),
    }
}

/// No lock of this crate is held while user code runs, so none guards a half-made change.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A stream as NVSHMEM takes it. The runtime's and the driver's handles are the same thing.
#[inline]
pub(crate) fn raw(stream: &CudaStream) -> cudaStream_t {
    stream.cu_stream().cast()
}

/// A device address as NVSHMEM takes it. The host never dereferences it.
#[inline]
pub(crate) fn pointer<T>(address: CUdeviceptr) -> *mut T {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

#[inline]
pub(crate) fn check_disjoint(
    operation: &'static str,
    a: &Range<u64>,
    b: &Range<u64>,
) -> Result<()> {
    if a.start.max(b.start) < a.end.min(b.end) {
        return Err(Error::Overlap { operation });
    }
    Ok(())
}
