//! Barriers and syncs.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpucomm_bootstrap::backend::Operation;

use crate::error::check;
use crate::ffi::raw;
use crate::runtime::team_state::WORLD;
use crate::runtime::{Calls, Runtime, TeamState};
use crate::{Result, Team, World};

impl World {
    /// Completes this PE's earlier transfers on `stream`, then waits for all PEs to do the same.
    ///
    /// Collective and stream-ordered.
    #[doc(
        alias = "nvshmem_barrier_all",
        alias = "nvshmemx_barrier_all_on_stream"
    )]
    #[inline]
    pub fn barrier_all(&self, stream: &Arc<CudaStream>) -> Result<()> {
        self.runtime.world().barrier(&self.runtime, stream)
    }

    /// Waits for all PEs to reach this point, without completing their transfers.
    ///
    /// Collective and stream-ordered.
    #[doc(alias = "nvshmem_sync_all", alias = "nvshmemx_sync_all_on_stream")]
    #[inline]
    pub fn sync_all(&self, stream: &Arc<CudaStream>) -> Result<()> {
        self.runtime.world().sync(&self.runtime, stream)
    }
}

impl Team {
    /// Completes this PE's earlier transfers on `stream`, then waits for all members to do the same.
    ///
    /// Collective and stream-ordered.
    #[doc(alias = "nvshmem_barrier", alias = "nvshmemx_barrier_on_stream")]
    pub fn barrier(&self, stream: &Arc<CudaStream>) -> Result<()> {
        self.state.barrier(self.runtime(), stream)
    }

    /// Waits for all members to reach this point, without completing their transfers.
    ///
    /// Collective and stream-ordered.
    #[doc(alias = "nvshmem_team_sync", alias = "nvshmemx_team_sync_on_stream")]
    pub fn sync(&self, stream: &Arc<CudaStream>) -> Result<()> {
        self.state.sync(self.runtime(), stream)
    }
}

// The world has calls of its own, which also work on a GPU shared without MPS. No other team
// exists there.
impl TeamState {
    #[inline]
    pub fn barrier(&self, runtime: &Runtime, stream: &Arc<CudaStream>) -> Result<()> {
        let operation = Operation::named("barrier");
        self.submit(runtime, operation, stream, |calls| {
            self.enqueue_barrier(runtime, calls, stream)
        })
    }

    #[inline]
    pub fn enqueue_barrier(
        &self,
        runtime: &Runtime,
        calls: &mut Calls,
        stream: &CudaStream,
    ) -> Result<()> {
        let library = runtime.library;
        calls.before_quiet(library, stream)?;
        // SAFETY: the lock is held, and the team and the stream are live.
        unsafe {
            if self.handle == WORLD {
                library.nvshmemx_barrier_all_on_stream()?(raw(stream));
                return Ok(());
            }
            let status = library.nvshmemx_barrier_on_stream()?(self.handle, raw(stream));
            check("nvshmemx_barrier_on_stream", status)
        }
    }

    #[inline]
    pub fn sync(&self, runtime: &Runtime, stream: &Arc<CudaStream>) -> Result<()> {
        let operation = Operation::named("sync");
        self.submit(runtime, operation, stream, |calls| {
            self.enqueue_sync(runtime, calls, stream)
        })
    }

    #[inline]
    pub fn enqueue_sync(&self, runtime: &Runtime, _: &Calls, stream: &CudaStream) -> Result<()> {
        // SAFETY: the lock is held, and the team and the stream are live.
        unsafe {
            if self.handle == WORLD {
                runtime.library.nvshmemx_sync_all_on_stream()?(raw(stream));
                return Ok(());
            }
            let status = runtime.library.nvshmemx_team_sync_on_stream()?(self.handle, raw(stream));
            check("nvshmemx_team_sync_on_stream", status)
        }
    }
}
