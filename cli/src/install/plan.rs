//! Which build to install.

use std::str::FromStr;

use anyhow::{Result, bail};
use gpucomm_locate::{
    ALLOW_INCOMPATIBLE, Combination, Component, Driver, Error, Search, Status, Version,
};

use crate::compat::Build;

/// The major versions of CUDA that there are packages for.
const PACKAGED: [u32; 3] = [13, 12, 11];

/// What `--version` asks for. A patch number of zero stands for the whole series.
#[derive(Clone, Copy)]
pub(super) struct Wanted(Build);

impl FromStr for Wanted {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.parse().map(Self)
    }
}

/// What a build has to fit.
#[derive(Default)]
pub(super) struct Host {
    driver: Option<Driver>,
    /// The compute capability of the oldest GPU.
    gpu: Option<Version>,
    toolkit: Option<Version>,
    allows_incompatible: bool,
}

impl Host {
    pub fn detect() -> Self {
        let search = Search::new();
        Self {
            driver: Driver::query().or_else(|| search.detected_driver()),
            gpu: oldest_gpu(),
            toolkit: search
                .toolkits()
                .ok()
                .and_then(|toolkits| toolkits.first()?.version),
            allows_incompatible: search.allows_incompatible(),
        }
    }
}

fn oldest_gpu() -> Option<Version> {
    let nvml = nvml_wrapper::Nvml::init().ok()?;
    let capability = |index| {
        let capability = nvml
            .device_by_index(index)
            .ok()?
            .cuda_compute_capability()
            .ok()?;
        Some(Version::new(
            capability.major.try_into().ok()?,
            capability.minor.try_into().ok()?,
            0,
        ))
    };
    (0..nvml.device_count().ok()?).filter_map(capability).min()
}

/// A build to install.
pub(super) struct Plan {
    pub component: Component,
    /// The major version of CUDA.
    pub cuda: u32,
    /// Why that one.
    pub reason: String,
    /// The releases that will do, in the syntax that pip and conda share.
    pub releases: String,
}

impl Plan {
    pub fn new(
        component: Component,
        wanted: Option<Wanted>,
        cuda: Option<u32>,
        host: &Host,
    ) -> Result<Self> {
        let version = wanted.map(|Wanted(build)| build.version);
        let asked = cuda.or_else(|| Some(wanted?.0.cuda?.major));
        let toolkit = host
            .toolkit
            .map(|toolkit| toolkit.major)
            .filter(|major| PACKAGED.contains(major));
        // Kernels link best with the toolkit's own. Builds for CUDA 12 run on the most drivers.
        let majors: Vec<u32> = match asked {
            Some(major) => vec![major],
            None => toolkit
                .into_iter()
                .chain(host.driver.is_none().then_some(12))
                .chain(PACKAGED)
                .collect(),
        };
        let failures = |major| {
            // A package is built with a late release of its major version.
            let combination = Combination::new()
                .library(component, version)
                .cuda(Version::new(major, 8, 0));
            let mut findings = combination.driver(host.driver).gpu(host.gpu).judge();
            findings.retain(|finding| finding.status == Status::Fail);
            findings
        };
        let fitting = majors
            .iter()
            .copied()
            .find(|&major| failures(major).is_empty());
        let Some(cuda) = fitting.or(host.allows_incompatible.then_some(majors[0])) else {
            let nearest = majors
                .iter()
                .map(|&major| failures(major))
                .min_by_key(Vec::len)
                .unwrap_or_default();
            let reasons: Vec<_> = nearest.iter().map(ToString::to_string).collect();
            bail!(
                "no build of {component} fits. {} To install one all the same, set {ALLOW_INCOMPATIBLE}=1.",
                reasons.join(" ")
            );
        };

        let reason = match host.driver {
            _ if asked.is_some() => "as asked".to_owned(),
            _ if toolkit == Some(cuda) => "like the toolkit".to_owned(),
            Some(driver) => format!("for {driver}"),
            None => "there is no driver to go by; choose with --cuda".to_owned(),
        };
        let supported = component.supported();
        let releases = match version {
            Some(version) => format!("=={version:#}.*"),
            None => format!(">={:#},<{:#}", supported.start, supported.end),
        };
        Ok(Self {
            component,
            cuda,
            reason,
            releases,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(driver: u32) -> Host {
        Host {
            driver: Some(Driver::Release(Version::new(driver, 90, 0))),
            ..Host::default()
        }
    }

    fn nccl(version: Option<&str>, host: &Host) -> Result<(u32, String)> {
        let plan = Plan::new(
            Component::Nccl,
            version.map(str::parse).transpose()?,
            None,
            host,
        )?;
        Ok((plan.cuda, plan.releases))
    }

    #[test]
    fn the_driver_picks_the_newest_cuda_that_it_runs() {
        for (driver, cuda) in [(470, 11), (525, 12), (575, 12), (580, 13), (620, 13)] {
            assert_eq!(
                nccl(None, &host(driver)).unwrap(),
                (
                    cuda,
                    format!(">=2.12,<{:#}", Component::Nccl.supported().end)
                ),
                "{driver}"
            );
        }
        assert_eq!(nccl(None, &Host::default()).unwrap().0, 12);
    }

    #[test]
    fn a_release_with_no_build_for_that_cuda_gets_an_older_one() {
        assert_eq!(
            nccl(Some("v2.18.3-1"), &host(580)).unwrap(),
            (12, "==2.18.3.*".to_owned())
        );
        assert_eq!(nccl(Some("2.27.3"), &host(580)).unwrap().0, 12);
        assert_eq!(
            nccl(Some("2.27"), &host(580)).unwrap(),
            (13, "==2.27.*".to_owned())
        );
        assert_eq!(nccl(Some("2.28.9+cuda12.9"), &host(580)).unwrap().0, 12);
    }

    #[test]
    fn the_toolkit_counts_only_if_the_driver_runs_it() {
        let with_toolkit = |driver, major| Host {
            toolkit: Some(Version::new(major, 0, 0)),
            ..host(driver)
        };
        assert_eq!(nccl(None, &with_toolkit(580, 12)).unwrap().0, 12);
        assert_eq!(nccl(None, &with_toolkit(570, 13)).unwrap().0, 12);
    }

    #[test]
    fn volta_gets_no_build_for_cuda_13() {
        let volta = Host {
            gpu: Some(Version::new(7, 0, 0)),
            ..host(580)
        };
        assert_eq!(nccl(None, &volta).unwrap().0, 12);
    }

    #[test]
    fn a_release_that_the_driver_cannot_run_is_refused_with_one_that_it_can() {
        let error = nccl(Some("2.28.9"), &host(470)).unwrap_err().to_string();
        assert!(error.contains("2.21.5"), "{error}");
    }
}
