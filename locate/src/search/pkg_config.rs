//! pkg-config files.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use super::Machine;

/// The library folders and the header folders that a `.pc` file names. It takes `pkg-config`.
pub(super) fn read(machine: &Machine, file: &Path) -> Option<(Vec<PathBuf>, Vec<PathBuf>)> {
    let file = machine.file(file)?;
    let (folder, name) = (file.parent()?.to_str()?, file.file_name()?.to_str()?);
    // pkg-config splits the name of a file at each space, so it gets another name for the folder.
    let opened = File::open(folder).ok()?;
    let alias = format!("/proc/{}/fd/{}", std::process::id(), opened.as_raw_fd());
    let library = pkg_config::Config::new()
        .cargo_metadata(false)
        .env_metadata(false)
        .arg(format!(
            "--define-variable=pcfiledir={}",
            folder.replace(' ', "\\ ")
        ))
        .probe(&format!("{alias}/{name}"))
        .ok()?;
    let rooted = |dirs: Vec<PathBuf>| dirs.into_iter().map(|dir| machine.path(dir)).collect();
    Some((rooted(library.link_paths), rooted(library.include_paths)))
}
