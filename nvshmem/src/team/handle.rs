//! Teams: subsets of the PEs that run collectives together.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUdeviceptr;
use nvshmem_sys::nvshmem_team_t;

use crate::error::check_pe;
use crate::ffi::pointer;
use crate::runtime::{Runtime, Target, TeamState, team_state};
use crate::{Result, Symmetric, World};

/// Some of the PEs, numbered from 0, that run collectives together.
///
/// Clones share one team. Dropping the last never communicates: a split team is destroyed by a
/// later split or [`World::reclaim`], once all its members have dropped it.
///
/// A team's collectives run in the order of the calls, even on different streams.
///
/// # Errors of collectives
///
/// Besides the [common errors](World#common-errors), each collective that moves data can return
/// these. It has then enqueued nothing, and the team stays usable.
///
/// - [`Error::Overlap`](crate::Error::Overlap) if the source and the destination overlap.
/// - [`Error::InvalidArgument`](crate::Error::InvalidArgument) if a buffer holds 2 GiB or more, or
///   the loaded NVSHMEM lacks the reduction.
/// - [`Error::NeedsMps`](crate::Error::NeedsMps) if PEs share a GPU without MPS.
#[derive(Clone)]
pub struct Team {
    // Declared first, so that it leaves before the world can finalize.
    pub(crate) state: Arc<TeamState>,
    pub(crate) world: World,
}

impl Team {
    pub(crate) fn new(world: &World, state: Arc<TeamState>) -> Self {
        Self {
            state,
            world: world.clone(),
        }
    }

    /// This PE's number in the team.
    #[doc(alias = "nvshmem_team_my_pe")]
    pub fn my_pe(&self) -> usize {
        self.state.channel.rank()
    }

    /// The number of members.
    #[doc(alias = "nvshmem_team_n_pes")]
    pub fn n_pes(&self) -> usize {
        self.state.members.len()
    }

    /// The world's number for each member, which is what transfers and signals take.
    pub fn members(&self) -> &[usize] {
        &self.state.members
    }

    /// The number that member `pe` has in `other`, or `None` if it is not in that team.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NoSuchPe`](crate::Error::NoSuchPe) if this team has no member `pe`.
    ///
    /// # Examples
    ///
    /// Transfers take the world's numbers, so translate a member's number before you put to it:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// let (row, column) = world.team().split_2d(2)?;
    ///
    /// let first_in_row = row.translate_pe(0, &world.team())?;
    /// assert_eq!(first_in_row, Some(world.my_pe() / 2 * 2));
    ///
    /// let neighbour = 1 - row.my_pe();
    /// assert_eq!(row.translate_pe(neighbour, &column)?, None);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_team_translate_pe")]
    pub fn translate_pe(&self, pe: usize, other: &Team) -> Result<Option<usize>> {
        check_pe(pe, self.n_pes())?;
        Ok(other
            .members()
            .iter()
            .position(|&member| member == self.members()[pe]))
    }

    /// What errors call the team. The default is `world`, `shared`, `node` or `cross-node`, and for
    /// a split team its parent's name with its members, as in `world[0,2]`.
    pub fn name(&self) -> String {
        self.state.channel.name()
    }

    /// Changes that name, for all handles of the team. Give the same on every member.
    pub fn set_name(&self, name: &str) {
        self.state.channel.set_name(name);
    }

    /// The world that the team belongs to.
    pub fn world(&self) -> &World {
        &self.world
    }

    /// The `nvshmem_team_t`, for kernels. It is valid while a handle exists.
    pub fn as_raw(&self) -> i32 {
        self.state.handle
    }

