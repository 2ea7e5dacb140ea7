//! Which releases work with which CUDA, driver and GPU.

mod releases;
mod rule;
mod rules;

use std::fmt;

use self::rule::Rule;
use self::rules::RULES;
use crate::{Component, Driver, Error, Version};

/// Set this variable to 1 to build with, and to load, a combination that the matrix fails.
#[doc(hidden)]
pub const ALLOW_INCOMPATIBLE: &str = "GPUCOMM_ALLOW_INCOMPATIBLE";

/// How well a combination works. The worse status is the greater.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    /// Nothing is known against it.
    Ok,
    /// It is untested, or has been reported to misbehave.
    Warn,
    /// It is known not to work.
    Fail,
}

impl Status {
    /// The worst status among `findings`.
    pub fn of(findings: &[Finding]) -> Self {
        findings
            .iter()
            .map(|finding| finding.status)
            .max()
            .unwrap_or(Self::Ok)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Warn => "warn",
            Self::Fail => "fail",
        })
    }
}

/// What one row of the matrix says about a combination.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub status: Status,
    /// The versions concerned, and what is known about them.
    pub detail: String,
    /// What would work. There is one unless the status is [`Status::Ok`].
    pub fix: Option<String>,
    /// Where the row comes from.
    pub source: &'static str,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.", self.detail)?;
        self.fix.iter().try_for_each(|fix| write!(f, " {fix}."))
    }
}

/// Versions that are to work together. What is left out is not judged.
///
/// ```
/// use gpucomm_locate::{Combination, Component, Status, Version};
///
/// let findings = Combination::new()
///     .library(Component::Nvshmem, Version::new(2, 6, 0))
///     .cuda(Version::new(12, 0, 0))
///     .judge();
/// assert_eq!(Status::of(&findings), Status::Fail);
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Combination {
    libraries: Vec<(Component, Version)>,
    cuda: Option<Version>,
    driver: Option<Driver>,
    gpu: Option<Version>,
    installed: bool,
}

impl Combination {
    /// A combination of nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a release of a library.
    pub fn library(mut self, component: Component, version: impl Into<Option<Version>>) -> Self {
        self.libraries
            .extend(version.into().map(|version| (component, version)));
        self
    }

    /// Sets the CUDA release that the libraries are built with.
    pub fn cuda(mut self, cuda: impl Into<Option<Version>>) -> Self {
        self.cuda = cuda.into();
        self
    }

    /// Sets the driver.
    pub fn driver(mut self, driver: impl Into<Option<Driver>>) -> Self {
        self.driver = driver.into();
        self
    }

    /// Sets the GPU's compute capability, such as 9.0 for Hopper.
    pub fn gpu(mut self, capability: impl Into<Option<Version>>) -> Self {
        self.gpu = capability.into();
        self
    }

    /// Says that these builds exist, so that it does not matter whether NVIDIA publishes them.
    pub fn installed(mut self) -> Self {
        self.installed = true;
        self
    }

    /// What the matrix says, worst first.
    pub fn judge(&self) -> Vec<Finding> {
        let mut findings: Vec<_> = RULES.iter().filter_map(|rule| rule.apply(self)).collect();
        findings.sort_by_key(|finding| std::cmp::Reverse(finding.status));
        findings
    }

    /// The command that installs the libraries for this driver.
    fn install_command(&self) -> Option<String> {
        let cuda = self.driver?.cuda_major()?;
        let wheels: Vec<_> = self
            .libraries
            .iter()
            .filter_map(|(component, _)| component.wheel(cuda))
            .collect();
        (!wheels.is_empty()).then(|| format!("pip install {}", wheels.join(" ")))
    }
}

/// The whole matrix as a Markdown table.
pub fn matrix_table() -> String {
    RULES
        .iter()
        .map(Rule::row)
        .fold(Rule::HEADING.to_owned(), |table, row| table + &row)
}

/// Checks that device code compiled against one NVSHMEM release can run with a host library.
///
/// # Errors
///
/// Unless both have the same major version, and the host's minor version is no older.
#[doc(hidden)]
pub fn check_device_code(device: Version, host: Version) -> Result<(), Error> {
    if device.major == host.major && device.minor <= host.minor {
        Ok(())
    } else {
        Err(Error::DeviceCode { device, host })
    }
}
