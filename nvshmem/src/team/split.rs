//! Making teams.

use std::ffi::c_int;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::error::check;
use crate::runtime::{SplitTeam, TeamState, team_state};
use crate::{Error, Result, Team, Version};

/// `size` members of a parent team, from `start` and `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Part {
    start: usize,
    stride: usize,
    size: usize,
}

impl Part {
    fn members(self) -> impl Iterator<Item = usize> {
        (0..self.size).map(move |index| self.start + index * self.stride)
    }

    fn fits(self, n_pes: usize) -> bool {
        let last = self
            .size
            .checked_sub(1)
            .and_then(|steps| steps.checked_mul(self.stride));
        self.stride > 0
            && last
                .and_then(|last| last.checked_add(self.start))
                .is_some_and(|last| last < n_pes)
    }
}

/// The rows and the columns of `n_pes` laid out `width` to a row.
fn grid(n_pes: usize, width: usize) -> [Vec<Part>; 2] {
    let width = width.min(n_pes);
    let row = |start| Part {
        start,
        stride: 1,
        size: width.min(n_pes - start),
    };
    let column = |start| Part {
        start,
        stride: width,
        size: (n_pes - start).div_ceil(width),
    };
    [
        (0..n_pes).step_by(width).map(row).collect(),
        (0..width).map(column).collect(),
    ]
}

impl Team {
    /// Makes a team of the `size` members `start`, `start + stride` and so on. The others get
    /// `None`.
    ///
    /// Collective over this team, and blocking: it waits for all work on the GPU.
    ///
    /// # Errors
    ///
    /// - [`Error::InvalidArgument`] if `stride` or `size` is 0, or the last member does not exist.
    /// - [`Error::Mismatch`] if the members give different arguments.
    /// - [`Error::TooManyTeams`] if NVSHMEM has no room for another team.
    /// - [`Error::NeedsMps`] if PEs share a GPU without MPS.
    ///
    /// See also the [common errors](crate::World#common-errors).
    ///
    /// # Examples
    ///
    /// All PEs make the call, and those with odd numbers get a team:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// match world.team().split_strided(1, 2, world.n_pes() / 2)? {
    ///     Some(odd) => assert_eq!(odd.my_pe(), world.my_pe() / 2),
    ///     None => assert_eq!(world.my_pe() % 2, 0),
    /// }
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_team_split_strided")]
    pub fn split_strided(&self, start: usize, stride: usize, size: usize) -> Result<Option<Team>> {
        let (part, n_pes) = (
            Part {
                start,
                stride,
                size,
            },
            self.n_pes(),
        );
        if !part.fits(n_pes) {
            let problem = format!(
                "{size} members from {start} with stride {stride} do not fit a team of {n_pes}; \
                 size and stride must be at least 1, and the last member below {n_pes}"
            );
            return Err(Error::invalid("split_strided", problem));
        }
        // A single member's stride is arbitrary, and C has only an `int` for it.
        let part = Part {
            stride: stride.min(n_pes),
            ..part
        };
        let [team] = self.split("split_strided", &[start, stride, size], [vec![part]])?;
        Ok(team)
    }

    /// Lays the members out in rows of `width`, and returns the teams of this PE's row and of its
    /// column. The last row may be short.
    ///
    /// Collective over this team, and blocking: it waits for all work on the GPU.
    ///
    /// # Errors
    ///
    /// Returns [`Error::InvalidArgument`] if `width` is 0. It also fails as
    /// [`split_strided`](Team::split_strided) does, and needs room for two teams.
    ///
    /// # Examples
    ///
    /// Lay the PEs out as a mesh, with tensor parallelism in rows of two and data parallelism in
    /// the columns:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// let (tensor, data) = world.team().split_2d(2)?;
    ///
    /// assert_eq!((tensor.my_pe(), tensor.n_pes()), (world.my_pe() % 2, 2));
    /// assert_eq!((data.my_pe(), data.n_pes()), (world.my_pe() / 2, world.n_pes() / 2));
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_team_split_2d")]
    pub fn split_2d(&self, width: usize) -> Result<(Team, Team)> {
        if width == 0 {
            return Err(Error::invalid("split_2d", "the width must be at least 1"));
        }
        // NVSHMEM's own call makes the same strided splits, but hides their failures.
        let [row, column] = self.split("split_2d", &[width], grid(self.n_pes(), width))?;
        Ok(row
            .zip(column)
            .expect("every member lies in a row and in a column"))
    }