    /// The address at which a kernel's `multimem` instructions reach `buffer` on all members.
    /// `None` without NVLink multicast, or if the buffer is empty.
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](World#common-errors).
    #[doc(alias = "nvshmemx_mc_ptr")]
    pub fn multicast_ptr<T>(&self, buffer: &Symmetric<T>) -> Result<Option<CUdeviceptr>> {
        let runtime = self.runtime();
        runtime.bind()?;
        if !self.state.has_multicast || buffer.is_empty() {
            return Ok(None);
        }
        let _calls = runtime.calls.lock();
        // SAFETY: the team is live, and the address lies in the heap.
        let all =
            unsafe { runtime.library.nvshmemx_mc_ptr()?(self.as_raw(), pointer(buffer.address)) };
        Ok((!all.is_null()).then(|| all.expose_provenance() as CUdeviceptr))
    }

    /// The checks that each collective passes. A graph that captures it keeps the team.
    #[inline]
    pub(crate) fn enter<'a>(&'a self, stream: &'a Arc<CudaStream>) -> Result<Target<'a>> {
        let target = self.world.runtime.enter(stream)?;
        target.keep(|| self.clone()).map(|()| target)
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        &self.world.runtime
    }
}

impl World {
    /// The team of all PEs.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// let team = world.team();
    /// assert_eq!(team.my_pe(), world.my_pe());
    /// assert_eq!(team.members(), [0, 1]);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "NVSHMEM_TEAM_WORLD")]
    pub fn team(&self) -> Team {
        Team::new(self, self.runtime.world().clone())
    }

    /// The team of the PEs that can map each other's memory.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NeedsMps`](crate::Error::NeedsMps) if PEs share a GPU without MPS, and
    /// [`Error::Library`](crate::Error::Library) with NVSHMEM 2, which puts each PE into a team of
    /// its own instead.
    #[doc(alias = "NVSHMEM_TEAM_SHARED")]
    pub fn shared_team(&self) -> Result<Team> {
        let since = crate::Version::new(3, 0, 0);
        self.runtime.library.require("shared_team", since)?;
        self.predefined("shared_team", team_state::SHARED)
    }

    /// The team of the PEs on this host.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NeedsMps`](crate::Error::NeedsMps) if PEs share a GPU without MPS.
    ///
    /// # Examples
    ///
    /// Sum within each host first, and then across the hosts:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// use nvshmem::Sum;
    ///
    /// let (mut gradients, mut partial) = (world.alloc::<f32>(256)?, world.alloc::<f32>(256)?);
    /// gradients.copy_from_host(&[1.0; 256], &stream)?;
    ///
    /// world.node_team()?.reduce(&gradients, &mut partial, Sum, &stream)?;
    /// world.cross_node_team()?.reduce(&partial, &mut gradients, Sum, &stream)?;
    /// assert_eq!(gradients.to_vec(&stream)?, [2.0; 256]);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "NVSHMEMX_TEAM_NODE")]
    pub fn node_team(&self) -> Result<Team> {
        self.predefined("node_team", team_state::NODE)
    }

    /// The team of the PEs that have the same number in their node's team, one on each host.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NeedsMps`](crate::Error::NeedsMps) if PEs share a GPU without MPS, and
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) unless the PEs of each host are
    /// consecutive.
    #[doc(alias = "NVSHMEMX_TEAM_SAME_MYPE_NODE")]
    pub fn cross_node_team(&self) -> Result<Team> {
        self.predefined("cross_node_team", team_state::SAME_MYPE_NODE)
    }

    fn predefined(&self, operation: &'static str, handle: nvshmem_team_t) -> Result<Team> {
        self.runtime.require_mps(operation)?;
        let state = self.runtime.predefined.get(handle as usize).ok_or_else(|| {
            let problem = "NVSHMEM has this team only if the ranks of each host are consecutive; \
                           launch with `srun -m block` or `--map-by slot`";
            crate::Error::invalid(operation, problem)
        })?;
        Ok(Team::new(self, state.clone()))
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Team")
            .field("name", &self.name())
            .field("my_pe", &self.my_pe())
            .field("members", &self.members())
            .finish_non_exhaustive()
    }
}
