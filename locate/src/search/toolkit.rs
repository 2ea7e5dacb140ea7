//! CUDA toolkits, from an installer, a distribution, conda or wheels.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::{Machine, Origin, Search, places};
use crate::header::define;
use crate::{Error, Version};

/// A CUDA toolkit, or the part of one that is installed.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Toolkit {
    /// The folder that `CUDA_HOME` would name.
    pub root: PathBuf,
    /// Its release.
    pub version: Option<Version>,
    /// The compiler.
    pub nvcc: Option<PathBuf>,
    /// The folders of headers for the target, with those of `cuda/std` where they are apart.
    pub include_dirs: Vec<PathBuf>,
    /// The folder that holds the CUDA runtime for the target.
    pub lib_dir: Option<PathBuf>,
    /// The kind of place that it is in.
    pub origin: Origin,
}

impl Toolkit {
    fn read(machine: &Machine, origin: Origin, root: &Path) -> Option<Self> {
        let root = machine.find(root)?;
        // The top-level `include` and `lib64` are links to the host's target.
        let target = machine.cuda_target(&root).unwrap_or_else(|| root.clone());
        // Wheels for CUDA 12 keep each part in a folder of its own.
        let part = |name| {
            if root.ends_with("nvidia/cuda_runtime") {
                root.with_file_name(name)
            } else {
                root.clone()
            }
        };

        let header = machine.read(&target.join("include/cuda.h"));
        let nvcc = machine.file(&part("cuda_nvcc").join("bin/nvcc"));
        let runtimes = machine
            .lib_dirs(&target)
            .map(|dir| (machine.list(&dir, "libcudart"), dir));
        let runtime = runtimes.into_iter().find(|(files, _)| !files.is_empty());

        let from_header = || {
            Some(Version::from_cuda_code(
                define(header.as_ref()?, "CUDA_VERSION")?.parse().ok()?,
            ))
        };
        let from_file = |name, marker| {
            let text = machine.read(&root.join(name))?;
            Version::leading(
                text.split_once(marker)?
                    .1
                    .trim_start_matches([' ', ':', '"']),
            )
            .map(Version::series)
        };
        let from_runtime = || {
            let names = runtime
                .as_ref()?
                .0
                .iter()
                .filter_map(|(_, rest)| rest.strip_prefix(".so."));
            names
                .filter_map(Version::leading)
                .max()
                .map(Version::series)
        };
        let version = from_header()
            .or_else(|| from_file("version.json", "\"version\""))
            .or_else(|| from_file("version.txt", "CUDA Version"))
            .or_else(from_runtime);
        if version.is_none() && nvcc.is_none() && header.is_none() {
            return None;
        }

        let mut include_dirs = vec![target.join("include"), target.join("include/cccl")];
        if root.ends_with("nvidia/cuda_runtime") {
            include_dirs.extend(["cuda_nvcc", "cuda_cccl"].map(|name| part(name).join("include")));
        }
        let include_dirs = include_dirs
            .iter()
            .filter_map(|dir| machine.find(dir))
            .collect();
        let lib_dir = runtime.and_then(|(_, dir)| machine.find(&dir));
        Some(Self {
            root,
            version,
            nvcc,
            include_dirs,
            lib_dir,
            origin,
        })
    }
}

impl Search {
    /// Every CUDA toolkit, best first.
    ///
    /// # Errors
    ///
    /// If `CUDA_HOME` is set and holds no toolkit.
    pub fn toolkits(&self) -> Result<Vec<Toolkit>, Error> {
        let mut toolkits = Vec::new();
        if let Some(home) = self.machine.dir("CUDA_HOME") {
            let origin = Origin::Setting("CUDA_HOME".to_owned());
            let mut roots = [home.clone()].into_iter().chain(self.wheel_roots(&home));
            let toolkit =
                roots.find_map(|root| Toolkit::read(&self.machine, origin.clone(), &root));
            toolkits.push(
                toolkit.ok_or_else(|| {
                    self.bad_setting("CUDA_HOME".to_owned(), home, "CUDA toolkit")
                })?,
            );
        }
        let usual = self.toolkit_places().into_iter();
        toolkits
            .extend(usual.filter_map(|(origin, root)| Toolkit::read(&self.machine, origin, &root)));
        let mut seen = HashSet::new();
        toolkits.retain(|toolkit| seen.insert(self.machine.real(&toolkit.root)));
        Ok(toolkits)
    }

