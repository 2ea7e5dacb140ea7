//! The processes above this one. They tell which of several launchers is the innermost.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::{Error, Launcher, Placement, Result, environment::Environment, process::RankMark};

/// The `/proc` folders of the parent, its parent and so on.
pub(super) fn processes() -> impl Iterator<Item = PathBuf> {
    let parent_of = |pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status
            .lines()
            .find_map(|line| line.strip_prefix("PPid:"))?
            .trim()
            .parse()
            .ok()
    };
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent_of)
        .take_while(|&pid| pid > 0)
        .take(64)
        .map(|pid| PathBuf::from(format!("/proc/{pid}")))
}

/// The environments that the ancestors started with, as far up as they can be read.
pub(super) fn environments() -> impl Iterator<Item = Environment> {
    processes().map_while(|folder| environment(&folder))
}

fn environment(process: &Path) -> Option<Environment> {
    let bytes = fs::read(process.join("environ")).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let entries = text.split('\0').filter_map(|entry| entry.split_once('='));
    Some(entries.collect())
}

/// The command lines of the ancestors that `launcher` has given the same variables.
pub(super) fn commands_within(
    launcher: Launcher,
    env: &Environment,
) -> impl Iterator<Item = Vec<String>> {
    let within = processes().take_while(move |folder| {
        environment(folder).is_some_and(|other| agree(launcher.marks(), &other, env))
    });
    within.filter_map(|folder| {
        let line = fs::read_to_string(folder.join("cmdline")).ok()?;
        Some(line.split_terminator('\0').map(Into::into).collect())
    })
}

fn agree(names: &[&str], a: &Environment, b: &Environment) -> bool {
    names.iter().all(|name| a.get(name) == b.get(name))
}

/// Fails if a process above this one has the same variables, and is in the job that they describe.
pub(super) fn refuse_heir(env: &Environment, placement: &Placement) -> Result<()> {
    let marks = placement.launcher.marks();
    let Some(&variable) = marks.first() else {
        return Ok(());
    };
    let meeting = [
        "GPUCOMM_ROOT",
        "GPUCOMM_LAUNCH_ID",
        "MASTER_ADDR",
        "MASTER_PORT",
    ];
    let is_alike = |other| agree(marks, &other, env) && agree(&meeting, &other, env);
    let mut alike = processes().take_while(|folder| environment(folder).is_some_and(is_alike));
    let Some(holder) = alike.find(|folder| RankMark::is_held_by(folder)) else {
        return Ok(());
    };
    let (id, rank) = (
        holder.file_name().unwrap_or_default().display(),
        placement.rank,
    );
    let problem = format!(
        "this process inherited it from process {id}, which is rank {rank} already. A worker of a \
         rank cannot join its job; GPUCOMM_LAUNCHER=none gives it a job of one rank"
    );
    Err(Error::setting(variable, problem))
}

/// Of launchers whose variables are all here, the one that set them last.
///
/// An outer launcher's variables reach this process through the inner launcher, which has them
/// too; the inner one's own appear only below it. Where the ancestors do not tell, the first
/// candidate wins.
pub(super) fn innermost(
    mut candidates: Vec<Launcher>,
    own: &Environment,
    mut ancestors: impl Iterator<Item = Environment>,
) -> Launcher {
    while candidates.len() > 1
        && let Some(ancestor) = ancestors.next()
    {
        let inherited = |launcher: &Launcher| agree(launcher.marks(), &ancestor, own);
        if !candidates.iter().all(inherited) {
            candidates.retain(|launcher| !inherited(launcher));
            break;
        }
    }
    candidates.first().copied().unwrap_or(Launcher::None)
}
