//! What an install's headers say, read without a compiler.

use std::path::{Path, PathBuf};

use crate::search::Machine;
use crate::{Component, Version};

/// A folder of headers, and the release that they are from.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Include {
    /// The folder to pass to a compiler.
    pub dir: PathBuf,
    /// The release that the headers declare.
    pub version: Version,
    /// The header that declares it.
    pub version_file: PathBuf,
}

impl Include {
    pub(crate) fn read(machine: &Machine, component: Component, dir: &Path) -> Option<Self> {
        let (files, macros): (&[_], &[_]) = match component {
            Component::Nccl => (&["nccl.h"], &["NCCL_MAJOR", "NCCL_MINOR", "NCCL_PATCH"]),
            Component::Gdrcopy => (
                &["gdrapi.h"],
                &["GDR_API_MAJOR_VERSION", "GDR_API_MINOR_VERSION"],
            ),
            Component::Nvshmem => (
                &[
                    "c_api/nvshmem_version.h",
                    "non_abi/nvshmem_version.h",
                    "common/nvshmem_version.h",
                    "nvshmem_version.h",
                ],
                &[
                    "NVSHMEM_VENDOR_MAJOR_VERSION",
                    "NVSHMEM_VENDOR_MINOR_VERSION",
                    "NVSHMEM_VENDOR_PATCH_VERSION",
                ],
            ),
        };
        let dir = machine.find(dir)?;
        files.iter().find_map(|file| {
            let version_file = machine.find(&dir.join(file))?;
            let text = machine.read(&version_file)?;
            let part = |index: usize| define(&text, macros.get(index).copied()?)?.parse().ok();
            let version = Version::new(part(0)?, part(1)?, part(2).unwrap_or(0));
            Some(Self {
                dir: dir.clone(),
                version,
                version_file,
            })
        })
    }
}

/// The first word of the value of the macro `name`, which is empty if it has no value.
pub(crate) fn define<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| {
        let mut words = line.trim_start().strip_prefix('#')?.split_whitespace();
        (words.next()? == "define" && words.next()? == name)
            .then(|| words.next().unwrap_or("").trim_matches(['(', ')']))
    })
}
