//! How an NVSHMEM was configured, and whether what that needs is there.

use std::path::{Path, PathBuf};

use super::{Install, Search};
use crate::Component;
use crate::binary::dependencies;
use crate::header::define;

/// An optional part of NVSHMEM.
#[doc(hidden)]
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capability {
    /// Its name, such as `MPI bootstrap`.
    pub name: &'static str,
    /// The build option that turns it on, such as `NVSHMEM_MPI_SUPPORT`.
    pub option: &'static str,
    /// Whether this NVSHMEM was built with it.
    pub enabled: bool,
    /// The plugins and libraries that it needs and that the dynamic loader would not find.
    pub missing: Vec<String>,
}

/// A name, a build option, the plugin that it adds, and the library that it opens at run time.
type Part = (
    &'static str,
    &'static str,
    Option<&'static str>,
    Option<&'static str>,
);

const VERBS: Option<&str> = Some("libibverbs.so.1");
const PARTS: &[Part] = &[
    (
        "GDRCopy",
        "NVSHMEM_USE_GDRCOPY",
        None,
        Some("libgdrapi.so.2"),
    ),
    ("NCCL", "NVSHMEM_USE_NCCL", None, Some("libnccl.so.2")),
    (
        "MPI bootstrap",
        "NVSHMEM_MPI_SUPPORT",
        Some("nvshmem_bootstrap_mpi.so"),
        None,
    ),
    (
        "PMIx bootstrap",
        "NVSHMEM_PMIX_SUPPORT",
        Some("nvshmem_bootstrap_pmix.so"),
        None,
    ),
    (
        "OpenSHMEM bootstrap",
        "NVSHMEM_SHMEM_SUPPORT",
        Some("nvshmem_bootstrap_shmem.so"),
        None,
    ),
    (
        "ibrc transport",
        "NVSHMEM_IBRC_SUPPORT",
        Some("nvshmem_transport_ibrc.so"),
        VERBS,
    ),
    (
        "ibdevx transport",
        "NVSHMEM_IBDEVX_SUPPORT",
        Some("nvshmem_transport_ibdevx.so"),
        VERBS,
    ),
    (
        "IBGDA transport",
        "NVSHMEM_IBGDA_SUPPORT",
        Some("nvshmem_transport_ibgda.so"),
        VERBS,
    ),
    (
        "UCX transport",
        "NVSHMEM_UCX_SUPPORT",
        Some("nvshmem_transport_ucx.so"),
        None,
    ),
    (
        "libfabric transport",
        "NVSHMEM_LIBFABRIC_SUPPORT",
        Some("nvshmem_transport_libfabric.so"),
        None,
    ),
    (
        "GPUNetIO transport",
        "NVSHMEM_GPUNETIO_SUPPORT",
        Some("nvshmem_transport_gpunetio.so"),
        None,
    ),
];

impl Search {
    /// How an install of NVSHMEM was configured. `None` for another library, or without the header
    /// that records it.
    #[doc(hidden)]
    pub fn capabilities(&self, install: &Install) -> Option<Vec<Capability>> {
        let include = install
            .include
            .as_ref()
            .filter(|_| install.component == Component::Nvshmem)?;
        let mut files = ["non_abi/c", "non_abi", ""]
            .iter()
            .map(|dir| include.dir.join(dir).join("nvshmem_build_options.h"));
        let options = files.find_map(|file| self.machine.read(&file))?;
        let loader_dirs = self.machine.loader_dirs();
        // Before 2.9 the transports were part of the host library.
        let has_transport_plugins = install
            .version
            .is_none_or(|version| (version.major, version.minor) >= (2, 9));

        let mut capabilities = Vec::new();
        for &(name, option, plugin, opened) in PARTS {
            let enabled = define(&options, option).is_some_and(|value| value != "0");
            let mut missing = Vec::new();
            if enabled
                && let Some(plugin) = plugin
                && (has_transport_plugins || !plugin.contains("transport"))
            {
                missing = self.missing_for(install.lib_dir(), plugin, &loader_dirs);
            }
            if enabled
                && let Some(library) = opened
                && !self.is_in(&loader_dirs, library)
            {
                missing.push(library.to_owned());
            }
            missing.dedup();
            capabilities.push(Capability {
                name,
                option,
                enabled,
                missing,
            });
        }
        Some(capabilities)
    }

    /// The plugin if it is not beside the host library, or else what it links and cannot find.
    fn missing_for(&self, lib_dir: &Path, plugin: &str, loader_dirs: &[PathBuf]) -> Vec<String> {
        let files = self.machine.list(lib_dir, plugin);
        let Some(file) = files.iter().find_map(|(file, _)| self.machine.file(file)) else {
            return vec![plugin.to_owned()];
        };
        let (mut needed, run_path) = dependencies(&file).unwrap_or_default();
        let origin = lib_dir.to_string_lossy();
        let own_dirs = run_path.iter().map(|dir| {
            self.machine.path(
                dir.replace("${ORIGIN}", &origin)
                    .replace("$ORIGIN", &origin),
            )
        });
        let dirs: Vec<_> = own_dirs.chain(loader_dirs.iter().cloned()).collect();
        // The host library is loaded by the time that a plugin is.
        needed.retain(|library| {
            !library.starts_with("libnvshmem_host") && !self.is_in(&dirs, library)
        });
        needed
    }

    fn is_in(&self, dirs: &[PathBuf], library: &str) -> bool {
        dirs.iter()
            .any(|dir| self.machine.file(&dir.join(library)).is_some())
    }
}
