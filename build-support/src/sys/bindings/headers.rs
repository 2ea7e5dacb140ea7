//! An install's headers, made readable without a CUDA toolkit.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpucomm_locate::Component;

use super::abi::{ASSERTION, Abi};

/// The CUDA headers that the libraries include. Each is replaced by our `cuda.h`.
const CUDA_HEADERS: &[&str] = &[
    "cuda.h",
    "cuda_runtime.h",
    "cuda_runtime_api.h",
    "cuda_fp16.h",
    "cuda_bf16.h",
    "cuda_fp8.h",
    "cuda/std/climits",
    "cuda/std/cstddef",
    "cuda/std/cstdint",
];

/// What the C compiler says of a set of layouts.
#[derive(Debug, PartialEq, Eq)]
pub enum Layouts {
    /// It lays out every struct in the same way.
    Confirmed,
    /// It does not; these are its complaints.
    Differ(Vec<String>),
    /// It is missing, or cannot read the headers, for this reason.
    Unchecked(String),
}

/// An install's headers, made readable without a CUDA toolkit.
#[derive(Debug)]
pub struct Headers {
    pub(super) component: Component,
    include_dir: PathBuf,
    scratch: PathBuf,
}

impl Headers {
    /// Prepares to read the headers in `include_dir`, writing what that takes into `scratch`.
    pub fn new(component: Component, include_dir: &Path, scratch: &Path) -> Result<Self> {
        let headers = Self {
            component,
            include_dir: include_dir.to_owned(),
            scratch: scratch.to_owned(),
        };
        fs::create_dir_all(scratch.join("cuda/std"))?;
        for name in CUDA_HEADERS {
            fs::write(scratch.join(name), include_str!("cuda.h"))?;
        }
        let includes: String = headers
            .entry_points()
            .iter()
            .flat_map(|name| ["#include <", name, ">\n"])
            .collect();
        fs::write(headers.wrapper(), includes)?;
        Ok(headers)
    }

    /// The headers that declare the host API, which NVSHMEM has moved twice.
    fn entry_points(&self) -> &'static [&'static str] {
        let has = |name| self.include_dir.join(name).is_file();
        match self.component {
            Component::Nccl => &["nccl.h"],
            Component::Gdrcopy => &["gdrapi.h"],
            _ if has("c_api/nvshmemx_collective_launch_apis.h") => {
                &["nvshmem_host.h", "c_api/nvshmemx_collective_launch_apis.h"]
            }
            _ if has("nvshmem_host.h") => &["nvshmem_host.h"],
            _ if has("host/nvshmem_api.h") => &["host/nvshmem_api.h", "host/nvshmemx_api.h"],
            _ => &["nvshmem_api.h", "nvshmemx_api.h"],
        }
    }

    /// A header that includes the whole host API.
    pub fn wrapper(&self) -> PathBuf {
        self.scratch.join("wrapper.h")
    }

    /// What clang and gcc alike need to read the headers.
    pub fn flags(&self) -> Result<Vec<String>> {
        let language = match self.component {
            Component::Nvshmem => ["-xc++", "-std=c++17"],
            _ => ["-xc", "-std=gnu11"],
        };
        let mut flags = Vec::from(language.map(String::from));
        // NCCL's own build defines this, and its header hides a function without it.
        flags.push("-DNCCL_OS_LINUX".to_owned());
        for dir in [&self.scratch, &self.include_dir] {
            let dir = dir
                .to_str()
                .with_context(|| format!("{} is not valid UTF-8", dir.display()))?;
            flags.push(format!("-I{dir}"));
        }
        Ok(flags)
    }

    /// Asks the C compiler whether it lays out these headers' structs as `abi` says. Nothing is
    /// run, so this works for another target too.
    pub fn check_layouts(&self, abi: &Abi, compiler: &cc::Build) -> Result<Layouts> {
        let source = self.scratch.join("layouts.c");
        fs::write(
            &source,
            format!("#include \"wrapper.h\"\n{}", abi.c_assertions()),
        )?;
        let flags = self.flags()?;
        let run = || -> Result<_> {
            let mut command = compiler.try_get_compiler()?.to_command();
            Ok(command
                .args(flags)
                .args(["-fsyntax-only", "-w"])
                .arg(&source)
                .env("LC_ALL", "C")
                .output()?)
        };
        let messages = match run() {
            Ok(output) if output.status.success() => return Ok(Layouts::Confirmed),
            Ok(output) => String::from_utf8_lossy(&output.stderr).into_owned(),
            Err(error) => return Ok(Layouts::Unchecked(error.to_string())),
        };
        let errors = || messages.lines().filter(|line| line.contains("error"));
        let differences: Vec<_> = errors()
            .filter_map(|line| line.get(line.find(ASSERTION)?..))
            .map(|message| message.trim_end_matches('"').to_owned())
            .collect();
        if differences.is_empty() {
            let reason = errors().next().unwrap_or("it failed");
            return Ok(Layouts::Unchecked(reason.to_owned()));
        }
        Ok(Layouts::Differ(differences))
    }
}
