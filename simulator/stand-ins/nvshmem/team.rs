//! Teams.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_long};
use std::sync::Arc;

use super::{INVALID_VALUE, World, fatal, machine, world};
use crate::ffi::{self, Failure, Out, Result, Status, ensure, lock, new_handle};
use crate::mail::{Peers, Topic};
use crate::settings::{SETTINGS, Version};
use crate::task;

pub type Id = c_int;

pub const WORLD: Id = 0;
const LAST_PREDEFINED: Id = 3;
const MOST_TEAMS: usize = 256;
const INVALID: Id = -1;

pub struct Team {
    /// For calls that meet on the host.
    pub host: Peers,
    /// For operations that meet on the GPU.
    pub device: Peers,
    /// The world's number for each member.
    members: Vec<usize>,
}

impl Team {
    pub fn new(topic: Topic, rank: usize, members: Vec<usize>) -> Self {
        Self {
            host: Peers::new(topic.and("host"), rank, members.len()),
            device: Peers::new(topic.and("device"), rank, members.len()),
            members,
        }
    }

    /// The world, then the PEs that share memory, share a machine, and share a local number.
    pub fn predefined(all: &Arc<Self>) -> BTreeMap<Id, Arc<Self>> {
        let (me, everyone) = (all.host.rank, all.members.iter().copied());
        let node = Vec::from_iter(everyone.clone().filter(|&pe| machine(pe) == machine(me)));
        let local = node.partition_point(|&pe| pe < me);
        // Like the real library, this takes the PEs of each machine to be consecutive.
        let across = everyone.skip(local).step_by(node.len()).collect();
        let part = |id: Id, rank, members: Vec<usize>| {
            let topic = all.host.topic.and((id, &members));
            (id, Arc::new(Self::new(topic, rank, members)))
        };
        [
            (WORLD, all.clone()),
            part(1, local, node.clone()),
            part(3, me / node.len(), across),
            part(2, local, node),
        ]
        .into()
    }
}

impl World {
    pub fn team(&self, id: Id) -> Result<Arc<Team>> {
        let team = lock(&self.teams).get(&id).cloned();
        team.ok_or_else(|| {
            Failure::new(
                INVALID_VALUE,
                format!("team {id} was destroyed or never existed"),
            )
        })
    }

    /// The barrier inside blocking calls.
    pub fn barrier(&self, label: &str) -> Result {
        self.quiet()?;
        task::block_on(self.all.host.compare(label, [])).map(drop)
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvshmem_my_pe() -> c_int {
    fatal("nvshmem_my_pe", |world| Ok(world.all.host.rank as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn nvshmem_n_pes() -> c_int {
    fatal("nvshmem_n_pes", |world| Ok(world.all.host.size as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn nvshmem_team_my_pe(id: Id) -> c_int {
    fatal("nvshmem_team_my_pe", |world| {
        Ok(if id == INVALID {
            -1
        } else {
            world.team(id)?.host.rank as c_int
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvshmem_team_n_pes(id: Id) -> c_int {
    fatal("nvshmem_team_n_pes", |world| {
        Ok(if id == INVALID {
            -1
        } else {
            world.team(id)?.host.size as c_int
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvshmem_team_translate_pe(from: Id, pe: c_int, to: Id) -> c_int {
    fatal("nvshmem_team_translate_pe", |world| {
        if from == INVALID || to == INVALID {
            return Ok(-1);
        }
        let (from, to) = (world.team(from)?, world.team(to)?);
        let position = to
            .members
            .iter()
            .position(|member| Some(member) == from.members.get(pe as usize));
        Ok(position.map_or(-1, |position| position as c_int))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvshmem_team_split_strided(
    parent: Id,
    start: c_int,
    stride: c_int,
    size: c_int,
    _config: usize,
    _mask: c_long,
    out: Out<Id>,
) -> Status {
    const NAME: &str = "nvshmem_team_split_strided";
    ffi::enter(NAME, || {
        let world = world()?;
        if let Err(failure) = world.require_own_gpu() {
            failure.report(NAME);
            super::exit();
        }
        out.set(INVALID)?;
        let parent = world.team(parent)?;
        // Up to 3.0 the stride counts PEs of the world.
        let spacing = match parent.members[..] {
            [first, second, ..] if SETTINGS.nvshmem < Version(3, 1, 0) => (second - first) as c_int,
            _ => 1,
        };
        ensure!(
            size == 1 || stride % spacing == 0,
            INVALID_VALUE,
            "stride {stride} leads to PEs outside the parent"
        );
        let stride = if size == 1 { stride } else { stride / spacing };
        let last = i64::from(start) + i64::from(stride) * (i64::from(size) - 1);
        ensure!(
            start >= 0 && stride > 0 && size > 0 && last < parent.host.size as i64,
            INVALID_VALUE,
            "start {start}, stride {stride} and size {size} do not fit {} PEs",
            parent.host.size
        );
        let label = format!("a split with start {start}, stride {stride} and size {size}");
        // A name for the team, then one bit for each handle that this PE has in use.
        let mut mine = [0; 1 + MOST_TEAMS / 64];
        mine[0] = new_handle() as i64;
        for &id in lock(&world.teams).keys() {
            mine[1 + id as usize / 64] |= 1 << (id % 64);
        }
        let all = task::block_on(parent.host.compare(&label, mine))?;
        let name = all[0][0];
        let chosen = (start as usize..=last as usize).step_by(stride as usize);
        let Some(rank) = chosen.clone().position(|pe| pe == parent.host.rank) else {
            return Ok(());
        };
        // As in the real library, a team gets the first handle that is free on all its members.
        let is_free = |&id: &Id| {
            let is_taken = |pe: usize| all[pe][1 + id as usize / 64] >> (id % 64) & 1 == 1;
            !chosen.clone().any(is_taken)
        };
        let id = (LAST_PREDEFINED + 1..MOST_TEAMS as Id)
            .find(is_free)
            .unwrap_or(INVALID);
        ensure!(
            id != INVALID,
            INVALID_VALUE,
            "all {MOST_TEAMS} teams are in use"
        );
        let members = chosen.map(|pe| parent.members[pe]).collect();
        lock(&world.teams).insert(
            id,
            Arc::new(Team::new(parent.host.topic.and(name), rank, members)),
        );
        world.add_team(id)?;
        out.set(id)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvshmem_team_destroy(id: Id) {
    fatal("nvshmem_team_destroy", |world| {
        if id != INVALID {
            ensure!(
                id > LAST_PREDEFINED,
                INVALID_VALUE,
                "a predefined team cannot be destroyed"
            );
            world.team(id)?;
            lock(&world.teams).remove(&id);
            world.remove_team(id);
        }
        Ok(())
    });
}
