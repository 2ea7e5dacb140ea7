//! What NVLink multicast does to large collectives: blocks of threads, each on a duplicate team.

use std::collections::BTreeMap;

use super::team::Id;
use super::{NOT_SUPPORTED, World, exit};
use crate::ffi::{Result, ensure, lock, say};
use crate::settings::{NvshmemMode, SETTINGS, Version};

/// The slots that duplicates take in this PE's table of teams.
#[derive(Default)]
pub struct Slots {
    by_team: BTreeMap<Id, usize>,
    /// Up to 3.4 they outlast their team.
    left_behind: usize,
}

fn setting(name: &str) -> Option<usize> {
    std::env::var(name).ok()?.parse().ok()
}

/// How many blocks share a collective that is large enough.
pub fn blocks(default: usize) -> usize {
    setting("NVSHMEM_MAX_CTAS").unwrap_or(default).max(1)
}

fn duplicates_at_once() -> bool {
    SETTINGS.nvshmem >= Version(3, 5, 0)
}

impl World {
    pub fn has_multicast(&self, team: Id) -> Result<bool> {
        Ok(SETTINGS.nvshmem_mode == NvshmemMode::Multicast && self.team(team)?.host.size > 1)
    }

    pub fn duplicate_predefined_teams(&self) -> Result {
        (0..4).try_for_each(|team| self.add_team(team))
    }

    pub fn add_team(&self, team: Id) -> Result {
        match duplicates_at_once() && self.has_multicast(team)? {
            true => self.use_blocks(team, blocks(16)),
            false => Ok(()),
        }
    }

    pub fn remove_team(&self, team: Id) {
        let mut slots = lock(&self.slots);
        let duplicates = slots.by_team.remove(&team).unwrap_or(0);
        slots.left_behind += if duplicates_at_once() { 0 } else { duplicates };
    }

    /// The first call with several blocks makes a team's duplicates, and no later call makes more.
    pub fn use_blocks(&self, team: Id, blocks: usize) -> Result {
        if blocks == 1 {
            return Ok(());
        }
        let mut slots = lock(&self.slots);
        let duplicates = *slots.by_team.entry(team).or_insert(blocks - 1);
        let table = match (setting("NVSHMEM_MAX_TEAMS"), SETTINGS.nvshmem) {
            (Some(size), _) => size.max(64),
            (None, version) if version >= Version(3, 9, 0) => 256,
            (None, version) if version >= Version(3, 6, 0) => 128,
            (None, _) => 64,
        };
        // Two predefined teams are internal.
        let teams = lock(&self.teams).len() + 2;
        if teams + slots.left_behind + slots.by_team.values().sum::<usize>() > table {
            say("no slot is left for a duplicate team");
            exit();
        }
        ensure!(
            blocks - 1 <= duplicates,
            NOT_SUPPORTED,
            "{blocks} blocks use a team that has only {duplicates} duplicates"
        );
        Ok(())
    }
}
