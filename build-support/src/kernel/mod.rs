//! Compiling CUDA files from a build script.

mod library;
mod nvcc;
mod step;
mod tools;

use std::ffi::OsString;
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpucomm_locate::{Component, Error, Search};

use crate::architecture::{self, Architecture};
use crate::cargo;
use step::Outcome;
use tools::Tools;

/// Compiles CUDA files into one piece of device code, or into a static library.
///
/// ```no_run
/// // build.rs
/// fn main() -> Result<(), Box<dyn std::error::Error>> {
///     Ok(gpucomm_build::Kernel::new("kernels/ring.cu").architectures([80, 90]).compile()?)
/// }
/// ```
///
/// The program then embeds it with `nvshmem::include_device_code!("ring")`. A file is compiled again
/// when it, one that it includes, or a setting changes.
#[derive(Clone, Debug)]
#[must_use]
pub struct Kernel {
    name: String,
    sources: Vec<PathBuf>,
    architectures: Option<Vec<String>>,
    flags: Vec<OsString>,
    link_flags: Vec<OsString>,
    uses_nvshmem: bool,
    uses_nccl: bool,
    is_optional: bool,
}

impl Kernel {
    /// The first file to compile, relative to the package. Its stem names the result.
    pub fn new(source: impl Into<PathBuf>) -> Self {
        let source = source.into();
        let stem = source.file_stem().unwrap_or_default();
        Self {
            name: stem.to_string_lossy().into_owned(),
            sources: vec![source],
            architectures: None,
            flags: Vec::new(),
            link_flags: Vec::new(),
            uses_nvshmem: true,
            uses_nccl: false,
            is_optional: false,
        }
    }

    /// Adds a file. The files are device-linked, so each may call the `__device__` functions of another.
    pub fn file(mut self, source: impl Into<PathBuf>) -> Self {
        self.sources.push(source.into());
        self
    }

    /// Gives the result another name.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Adds a folder to search for included files.
    pub fn include(self, folder: impl AsRef<Path>) -> Self {
        self.flag("-I").flag(folder.as_ref())
    }

    /// Defines a macro.
    pub fn define(self, name: &str, value: impl Display) -> Self {
        // nvcc would take a comma for the start of another macro.
        self.flag(format!("-D{name}={value}").replace(',', r"\,"))
    }

    /// Passes an argument to nvcc when it compiles, such as `--use_fast_math` or `-std=c++20`.
    pub fn flag(mut self, flag: impl Into<OsString>) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Passes an argument to nvcc when it device-links, such as the path of another archive.
    pub fn link_flag(mut self, flag: impl Into<OsString>) -> Self {
        self.link_flags.push(flag.into());
        self
    }

    /// The architectures to build for, such as `[80, 90]` or `["90a", "100f"]`.
    ///
    /// The default is every generation from Volta on that nvcc has, and NVSHMEM if it is used. The
    /// variable `GPUCOMM_CUDA_ARCHS` beats both, but its `90` stands for a `90a` that is given here.
    pub fn architectures(mut self, architectures: impl IntoIterator<Item = impl Display>) -> Self {
        self.architectures = Some(architectures.into_iter().map(|it| it.to_string()).collect());
        self
    }

    /// Whether the code gets NVSHMEM's headers, and is device-linked with it. The default is true.
    pub fn nvshmem(mut self, is_used: bool) -> Self {
        self.uses_nvshmem = is_used;
        self
    }

    /// Whether the code is built for NCCL's device API. The default is false.
    pub fn nccl(mut self, is_used: bool) -> Self {
        self.uses_nccl = is_used;
        self
    }

    /// Lets [`compile`](Self::compile) go on, with a warning, where there is no nvcc or no library to
    /// suit it. Loading the code then fails. A setting that leads nowhere, or an error in a file, still
    /// stops it.
    pub fn optional(mut self) -> Self {
        self.is_optional = true;
        self
    }

