//! One copy of a library.

use std::path::{Path, PathBuf};

use super::places::Place;
use super::{Machine, Origin};
use crate::binary::Binary;
use crate::{Component, Finding, Include, Status, Version};

/// One copy of a library.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Install {
    /// Which library it is.
    pub component: Component,
    /// The shared library.
    pub library: PathBuf,
    /// Its release: what the binary says, or else its file name, its headers or its wheel.
    pub version: Option<Version>,
    /// The CUDA release that it was built with. Where only a name tells, the minor number is 0.
    pub cuda: Option<Version>,
    /// Its headers. They are of another release only where [`Install::header_mismatch`] says so.
    pub include: Option<Include>,
    /// The kind of place that it is in.
    pub origin: Origin,
    /// The wheels that claim its folder, such as `nvidia-nccl-cu12 2.18.3`. With more than one,
    /// the last to be installed has overwritten the others.
    pub wheels: Vec<String>,
    /// What the compatibility matrix says about it.
    pub findings: Vec<Finding>,
    /// Why it was chosen, or why it was not.
    pub reason: String,
    pub(crate) arch: Option<&'static str>,
}

impl Install {
    /// The folder that holds the library, and NVSHMEM's plugins.
    pub fn lib_dir(&self) -> &Path {
        self.library.parent().unwrap_or(&self.library)
    }

    /// NVSHMEM's archive of device code. Some packages leave it out.
    pub fn device_archive(&self) -> Option<PathBuf> {
        let archive = self.lib_dir().join("libnvshmem_device.a");
        (self.component == Component::Nvshmem && archive.is_file()).then_some(archive)
    }

    /// The release of the headers, if it is not that of the binary.
    pub fn header_mismatch(&self) -> Option<Version> {
        self.include
            .as_ref()
            .filter(|include| !self.matches(include))
            .map(|include| include.version)
    }

    /// The findings that are warnings or failures.
    #[doc(hidden)]
    pub fn problems(&self) -> impl Iterator<Item = &Finding> {
        self.findings
            .iter()
            .filter(|finding| finding.status != Status::Ok)
    }

    pub(super) fn matches(&self, include: &Include) -> bool {
        match self.component {
            // Its header has no patch number.
            Component::Gdrcopy => self.version.map(Version::series) == Some(include.version),
            _ => self.version == Some(include.version),
        }
    }

    pub(super) fn read(
        machine: &Machine,
        component: Component,
        place: &Place,
        library: PathBuf,
    ) -> Self {
        let binary = Binary::read(component, &library);
        let include = place.include(machine, component);
        let real = machine.real(&library).unwrap_or_default();
        let wheels = wheels(machine, component, &real);
        let sole_wheel = if let [wheel] = wheels[..] {
            Some(wheel)
        } else {
            None
        };
        let named = version_in_name(&real);
        let cuda_named = place
            .cuda
            .or(sole_wheel.map(|(major, _)| Version::new(major, 0, 0)));
        Self {
            component,
            version: binary
                .version
                .or(named)
                .or(include.as_ref().map(|include| include.version))
                .or(sole_wheel.map(|(_, version)| version)),
            cuda: binary
                .cuda
                .or(cuda_named)
                .filter(|_| component != Component::Gdrcopy),
            include,
            library,
            origin: place.origin.clone(),
            wheels: wheels
                .iter()
                .filter_map(|&(major, version)| {
                    Some(format!("{} {version}", component.wheel(major)?))
                })
                .collect(),
            findings: Vec::new(),
            reason: String::new(),
            arch: binary.arch,
        }
    }
}

/// The library in `dir`: under its soname, or else under any other name of a shared library.
pub(super) fn library_in(machine: &Machine, component: Component, dir: &Path) -> Option<PathBuf> {
    let sonames = component.sonames();
    sonames
        .iter()
        .find_map(|name| machine.file(&dir.join(name)))
        .or_else(|| {
            let stem = sonames[0].trim_end_matches(|c: char| c == '.' || c.is_ascii_digit());
            let numbered = |rest: &str| rest.chars().all(|c| c == '.' || c.is_ascii_digit());
            machine
                .list(dir, stem)
                .into_iter()
                .filter(|(_, rest)| numbered(rest))
                .find_map(|(file, _)| machine.file(&file))
        })
}

/// The release in a name such as `libnccl.so.2.18.3`. A soname alone gives none.
pub(super) fn version_in_name(file: &Path) -> Option<Version> {
    let (_, numbers) = file.file_name()?.to_str()?.split_once(".so.")?;
    Version::leading(numbers).filter(|_| numbers.contains('.'))
}

/// The CUDA major and the release of each wheel that claims `site/nvidia/NAME/lib/library`.
fn wheels(machine: &Machine, component: Component, library: &Path) -> Vec<(u32, Version)> {
    let nvidia = library
        .ancestors()
        .nth(3)
        .filter(|dir| dir.ends_with("nvidia"));
    let Some(site) = nvidia.and_then(Path::parent) else {
        return Vec::new();
    };
    let entries = machine.list(site, &format!("nvidia_{}_cu", component.id()));
    let parse = |rest: &str| {
        let (major, version) = rest.strip_suffix(".dist-info")?.split_once('-')?;
        Some((major.parse().ok()?, Version::leading(version)?))
    };
    entries.iter().filter_map(|(_, rest)| parse(rest)).collect()
}
