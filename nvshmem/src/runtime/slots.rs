//! Counts the slots of NVSHMEM's table of teams. NVSHMEM ends the process when it finds none free.
//!
//! A team takes the lowest slot that is free on all its members. With multicast, each block of a
//! large reduction but the first needs a duplicate of the team.

use super::team_state::{self, Ledger};
use super::{Runtime, TeamState};
use crate::{Error, Result, Version};

/// A split team takes one slot itself, and up to two for internal subteams.
pub(super) const TEAM_SLOTS: u64 = 3;

/// The table as all members of a team have it together.
struct Count {
    /// `None` if more slots are entered than there are.
    free: Option<u64>,
    /// The most slots that one member asks for.
    needs: u64,
    split_teams: usize,
}

impl Runtime {
    /// From 3.5, duplicates come and go with their team. Earlier releases make them in its first
    /// large reduction.
    fn duplicates_at_once(&self) -> bool {
        self.library.version() >= Version::new(3, 5, 0)
    }

    fn has_multicast(&self) -> bool {
        self.predefined.iter().any(|team| team.has_multicast)
    }

    /// The slots for the duplicates of a team of this PE. Within a host they have no subteams.
    fn duplicate_slots(&self, members: &[usize]) -> u64 {
        let node = &self.predefined[team_state::NODE as usize].members;
        let is_on_one_host = members.iter().all(|pe| node.contains(pe));
        (self.limits.multicast_blocks - 1) * if is_on_one_host { 1 } else { TEAM_SLOTS }
    }

    /// The slots that a split takes for a team of this PE.
    fn split_slots(&self, members: &[usize]) -> u64 {
        let is_duplicated = self.duplicates_at_once()
            && self.has_multicast()
            && members.len() > 1
            && members.iter().all(|&pe| self.is_mapped[pe]);
        TEAM_SLOTS + u64::from(is_duplicated) * self.duplicate_slots(members)
    }

    fn count_slots(&self, team: &TeamState, needs: u64) -> Result<Count> {
        let mut mine = self.duplicates.lock().clone();
        for team in &*self.split_teams.lock() {
            mine.insert((team.handle, None), self.split_slots(&team.members));
        }
        for team in &self.predefined {
            if team.has_multicast && self.duplicates_at_once() {
                mine.insert((team.handle, None), self.duplicate_slots(&team.members));
            }
        }
        let size = self.limits.team_slots(self.has_multicast());
        let all = team.agree("counting teams", Ok((size, needs, mine)))?;

        let (mut size, mut needs, mut taken) = (size, needs, Ledger::new());
        for (their_size, their_needs, theirs) in all {
            (size, needs) = (size.min(their_size), needs.max(their_needs));
            for (key, slots) in theirs {
                let known = taken.entry(key).or_default();
                *known = slots.max(*known);
            }
        }
        let is_split = |(handle, first): &&(_, Option<_>)| {
            *handle > team_state::SAME_MYPE_NODE && first.is_none()
        };
        Ok(Count {
            free: size.checked_sub(taken.values().sum()),
            needs,
            split_teams: taken.keys().filter(is_split).count(),
        })
    }

    /// Fails on all members of `parent` unless there is room for a team on each axis of a split.
    /// `teams` has the members of this PE's, which are none if it is left out.
    pub fn check_room(&self, parent: &TeamState, teams: &[Vec<usize>]) -> Result<()> {
        let needs = teams.iter().map(|team| self.split_slots(team)).sum();
        let count = self.count_slots(parent, needs)?;
        let free = count.free.unwrap_or(0);
        if free >= count.needs {
            return Ok(());
        }
        let slots = count.needs.div_ceil(teams.len() as u64);
        let limit = count.split_teams + (free / slots) as usize;
        Err(Error::TooManyTeams { limit, slots })
    }

    /// Whether a multicast team has duplicates, or room for them. The first call is collective.
    pub fn admit_duplicates(&self, team: &TeamState, is_captured: bool) -> Result<bool> {
        if self.duplicates_at_once() {
            return Ok(true);
        }
        let _order = team.order.lock();
        if let Some(&has_duplicates) = team.has_duplicates.get() {
            return Ok(has_duplicates);
        }
        if is_captured {
            let problem = "a team's first large one waits for the GPU; make one before the capture";
            return Err(crate::Error::invalid("a reduction", problem));
        }
        // They are entered first, so that another thread does not count on the same slots.
        let key = (team.handle, Some(team.members[0]));
        let slots = self.duplicate_slots(&team.members);
        *self.duplicates.lock().entry(key).or_default() += slots;
        let fits = self.count_slots(team, 0)?.free.is_some();
        if fits {
            // NVSHMEM makes them as it makes any team, while it waits for the whole GPU.
            self.in_step(|| self.drain_all(team))?;
        } else {
            *self.duplicates.lock().entry(key).or_default() -= slots;
            tracing::warn!(
                slots,
                "NVSHMEM_MAX_TEAMS leaves no room for this team's duplicates, so its large \
                 reductions are made in small pieces"
            );
        }
        Ok(*team.has_duplicates.get_or_init(|| fits))
    }
}