    /// Compiles the device code into cargo's `OUT_DIR`, for `include_device_code!`. Host code is left out.
    ///
    /// # Errors
    ///
    /// With every place tried if nvcc or a library is missing, with the remedy if nvcc, the host
    /// compiler and the architectures do not fit, and with nvcc's own messages if a file does not
    /// compile or link.
    pub fn compile(&self) -> Result<()> {
        self.for_cargo(Self::build)
    }

    /// Compiles host and device code into a static library, and has cargo link it with the CUDA
    /// runtime and the libraries that it uses. Declare its launchers in an `extern "C"` block.
    ///
    /// Each `World` initializes the library's device code. With NVSHMEM, also call
    /// [`add_nvshmem_rpath`](crate::add_nvshmem_rpath) in the build script of the program.
    ///
    /// # Errors
    ///
    /// As for [`compile`](Self::compile), even if the kernel is optional, and if binutils are missing.
    pub fn compile_library(&self) -> Result<()> {
        self.for_cargo(Self::build_library)
    }

    fn for_cargo(&self, build: fn(&Self, &Search, &Path) -> Result<Outcome>) -> Result<()> {
        let out_dir = cargo::out_dir()?;
        // Each call has cargo watch one library's variables. The searches are the same.
        let [search, _] = [Component::Nvshmem, Component::Nccl].map(cargo::search);
        step::VARIABLES.into_iter().for_each(cargo::watch_variable);
        let mut kernel = self.clone();
        if let Some(set) = architecture::requested()? {
            let own = self.own_architectures()?.unwrap_or_default();
            kernel = kernel.architectures(set.into_iter().map(|it| it.refined_by(&own)));
        }
        let outcome = build(&kernel, &search, &out_dir)?;
        let foreign = outcome.inputs.iter().filter(|it| !it.starts_with(&out_dir));
        foreign.for_each(|input| cargo::watch_file(input));
        (outcome.links.iter()).for_each(|line| println!("cargo::rustc-link-{line}"));
        cargo::warn(outcome.warnings.trim());
        Ok(())
    }

    fn build(&self, search: &Search, out_dir: &Path) -> Result<Outcome> {
        self.check()?;
        let (name, output) = (&self.name, out_dir.join(format!("{}.fatbin", self.name)));
        let error = match Tools::find(search, self) {
            Ok(tools) => return nvcc::Nvcc::new(&tools, self, out_dir, "code")?.fatbin(&output),
            Err(error) => error,
        };
        if !self.is_optional || matches!(error.downcast_ref(), Some(Error::BadSetting { .. })) {
            return Err(error.context(format!("cannot compile {name}")));
        }
        fs::write(&output, []).with_context(|| format!("cannot write {}", output.display()))?;
        let reason = error.to_string();
        let reason = reason.lines().next().unwrap_or_default();
        Ok(Outcome {
            inputs: self.sources.clone(),
            warnings: format!("the device code {name} is left out: {reason}"),
            links: Vec::new(),
        })
    }

    fn build_library(&self, search: &Search, out_dir: &Path) -> Result<Outcome> {
        self.check()?;
        let tools = Tools::find(search, self);
        let tools = tools.with_context(|| format!("cannot compile {}", self.name))?;
        library::build(&nvcc::Nvcc::new(&tools, self, out_dir, "library")?)
    }

    fn check(&self) -> Result<()> {
        let name = &self.name;
        for source in &self.sources {
            let file = source.display();
            ensure!(source.is_file(), "the kernel file {file} does not exist");
        }
        ensure!(
            !name.is_empty() && !name.contains('/'),
            "{name:?} cannot name a file; give the kernel another with `name`"
        );
        ensure!(
            self.own_architectures()? != Some(Vec::new()),
            "no architecture is given for {name}"
        );
        Ok(())
    }

    /// The objects and archives among the flags of the link.
    fn link_files(&self) -> impl Iterator<Item = PathBuf> {
        (self.link_flags.iter().map(PathBuf::from)).filter(|flag| flag.is_file())
    }

    fn own_architectures(&self) -> Result<Option<Vec<Architecture>>> {
        let parse = |list: &Vec<String>| list.iter().map(|it| it.parse()).collect();
        self.architectures.as_ref().map(parse).transpose()
    }
}

#[cfg(test)]
mod tests;
