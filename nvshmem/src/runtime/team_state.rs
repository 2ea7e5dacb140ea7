//! The state of one team.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{OnceLock, Weak};

use gpucomm_bootstrap::backend::Channel;
use gpucomm_bootstrap::backend::StreamOrder;
use nvshmem_sys::{Library, nvshmem_team_t};
use parking_lot::Mutex;

use super::agreement::{Value, exchange};
use crate::Result;
use crate::ffi::pointer;

// The predefined handles have had these values in every release.
pub(crate) const WORLD: nvshmem_team_t = 0;
pub(crate) const SHARED: nvshmem_team_t = 1;
pub(crate) const NODE: nvshmem_team_t = 2;
pub(crate) const SAME_MYPE_NODE: nvshmem_team_t = 3;

#[derive(Debug)]
pub(crate) struct TeamState {
    pub handle: nvshmem_team_t,
    /// The world's number for each member.
    pub members: Box<[usize]>,
    pub channel: Channel,
    /// Orders the team's collectives, on the host and on the GPU.
    pub order: Mutex<StreamOrder>,
    /// Whether NVSHMEM runs the team's broadcast on the node team and the cross-node team.
    pub broadcasts_by_node: bool,
    /// Whether NVLink multicast serves the team.
    pub has_multicast: bool,
    /// Whether a reduction may be large enough to need duplicates of the team, once one has asked.
    pub has_duplicates: OnceLock<bool>,
}

impl TeamState {
    /// Gives every member the values of all. It counts as one of the team's collectives.
    pub fn agree<T: Value>(&self, name: &'static str, mine: Result<T>) -> Result<Vec<T>> {
        exchange(&self.channel, name, mine)
    }
}

/// Slots of NVSHMEM's table, by the handle of the team that took them. Teams that have the same
/// handle have no member in common, and share their slots too, unless they took them at different
/// times. The key of those also has their first member.
pub(crate) type Ledger = BTreeMap<(nvshmem_team_t, Option<usize>), u64>;

/// A split team of this PE that the library still holds.
#[derive(Debug)]
pub(crate) struct SplitTeam {
    pub handle: nvshmem_team_t,
    pub members: Box<[usize]>,
    pub state: Weak<TeamState>,
}

/// The world's number for each member of a team, and whether the team has multicast.
///
/// # Safety
///
/// The caller holds the library's lock, `team` is live, and `symmetric` lies in the heap.
pub(crate) unsafe fn describe(
    library: &Library,
    team: nvshmem_team_t,
    symmetric: u64,
) -> Result<(Box<[usize]>, bool)> {
    let translate = library.nvshmem_team_translate_pe()?;
    // SAFETY: the caller vouches for the arguments, and each index lies within the team.
    unsafe {
        let indices = 0..library.nvshmem_team_n_pes()?(team);
        let members = indices.map(|index: c_int| translate(team, index, WORLD) as usize);
        let multicast = library.nvshmemx_mc_ptr();
        let has_multicast = multicast.is_ok_and(|of| !of(team, pointer(symmetric)).is_null());
        Ok((members.collect(), has_multicast))
    }
}
