//! How a child process can tell that its parent is a rank.

use std::{fs, os::fd::OwnedFd, path::Path};

use rustix::fs::{MemfdFlags, memfd_create};

const NAME: &str = "gpucomm-rank";

/// An empty file with no path, which shows among the descriptors of the process that holds it.
pub(crate) struct RankMark {
    _file: OwnedFd,
}

impl RankMark {
    pub fn new() -> Option<Self> {
        let file = memfd_create(NAME, MemfdFlags::CLOEXEC).ok()?;
        Some(Self { _file: file })
    }

    /// Whether the process with this folder in `/proc` holds one.
    pub fn is_held_by(process: &Path) -> bool {
        let descriptors = fs::read_dir(process.join("fd")).into_iter().flatten();
        let mut targets = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        targets.any(|target| target == Path::new(&format!("/memfd:{NAME} (deleted)")))
    }
}
