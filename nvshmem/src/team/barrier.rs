//! Barriers and syncs.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpucomm_bootstrap::backend::Operation;

use crate::error::check;
use crate::runtime::team_state::WORLD;
use crate::runtime::{Calls, Target, TeamState};
use crate::{Result, Team, World};

impl World {
    /// Completes this PE's earlier transfers on `stream`, then waits for all PEs to do the same.
    ///
    /// Collective and stream-ordered.
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](World#common-errors).
    ///
    /// # Examples
    ///
    /// A step that reuses its inbox needs two barriers:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let inbox = world.alloc::<u32>(1)?;
    /// for step in 1..=3 {
    ///     inbox.put_value(0, step, 1 - world.my_pe(), &stream)?;
    ///     world.barrier_all(&stream)?; // every put has arrived
    ///     assert_eq!(inbox.to_vec(&stream)?, [step]);
    ///     world.barrier_all(&stream)?; // every PE has read, so the next put may begin
    /// }
    /// # Ok(()) }
    /// ```
    #[doc(
        alias = "nvshmem_barrier_all",
        alias = "nvshmemx_barrier_all_on_stream"
    )]
    #[inline]
    pub fn barrier_all(&self, stream: &Arc<CudaStream>) -> Result<()> {
        self.runtime.world().barrier(self.runtime.enter(stream)?)
    }

    /// Waits for all PEs to reach this point, without completing their transfers.
    ///
    /// Collective and stream-ordered.
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](World#common-errors).
    ///
    /// # Examples
    ///
    /// No transfer is in flight here. The PEs only have to clear their inboxes before any of them
    /// writes:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let mut inbox = world.alloc::<u32>(world.n_pes())?;
    ///
    /// stream.memset_zeros(&mut inbox)?;
    /// world.sync_all(&stream)?;
    /// inbox.put_value(world.my_pe(), 1, 0, &stream)?;
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_sync_all", alias = "nvshmemx_sync_all_on_stream")]
    #[inline]
    pub fn sync_all(&self, stream: &Arc<CudaStream>) -> Result<()> {
        self.runtime.world().sync(self.runtime.enter(stream)?)
    }
}

impl Team {
    /// Completes this PE's earlier transfers on `stream`, then waits for all members to do the same.
    ///
    /// Collective and stream-ordered.
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](World#common-errors).
    ///
    /// # Examples
    ///
    /// Each row of two PEs exchanges values, and does not wait for the other rows:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let (row, _) = world.team().split_2d(2)?;
    /// let inbox = world.alloc::<u32>(1)?;
    /// let neighbour = row.members()[1 - row.my_pe()];
    ///
    /// inbox.put_value(0, world.my_pe() as u32, neighbour, &stream)?;
    /// row.barrier(&stream)?;
    /// assert_eq!(inbox.to_vec(&stream)?, [neighbour as u32]);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_barrier", alias = "nvshmemx_barrier_on_stream")]
    pub fn barrier(&self, stream: &Arc<CudaStream>) -> Result<()> {
        self.state.barrier(self.enter(stream)?)
    }

    /// Waits for all members to reach this point, without completing their transfers.
    ///
    /// Collective and stream-ordered.
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](World#common-errors).
    ///
    /// # Examples
    ///
    /// A get is complete when later work on its stream starts. So a sync is enough to learn that
    /// all members have read, and that the source may be overwritten:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let node = world.node_team()?;
    /// let (mut batch, mut copy) = (world.alloc::<u32>(512)?, world.alloc::<u32>(512)?);
    ///
    /// batch.get(&mut copy, node.members()[node.n_pes() - 1], &stream)?;
    /// node.sync(&stream)?;
    /// stream.memset_zeros(&mut batch)?;
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_team_sync", alias = "nvshmemx_team_sync_on_stream")]
    pub fn sync(&self, stream: &Arc<CudaStream>) -> Result<()> {
        self.state.sync(self.enter(stream)?)
    }
}

// The world has calls of its own, which also work on a GPU shared without MPS. No other team
// exists there.
impl TeamState {
    #[inline]
    pub fn barrier(&self, target: Target<'_>) -> Result<()> {
        refuse_capture_without_mps(target)?;
        let operation = Operation::named("barrier");
        self.submit(operation, target, |calls| {
            self.enqueue_barrier(calls, target)
        })
    }

    #[inline]
    pub fn enqueue_barrier(&self, calls: &mut Calls, target: Target<'_>) -> Result<()> {
        let library = target.runtime.library;
        calls.before_quiet(library, target.stream)?;
        // SAFETY: the lock is held, and the team and the stream are live.
        unsafe {
            if self.handle == WORLD {
                library.nvshmemx_barrier_all_on_stream()?(target.raw());
                return Ok(());
            }
            let status = library.nvshmemx_barrier_on_stream()?(self.handle, target.raw());
            check("nvshmemx_barrier_on_stream", status)
        }
    }

    #[inline]
    pub fn sync(&self, target: Target<'_>) -> Result<()> {
        refuse_capture_without_mps(target)?;
        let operation = Operation::named("sync");
        self.submit(operation, target, |calls| self.enqueue_sync(calls, target))
    }

    #[inline]
    pub fn enqueue_sync(&self, _: &Calls, target: Target<'_>) -> Result<()> {
        // SAFETY: the lock is held, and the team and the stream are live.
        unsafe {
            if self.handle == WORLD {
                target.runtime.library.nvshmemx_sync_all_on_stream()?(target.raw());
                return Ok(());
            }
            let status =
                target.runtime.library.nvshmemx_team_sync_on_stream()?(self.handle, target.raw());
            check("nvshmemx_team_sync_on_stream", status)
        }
    }
}

/// There the PEs meet on the host and wait for each other's events, which no graph can hold.
#[inline]
fn refuse_capture_without_mps(target: Target<'_>) -> Result<()> {
    match target.capture {
        Some(_) => target.runtime.require_mps("capturing a barrier or a sync"),
        None => Ok(()),
    }
}
