//! Destroying the teams that all their members have dropped.

use crate::runtime::{MIN_ALIGN, Runtime, SplitTeam, TeamState, unanimous};
use crate::{Result, World};

impl World {
    /// Frees the buffers, and destroys the teams, that all PEs have dropped.
    ///
    /// Collective and blocking. Allocations and splits do this anyway, and the heap never gives
    /// memory back to the GPU before the world ends.
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](World#common-errors).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// let activations = world.alloc::<f32>(1 << 20)?;
    /// let (row, column) = world.team().split_2d(2)?;
    /// // ... run the evaluation ...
    ///
    /// drop((activations, row, column)); // this frees nothing yet
    /// world.reclaim()?;
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_free", alias = "nvshmem_team_destroy")]
    pub fn reclaim(&self) -> Result<()> {
        self.runtime.allocate(0, MIN_ALIGN)?;
        let world = self.runtime.world();
        let _order = world.order.lock();
        self.runtime.sweep_teams(world, "reclaim", &[])
    }
}

impl Runtime {
    /// Agrees on `arguments` within `parent`, and destroys the teams inside it that no member
    /// uses.
    pub(super) fn sweep_teams(
        &self,
        parent: &TeamState,
        operation: &'static str,
        arguments: &[usize],
    ) -> Result<()> {
        let is_kept = |team: &SplitTeam| {
            team.state.strong_count() > 0
                || team.members.iter().any(|pe| !parent.members.contains(pe))
        };
        let teams = Vec::from_iter(
            self.split_teams
                .lock()
                .iter()
                .map(|team| (team.handle, is_kept(team))),
        );
        let all = parent.agree(operation, Ok((arguments.to_vec(), teams)))?;
        let requests = all.iter().map(|(arguments, _)| arguments);
        unanimous(operation, &parent.members, requests, |arguments| {
            format!("{arguments:?}")
        })?;

        // A team has the same handle on all its members, so all of them decide alike.
        let has_dropped = |pe: &usize, handle| {
            let member = parent.members.iter().position(|member| member == pe);
            member.is_some_and(|member| all[member].1.contains(&(handle, false)))
        };
        let is_unused =
            |team: &mut SplitTeam| team.members.iter().all(|pe| has_dropped(pe, team.handle));
        let unused: Vec<SplitTeam> = self.split_teams.lock().extract_if(.., is_unused).collect();
        self.in_step(|| {
            self.drain_all(parent)?;
            let _guard = parent.channel.uninterruptible("nvshmem_team_destroy");
            let _calls = self.calls.lock();
            for team in unused {
                // SAFETY: the team is a split one. No member has a handle, and this PE's work on
                // it has finished.
                unsafe { self.library.nvshmem_team_destroy()?(team.handle) };
            }
            Ok(())
        })
    }
}
