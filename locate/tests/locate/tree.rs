//! A made-up machine.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use gpucomm_locate::{Component, Error, Install, Search, Version};
use tempfile::TempDir;

pub const SITE: &str = "lib/python3.12/site-packages";

pub fn v(text: &str) -> Version {
    text.parse().unwrap()
}

pub struct Tree(TempDir);

impl Tree {
    pub fn new() -> Self {
        Self(TempDir::with_prefix("a machine").unwrap())
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path.trim_start_matches('/'))
    }

    pub fn search(&self) -> Search {
        Search::new().env_clear().root(self.0.path()).arch("x86_64")
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) -> &Self {
        fs::write(self.creatable(path), contents).unwrap();
        self
    }

    pub fn link(&self, path: &str, target: impl AsRef<Path>) -> &Self {
        symlink(target, self.creatable(path)).unwrap();
        self
    }

    pub fn creatable(&self, path: &str) -> PathBuf {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn headers(&self, component: Component, dir: &str, version: &str) -> &Self {
        let Version {
            major,
            minor,
            patch,
        } = v(version);
        let (file, prefix, suffix) = match component {
            Component::Nccl => ("nccl.h", "NCCL", ""),
            Component::Nvshmem if major == 2 => ("nvshmem_version.h", "NVSHMEM_VENDOR", "_VERSION"),
            Component::Nvshmem if minor < 9 => {
                ("non_abi/nvshmem_version.h", "NVSHMEM_VENDOR", "_VERSION")
            }
            Component::Nvshmem => ("c_api/nvshmem_version.h", "NVSHMEM_VENDOR", "_VERSION"),
            _ => ("gdrapi.h", "GDR_API", "_VERSION"),
        };
        let parts = [("MAJOR", major), ("MINOR", minor), ("PATCH", patch)];
        self.write(
            &format!("{dir}/{file}"),
            parts
                .map(|(part, n)| format!("#define {prefix}_{part}{suffix} {n}\n"))
                .concat(),
        )
    }

    /// A file with the strings by which the real library names itself.
    pub fn library(&self, component: Component, dir: &str, version: &str, cuda: &str) -> &Self {
        let text = match component {
            Component::Nccl => format!("\0NCCL version %d\0NCCL version {version}+cuda{cuda}\0"),
            Component::Nvshmem => format!("\0toolkit/r{cuda}/src\0NVSHMEM v{version}\0"),
            _ => String::new(),
        };
        self.write(&format!("{dir}/{}", component.sonames()[0]), text)
    }

    pub fn prefix(&self, component: Component, prefix: &str, version: &str, cuda: &str) -> &Self {
        self.headers(component, &format!("{prefix}/include"), version)
            .library(component, &format!("{prefix}/lib"), version, cuda)
    }

    pub fn wheel(&self, component: Component, site: &str, version: &str, cuda: &str) -> &Self {
        let id = component.id();
        self.write(
            &format!(
                "{site}/nvidia_{id}_cu{}-{version}.dist-info/METADATA",
                v(cuda).major
            ),
            "",
        )
        .prefix(component, &format!("{site}/nvidia/{id}"), version, cuda)
    }

    pub fn toolkit(&self, root: &str, code: u32) -> &Self {
        self.write(
            &format!("{root}/include/cuda.h"),
            format!("#define CUDA_VERSION {code}\n"),
        )
        .write(&format!("{root}/bin/nvcc"), "")
    }

    /// Checks that the library is in the prefix's `lib`, and the headers in its `include`.
    #[track_caller]
    pub fn assert_in(&self, install: &Install, prefix: &str) {
        self.assert_at(
            install,
            &format!("{prefix}/lib"),
            &format!("{prefix}/include"),
        );
    }

    /// Checks the folders of the library and of the headers.
    #[track_caller]
    pub fn assert_at(&self, install: &Install, lib_dir: &str, include_dir: &str) {
        assert_eq!(install.lib_dir(), self.path(lib_dir));
        assert_eq!(
            install.include.as_ref().map(|include| &include.dir),
            Some(&self.path(include_dir))
        );
    }
}

/// The outcomes of a search that most tests look at.
pub trait Outcome {
    fn chosen(&self, component: Component) -> Install;
    fn refusal(&self, component: Component) -> Error;

    #[track_caller]
    fn version(&self, component: Component) -> Version {
        self.chosen(component).version.unwrap()
    }
}

impl Outcome for Search {
    #[track_caller]
    fn chosen(&self, component: Component) -> Install {
        self.find(component).chosen.unwrap()
    }

    #[track_caller]
    fn refusal(&self, component: Component) -> Error {
        self.find(component).chosen.unwrap_err()
    }
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "no {part:?} in: {text}");
    }
}