    /// Makes a team of each part. The parts of one axis are disjoint, so this PE is in at most one.
    fn split<const AXES: usize>(
        &self,
        operation: &'static str,
        arguments: &[usize],
        axes: [Vec<Part>; AXES],
    ) -> Result<[Option<Team>; AXES]> {
        let runtime = self.runtime();
        runtime.require_mps(operation)?;
        runtime.bind()?;
        let _order = self.state.order.lock();
        runtime.sweep_teams(&self.state, operation, arguments)?;
        let mine = axes.each_ref().map(|parts| {
            let has_me = |part: &&Part| part.members().any(|member| member == self.my_pe());
            let members = parts.iter().filter(has_me).flat_map(|part| part.members());
            members.map(|member| self.members()[member]).collect()
        });
        runtime.check_room(&self.state, &mine)?;
        let mut teams = [const { None }; AXES];
        for (team, parts) in teams.iter_mut().zip(&axes) {
            *team = runtime.in_step(|| self.split_axis(parts))?;
        }
        Ok(teams)
    }

    fn split_axis(&self, parts: &[Part]) -> Result<Option<Team>> {
        const CALL: &str = "nvshmem_team_split_strided";
        let (runtime, parent) = (self.runtime(), &self.state);
        let split = runtime.library.nvshmem_team_split_strided()?;
        // Up to 3.0, NVSHMEM counts the stride in PEs of the world.
        let spacing = match *parent.members {
            [first, second, ..] if runtime.library.version() < Version::new(3, 1, 0) => {
                second - first
            }
            _ => 1,
        };
        let mut mine = None;
        for &part in parts {
            let _guard = parent.channel.uninterruptible(CALL);
            let _calls = runtime.calls.lock();
            let [start, stride, size] =
                [part.start, part.stride * spacing, part.size].map(|n| n as c_int);
            let (defaults, mut handle) = (std::ptr::null(), -1);
            // SAFETY: all members make this same call with a part that fits, while the parent is
            // idle, and there is room for the team.
            check(CALL, unsafe {
                split(parent.handle, start, stride, size, defaults, 0, &mut handle)
            })?;
            if part.members().any(|member| member == self.my_pe()) {
                check(CALL, handle.min(0))?;
                // SAFETY: the lock is held, the team is new, and the scratch word is symmetric.
                let described = unsafe {
                    team_state::describe(runtime.library, handle, runtime.scratch.address)
                }?;
                mine = Some((part, handle, described));
            }
        }

        let in_parent: Vec<usize> = mine.iter().flat_map(|(part, ..)| part.members()).collect();
        let channel = parent.channel.split_as("NVSHMEM team", &in_parent, true)?;
        let Some(((_, handle, (members, has_multicast)), channel)) = mine.zip(channel) else {
            return Ok(None);
        };
        if !in_parent
            .iter()
            .map(|&member| &parent.members[member])
            .eq(&members)
        {
            let problem =
                format!("this NVSHMEM made a team of {members:?}; split the world instead");
            return Err(Error::invalid(CALL, problem));
        }
        // Since 3.4 a split team has node teams of its own.
        let broadcasts_by_node = runtime.world().broadcasts_by_node
            && members.len() == runtime.n_pes
            && runtime.library.version() < Version::new(3, 4, 0);
        let team = Arc::new(TeamState {
            handle,
            members: members.clone(),
            channel,
            order: Mutex::default(),
            broadcasts_by_node,
            has_multicast,
            has_duplicates: OnceLock::new(),
        });
        let state = Arc::downgrade(&team);
        runtime.split_teams.lock().push(SplitTeam {
            handle,
            members,
            state,
        });
        Ok(Some(Team::new(&self.world, team)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grid_has_a_short_last_row_and_uneven_columns() {
        let members = |parts: Vec<Part>| -> Vec<Vec<usize>> {
            parts
                .into_iter()
                .map(|part| part.members().collect())
                .collect()
        };
        let [rows, columns] = grid(5, 3).map(members);
        assert_eq!(rows, [vec![0, 1, 2], vec![3, 4]]);
        assert_eq!(columns, [vec![0, 3], vec![1, 4], vec![2]]);
        assert_eq!(grid(2, usize::MAX), grid(2, 2));
    }

    #[test]
    fn a_part_must_lie_within_its_parent() {
        let fits = |start, stride, size| {
            Part {
                start,
                stride,
                size,
            }
            .fits(4)
        };
        assert!(fits(1, 2, 2) && fits(3, usize::MAX, 1));
        assert!(!fits(2, 2, 2) && !fits(0, 0, 2) && !fits(0, 1, 0) && !fits(1, usize::MAX, 2));
    }
}
