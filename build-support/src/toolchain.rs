//! What it takes to compile device code that calls NVSHMEM.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use gpucomm_locate::{
    ALLOW_INCOMPATIBLE, Combination, Component, Install, Search, Status, Toolkit, Version,
};

use crate::{architecture, cargo};

/// nvcc, and NVSHMEM's headers and device archive.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct DeviceToolchain {
    /// The compiler.
    pub nvcc: PathBuf,
    /// The toolkit that it belongs to.
    pub toolkit: Toolkit,
    /// The install of NVSHMEM.
    pub nvshmem: Install,
    /// Its headers.
    pub include_dir: PathBuf,
    /// Its `libnvshmem_device.a`.
    pub device_archive: PathBuf,
    /// Its release.
    pub version: Version,
}

impl DeviceToolchain {
    /// Finds NVSHMEM as `nvshmem-sys` does, and an nvcc that suits it. For use in a build script.
    ///
    /// # Errors
    ///
    /// If a part is missing, or the parts do not fit together.
    pub fn find() -> Result<Self> {
        Self::find_with(&cargo::search(Component::Nvshmem))
    }

    /// Like [`DeviceToolchain::find`], with a search of the caller's.
    ///
    /// # Errors
    ///
    /// If a part is missing, or the parts do not fit together.
    pub fn find_with(search: &Search) -> Result<Self> {
        let nvshmem = search.find(Component::Nvshmem).chosen?;
        let place = nvshmem.lib_dir().display();
        let include = nvshmem.include.clone().with_context(|| {
            format!(
                "the NVSHMEM in {place} has no headers. Install them, or set NVSHMEM_INCLUDE_DIR."
            )
        })?;
        let device_archive = nvshmem.device_archive().with_context(|| {
            format!(
                "there is no libnvshmem_device.a in {place}. Set NVSHMEM_HOME to an install that has \
                 it, such as a wheel of 3.2 or newer."
            )
        })?;
        if let Some(host) = nvshmem.version {
            gpucomm_locate::check_device_code(include.version, host)?;
        }

        let built_for = nvshmem.cuda.map(|cuda| cuda.major);
        let (nvcc, toolkit) = search.clone().cuda(built_for).compiler()?;
        if let Some(cuda) = toolkit.version.filter(|_| !search.allows_incompatible()) {
            let combination = Combination::new()
                .installed()
                .library(Component::Nvshmem, include.version)
                .cuda(cuda);
            let failure = combination
                .judge()
                .into_iter()
                .find(|finding| finding.status == Status::Fail);
            let too_old = built_for.filter(|major| *major > cuda.major).map(|major| {
                format!("it is from CUDA {cuda:#}, and that NVSHMEM is built for CUDA {major}. Set CUDA_HOME to a toolkit of CUDA {major}.")
            });
            if let Some(reason) = failure.map(|finding| finding.to_string()).or(too_old) {
                bail!(
                    "{} cannot link the NVSHMEM in {place}: {reason} To try it all the same, set {ALLOW_INCOMPATIBLE}=1.",
                    nvcc.display()
                );
            }
        }
        [&nvcc, &device_archive, &include.version_file]
            .into_iter()
            .for_each(|file| cargo::watch_file(file));
        Ok(Self {
            nvcc,
            toolkit,
            include_dir: include.dir,
            device_archive,
            version: include.version,
            nvshmem,
        })
    }

    /// The architectures, such as 90 for Hopper, that the archive has code for and nvcc knows.
    ///
    /// # Errors
    ///
    /// If nvcc does not run, or there are none.
    pub fn architectures(&self) -> Result<Vec<u32>> {
        let known = architecture::known_to(&self.nvcc)?;
        let built = architectures_in(&fs::read(&self.device_archive)?).unwrap_or_default();
        let common: Vec<_> = built.intersection(&known).copied().collect();
        ensure!(
            !common.is_empty(),
            "{} has code for the architectures {built:?}, and {} compiles for {known:?}",
            self.device_archive.display(),
            self.nvcc.display()
        );
        Ok(common)
    }
}

/// The architectures of the machine code in an archive's first fat binary. The wheels lack
/// `cuobjdump`, which would tell.
fn architectures_in(archive: &[u8]) -> Option<BTreeSet<u32>> {
    /// The magic number, the format's version and the length of the header.
    const START: [u8; 8] = [0x50, 0xed, 0x55, 0xba, 1, 0, 16, 0];
    const MACHINE_CODE: usize = 2;
    let number = |bytes: &[u8], at: usize, len: usize| {
        let mut word = [0; size_of::<usize>()];
        word.get_mut(..len)?
            .copy_from_slice(bytes.get(at..at + len)?);
        Some(usize::from_le_bytes(word))
    };

    let fatbin = &archive[archive
        .windows(START.len())
        .position(|window| window == START)?..];
    let mut entries = fatbin.get(16..)?.get(..number(fatbin, 8, 8)?)?;
    let mut found = BTreeSet::new();
    while !entries.is_empty() {
        if number(entries, 0, 2)? == MACHINE_CODE {
            found.insert(u32::try_from(number(entries, 28, 4)?).ok()?);
        }
        let len = number(entries, 4, 4)?.checked_add(number(entries, 8, 8)?)?;
        entries = entries.get(len.max(1)..)?;
    }
    Some(found)
}
