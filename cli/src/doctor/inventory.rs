//! The toolkits and libraries on disk, in a form that a capture can hold without the files.

use std::env;
use std::path::Path;

use anyhow::Result;
use gpucomm_locate::{Component, Driver, Error, Install, Search};
use serde::{Deserialize, Serialize};

use super::check::Finding;
use crate::machine::{Hardware, Nvml, Tree, Unread};
use crate::terminal::plain;

#[derive(Serialize, Deserialize)]
pub(super) struct Inventory {
    /// The one that a build would use comes first.
    pub toolkits: Result<Vec<Toolkit>, String>,
    pub nccl: Copies,
    pub nvshmem: Copies,
    pub gdrcopy: Copies,
    /// `None` where the environment is not known.
    pub library_path: Option<Vec<PathEntry>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Toolkit {
    pub root: String,
    pub version: Option<String>,
    pub has_compiler: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Copies {
    pub chosen: Result<Copy, Unread>,
    pub others: Vec<Copy>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Copy {
    pub path: String,
    pub version: Option<String>,
    pub cuda_major: Option<u32>,
    pub origin: String,
    /// Why it won or lost.
    pub reason: String,
    /// The release of its headers, where that is another.
    pub other_headers: Option<String>,
    pub wheels: Vec<String>,
    pub matrix: Vec<Finding>,
    /// NVSHMEM's optional parts, where a header records them.
    pub parts: Option<Vec<Part>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Part {
    pub name: String,
    pub enabled: bool,
    pub missing: Vec<String>,
}

/// An entry of `LD_LIBRARY_PATH`.
#[derive(Serialize, Deserialize)]
pub(super) struct PathEntry {
    pub folder: String,
    pub exists: bool,
    /// It holds the toolkit's empty `libcuda`, under the name that programs load.
    pub has_stub_driver: bool,
}

impl Inventory {
    /// A tree that was not made by a capture is searched like a machine.
    pub(super) fn read(tree: &Tree, driver: Option<Driver>, hardware: &Hardware) -> Result<Self> {
        let take = || {
            let oldest = hardware.nvml.as_ref().ok().and_then(Nvml::oldest_gpu);
            let mut search = Search::new().gpu(oldest);
            if !tree.is_live() {
                search = search.root(tree.root()).env_clear();
            }
            if driver.is_some() {
                search = search.driver(driver);
            }
            Self::take(&search, tree.is_live())
        };
        Ok(tree.fact("inventory", take)?.unwrap_or_else(take))
    }

    fn take(search: &Search, is_live: bool) -> Self {
        let toolkit = |toolkit: gpucomm_locate::Toolkit| Toolkit {
            root: shown(&toolkit.root),
            version: toolkit.version.map(|version| format!("{version:#}")),
            has_compiler: toolkit.nvcc.is_some(),
        };
        let toolkits = search.toolkits().map_err(|error| plain(&error.to_string()));
        Self {
            toolkits: toolkits.map(|toolkits| toolkits.into_iter().map(toolkit).collect()),
            nccl: Copies::find(search, Component::Nccl),
            nvshmem: Copies::find(search, Component::Nvshmem),
            gdrcopy: Copies::find(search, Component::Gdrcopy),
            library_path: is_live.then(library_path),
        }
    }

    pub(super) fn libraries(&self) -> impl Iterator<Item = &Copies> {
        [&self.nccl, &self.nvshmem, &self.gdrcopy].into_iter()
    }
}

impl Copies {
    fn find(search: &Search, component: Component) -> Self {
        let report = search.find(component);
        let copy = |install: Install| Copy::of(&install, search);
        Self {
            chosen: report.chosen.map(copy).map_err(|error| match error {
                Error::NotFound { remedy, .. } => Unread::Absent(remedy),
                error => Unread::Failed(plain(&error.to_string())),
            }),
            others: report.others.into_iter().map(copy).collect(),
        }
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Copy> {
        self.chosen.iter().chain(&self.others)
    }
}

impl Copy {
    fn of(install: &Install, search: &Search) -> Self {
        let part = |part: gpucomm_locate::Capability| Part {
            name: part.name.into(),
            enabled: part.enabled,
            missing: part.missing.iter().map(|name| plain(name)).collect(),
        };
        Self {
            path: shown(&install.library),
            version: install.version.map(|version| version.to_string()),
            cuda_major: install.cuda.map(|cuda| cuda.major),
            origin: plain(&install.origin.to_string()),
            reason: plain(&install.reason),
            other_headers: install.header_mismatch().map(|version| version.to_string()),
            wheels: install.wheels.clone(),
            matrix: install.findings.iter().map(Finding::from).collect(),
            parts: search
                .capabilities(install)
                .map(|parts| parts.into_iter().map(part).collect()),
        }
    }
}

fn library_path() -> Vec<PathEntry> {
    let list = env::var_os("LD_LIBRARY_PATH").filter(|list| !list.is_empty());
    let entry = |folder: std::path::PathBuf| PathEntry {
        exists: folder.is_dir(),
        has_stub_driver: folder.ends_with("stubs")
            && ["libcuda.so", "libcuda.so.1"]
                .iter()
                .any(|name| folder.join(name).exists()),
        folder: shown(&folder),
    };
    list.iter().flat_map(env::split_paths).map(entry).collect()
}

fn shown(path: &Path) -> String {
    plain(&path.to_string_lossy())
}
