//! Which build to install.

use anyhow::{Result, bail};
use gpucomm_locate::{ALLOW_INCOMPATIBLE, Combination, Component, Driver, Search, Status, Version};
use itertools::Itertools;

use crate::compat::Build;
use crate::machine::Nvml;

/// The major versions of CUDA that there are packages for.
const PACKAGED: [u32; 3] = [13, 12, 11];

/// What a build has to fit.
#[derive(Default)]
pub(super) struct Host {
    driver: Option<Driver>,
    /// The compute capability of the oldest GPU.
    gpu: Option<Version>,
    toolkit: Option<Version>,
    allows_incompatible: bool,
    /// conda-forge has builds that NVIDIA does not publish.
    uses_conda: bool,
}

impl Host {
    pub fn detect(uses_conda: bool) -> Self {
        let search = Search::new();
        Self {
            driver: Driver::query().or_else(|| search.detected_driver()),
            gpu: Nvml::ask().ok().and_then(|nvml| nvml.oldest_gpu()),
            toolkit: search
                .toolkits()
                .ok()
                .and_then(|toolkits| toolkits.first()?.version),
            allows_incompatible: search.allows_incompatible(),
            uses_conda,
        }
    }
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
    /// A patch number of zero in `wanted` stands for the whole series.
    pub fn new(
        component: Component,
        wanted: Option<Build>,
        cuda: Option<u32>,
        host: &Host,
    ) -> Result<Self> {
        let version = wanted.map(|build| build.version);
        let asked = cuda.or_else(|| Some(wanted?.cuda?.major));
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
            // Unless it is asked for, a build that is known to exist is the better choice.
            let combination = match host.uses_conda && majors.len() == 1 {
                true => combination.installed(),
                false => combination,
            };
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
            bail!(
                "no build of {component} fits. {} To install one all the same, set {ALLOW_INCOMPATIBLE}=1.",
                nearest.iter().join(" ")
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
        let wanted = version.map(str::parse).transpose()?;
        let plan = Plan::new(Component::Nccl, wanted, None, host)?;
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
    fn conda_is_asked_for_a_build_that_nvidia_does_not_publish() {
        let wanted = Some("2.27.3+cuda11.8");
        assert!(nccl(wanted, &host(580)).is_err());
        let conda = Host {
            uses_conda: true,
            ..host(580)
        };
        assert_eq!(nccl(wanted, &conda).unwrap().0, 11);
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
