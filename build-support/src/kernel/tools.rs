//! The compiler and the libraries that one build uses.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gpucomm_locate::{Component, Install, Search, Toolkit};

use super::Kernel;
use crate::DeviceToolchain;
use crate::architecture::{self, Architecture};

/// Both libraries need Volta.
const OLDEST: u32 = 70;

#[derive(Debug)]
pub(super) struct Tools {
    pub nvcc: PathBuf,
    pub toolkit: Toolkit,
    pub nvshmem: Option<DeviceToolchain>,
    /// NCCL, and its headers.
    pub nccl: Option<(Install, PathBuf)>,
}

impl Tools {
    pub fn find(search: &Search, kernel: &Kernel) -> Result<Self> {
        let nvshmem = (kernel.uses_nvshmem).then(|| DeviceToolchain::find_with(search));
        let nvshmem = nvshmem.transpose()?;
        let nccl = kernel.uses_nccl.then(|| find_nccl(search)).transpose()?;
        let (nvcc, toolkit) = match &nvshmem {
            Some(nvshmem) => (nvshmem.nvcc.clone(), nvshmem.toolkit.clone()),
            None => {
                let cuda = nccl.as_ref().and_then(|(nccl, _)| nccl.cuda);
                search.clone().cuda(cuda.map(|it| it.major)).compiler()?
            }
        };
        Ok(Self {
            nvcc,
            toolkit,
            nvshmem,
            nccl,
        })
    }

    pub fn include_dirs(&self) -> impl Iterator<Item = &PathBuf> {
        let nvshmem = self.nvshmem.iter().map(|it| &it.include_dir);
        let libraries = nvshmem.chain(self.nccl.iter().map(|(_, headers)| headers));
        libraries.chain(&self.toolkit.include_dirs)
    }

    /// Those that are `wanted` if they can be built, or else the default ones.
    pub fn architectures(&self, wanted: Option<Vec<Architecture>>) -> Result<Vec<Architecture>> {
        let known = architecture::known_to(&self.nvcc)?;
        let linkable = self.nvshmem.as_ref().map(DeviceToolchain::architectures);
        let linkable = linkable.transpose()?;
        let Some(wanted) = wanted else {
            let mut all = linkable.unwrap_or_else(|| known.range(OLDEST..).copied().collect());
            // Code for one architecture also runs on the later ones of its generation.
            all.dedup_by_key(|number| *number / 10);
            return Ok(all.into_iter().map(Architecture::from).collect());
        };
        let (nvcc, variable) = (self.nvcc.display(), architecture::VARIABLE);
        for it in &wanted {
            ensure!(
                known.contains(&it.number),
                "{nvcc} cannot compile for architecture {it}. Choose among {known:?} with {variable} \
                 or `architectures`, or set CUDA_HOME to a toolkit that has it."
            );
            let serves = |&built: &u32| built / 10 == it.number / 10 && built <= it.number;
            if let Some((nvshmem, built)) = self.nvshmem.as_ref().zip(linkable.as_ref()) {
                ensure!(
                    built.iter().any(serves),
                    "{} has no code for architecture {it}. Choose among {built:?} with {variable} or \
                     `architectures`, or set NVSHMEM_HOME to an NVSHMEM that has it.",
                    nvshmem.device_archive.display()
                );
            }
        }
        Ok(wanted)
    }
}

fn find_nccl(search: &Search) -> Result<(Install, PathBuf)> {
    let nccl = search.find(Component::Nccl).chosen?;
    let headers = nccl.include.as_ref().map(|it| it.dir.clone());
    let headers = headers.filter(|dir| dir.join("nccl_device.h").is_file());
    let headers = headers.with_context(|| {
        format!(
            "the NCCL in {} has no nccl_device.h. Set NCCL_HOME to NCCL 2.28.7 or newer, with its \
             headers.",
            nccl.lib_dir().display()
        )
    })?;
    Ok((nccl, headers))
}