    /// The toolkit to compile with, and its `nvcc`. One for the major version given to
    /// [`Search::cuda`] is preferred, but `CUDA_HOME` always decides.
    ///
    /// # Errors
    ///
    /// If no toolkit has a compiler, or `CUDA_HOME` is set and has none.
    pub fn compiler(&self) -> Result<(PathBuf, Toolkit), Error> {
        let mut toolkits = self.toolkits()?;
        let home = self.machine.dir("CUDA_HOME");
        if home.is_some() {
            toolkits.truncate(1);
        }
        toolkits.sort_by_key(|toolkit| {
            self.cuda.is_some() && toolkit.version.map(|v| v.major) != self.cuda
        });
        let compiler = toolkits
            .into_iter()
            .find_map(|toolkit| Some((toolkit.nvcc.clone()?, toolkit)));
        compiler.ok_or_else(|| match home {
            Some(home) => self.bad_setting("CUDA_HOME".to_owned(), home, "bin/nvcc"),
            None => {
                let places = self
                    .toolkit_places()
                    .into_iter()
                    .map(|(origin, root)| format!("{} ({origin})", root.display()));
                Error::NoToolkit {
                    tried: ["CUDA_HOME (not set)".to_owned(), "PATH".to_owned()]
                        .into_iter()
                        .chain(places)
                        .collect(),
                }
            }
        })
    }

    pub(super) fn toolkit_version(&self) -> Option<Version> {
        self.toolkits().ok()?.first()?.version
    }

    fn toolkit_places(&self) -> Vec<(Origin, PathBuf)> {
        let machine = &self.machine;
        let wheels = |sites: Vec<(Origin, PathBuf)>| {
            sites.into_iter().flat_map(|(origin, site)| {
                self.wheel_roots(&site)
                    .map(move |root| (origin.clone(), root))
            })
        };
        let named = |origin, variable| machine.dir(variable).map(|root| (origin, root));
        let of_compiler = |dir: &PathBuf| {
            let nvcc = machine.real(&dir.join("nvcc"))?;
            Some((Origin::Path("PATH"), nvcc.parent()?.parent()?.to_owned()))
        };
        let versioned = machine
            .list(&machine.path("/usr/local"), "cuda-")
            .into_iter();
        let hpc_sdk = places::hpc_sdk_releases(machine).into_iter();

        let mut found = Vec::new();
        found.extend(named(Origin::Path("CUDA_PATH"), "CUDA_PATH"));
        found.extend(machine.dirs("PATH").iter().filter_map(of_compiler));
        found.extend(named(Origin::Conda, "CONDA_PREFIX"));
        found.push((Origin::System, machine.path("/usr/local/cuda")));
        found.extend(wheels(places::active_sites(machine)));
        found.extend(versioned.map(|(root, _)| (Origin::System, root)));
        found.extend(["/opt/cuda", "/usr"].map(|root| (Origin::System, machine.path(root))));
        found.extend(wheels(places::other_sites(machine)));
        found.extend(hpc_sdk.map(|release| (Origin::HpcSdk, release.join("cuda"))));
        found
    }

    fn wheel_roots(&self, site: &Path) -> impl Iterator<Item = PathBuf> + use<> {
        let nvidia = site.join("nvidia");
        let numbered = self
            .machine
            .list(&nvidia, "cu")
            .into_iter()
            .filter(|(_, rest)| rest.parse::<u32>().is_ok());
        numbered
            .map(|(root, _)| root)
            .chain([nvidia.join("cuda_runtime")])
    }
}
