//! Compiling a `.cu` file that calls NVSHMEM, from a build script.

mod nvcc;

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpucomm_locate::{Component, Error, Search};

use crate::toolchain::requested_architectures;
use crate::{DeviceToolchain, cargo};

/// The variables that nvcc itself reads.
const NVCC_VARIABLES: [&str; 3] = ["NVCC_APPEND_FLAGS", "NVCC_CCBIN", "NVCC_PREPEND_FLAGS"];

/// Compiles a `.cu` file and device-links it with NVSHMEM.
///
/// ```no_run
/// // build.rs
/// fn main() -> Result<(), Box<dyn std::error::Error>> {
///     Ok(gpucomm_build::Kernel::new("kernels/ring.cu").architectures([80, 90]).compile()?)
/// }
/// ```
///
/// The program then embeds it with `nvshmem::include_device_code!("ring")`. It is compiled again
/// when the file, or one that it includes, changes.
#[derive(Clone, Debug)]
#[must_use]
pub struct Kernel {
    source: PathBuf,
    architectures: Option<Vec<u32>>,
    flags: Vec<OsString>,
    is_optional: bool,
}

impl Kernel {
    /// The file to compile, relative to the package. Its stem names the result.
    pub fn new(source: impl Into<PathBuf>) -> Self {
        Self {
            source: source.into(),
            architectures: None,
            flags: Vec::new(),
            is_optional: false,
        }
    }

    /// The compute capabilities to build for, such as 90 for Hopper.
    ///
    /// The default is every generation that both nvcc and NVSHMEM have. The variable
    /// `GPUCOMM_CUDA_ARCHS` beats both.
    pub fn architectures(mut self, architectures: impl IntoIterator<Item = u32>) -> Self {
        self.architectures = Some(architectures.into_iter().collect());
        self
    }

    /// Passes an argument to nvcc, such as `-Iinclude` or `-DTILE=64`.
    pub fn flag(mut self, flag: impl Into<OsString>) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Lets the build go on, with a warning, where there is no nvcc or no NVSHMEM to suit it.
    /// Loading the code then fails. A setting that leads nowhere, or an error in the file, still stops it.
    pub fn optional(mut self) -> Self {
        self.is_optional = true;
        self
    }

    /// Compiles the file into cargo's `OUT_DIR`.
    ///
    /// # Errors
    ///
    /// With every place tried if nvcc or NVSHMEM is missing, and with nvcc's own messages if the
    /// file does not compile or link.
    pub fn compile(&self) -> Result<()> {
        let (out_dir, search) = (cargo::out_dir()?, cargo::search(Component::Nvshmem));
        NVCC_VARIABLES.into_iter().for_each(cargo::watch_variable);
        let mut kernel = self.clone();
        kernel.architectures = requested_architectures()?.or(kernel.architectures);
        let outcome = kernel.build(&search, &out_dir)?;
        outcome
            .inputs
            .iter()
            .for_each(|input| cargo::watch_file(input));
        cargo::warn(outcome.warnings.trim());
        Ok(())
    }

    fn build(&self, search: &Search, out_dir: &Path) -> Result<Outcome> {
        let source = self.source.display();
        ensure!(
            self.source.is_file(),
            "the kernel file {source} does not exist"
        );
        ensure!(
            self.architectures != Some(Vec::new()),
            "no architecture is given for {source}"
        );
        let mut name = self.source.file_stem().unwrap_or_default().to_owned();
        name.push(".fatbin");
        let output = out_dir.join(name);

        let error = match DeviceToolchain::find_with(search) {
            Ok(toolchain) => return nvcc::build(&toolchain, self, &output),
            Err(error) => error,
        };
        if !self.is_optional || matches!(error.downcast_ref(), Some(Error::BadSetting { .. })) {
            return Err(error.context(format!("cannot compile {source}")));
        }
        fs::write(&output, []).with_context(|| format!("cannot write {}", output.display()))?;
        let reason = error.to_string();
        let warnings = format!(
            "{source} is left out: {}",
            reason.lines().next().unwrap_or_default()
        );
        Ok(Outcome {
            inputs: vec![self.source.clone()],
            warnings,
        })
    }
}

/// What cargo is to be told.
#[derive(Debug)]
struct Outcome {
    inputs: Vec<PathBuf>,
    warnings: String,
}

#[cfg(test)]
mod tests;
