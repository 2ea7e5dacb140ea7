//! One row of the matrix.

use super::{Combination, Finding, Status};
use crate::{Component, Version, driver};

/// The releases from one, and below another. Either end may be open.
#[derive(Debug, Clone, Copy)]
pub(super) struct Span(pub Option<Version>, pub Option<Version>);

impl Span {
    pub const ANY: Self = Self(None, None);

    pub const fn below(self, major: u32, minor: u32, patch: u32) -> Self {
        Self(self.0, Some(Version::new(major, minor, patch)))
    }

    fn is_any(self) -> bool {
        self.0.is_none() && self.1.is_none()
    }

    /// An unknown version lies only in the span of everything.
    fn holds(self, version: Option<Version>) -> bool {
        version.map_or(self.is_any(), |v| {
            self.0.is_none_or(|from| from <= v) && self.1.is_none_or(|below| v < below)
        })
    }

    fn describe(self, text: fn(Version) -> String) -> String {
        let next_patch = |v: Version| Version::new(v.major, v.minor, v.patch + 1);
        let next_minor = |v: Version| Version::new(v.major, v.minor + 1, v.patch);
        match self {
            Self(None, None) => String::new(),
            Self(Some(from), None) => format!("from {}", text(from)),
            Self(None, Some(below)) => format!("below {}", text(below)),
            Self(Some(from), Some(below)) if below == next_patch(from) => text(from),
            Self(Some(from), Some(below)) if from.patch == 0 && below == next_minor(from) => {
                text(from)
            }
            Self(Some(from), Some(below)) => {
                format!("from {}, below {}", text(from), text(below))
            }
        }
    }
}

/// A row, which applies to a combination that lies in all of its spans.
#[derive(Debug, Clone, Copy)]
pub(super) struct Rule {
    /// `None` for what holds of all CUDA code.
    pub library: Option<Component>,
    pub releases: Span,
    pub cuda: Span,
    pub driver: Span,
    pub gpu: Span,
    pub status: Status,
    pub fact: &'static str,
    /// `{library}`, `{oldest}` and `{newest}` stand for the library and its supported releases.
    pub fix: &'static str,
    pub source: &'static str,
    /// The row only says that NVIDIA publishes no such build.
    pub unpublished: bool,
}

impl Rule {
    pub const HEADING: &str = "| Library | Release | CUDA | Driver | GPU | Status | Why | Source |\n|---|---|---|---|---|---|---|---|\n";

    pub fn apply(&self, given: &Combination) -> Option<Finding> {
        let mut subjects = Vec::new();
        let mut fix = self.fix.to_owned();
        if let Some(library) = self.library {
            let concerned = |&&(component, version): &&_| {
                component == library && self.releases.holds(Some(version))
            };
            let (_, version) = given.libraries.iter().find(concerned)?;
            subjects.push(format!("{library} {version:#}"));
            fix = fix
                .replace("{library}", &library.to_string())
                .replace("{oldest}", &format!("{:#}", library.releases().oldest()))
                .replace("{newest}", &format!("{:#}", library.releases().newest()));
        }
        let applies = self.cuda.holds(given.cuda)
            && self
                .driver
                .holds(given.driver.map(|driver| driver.release()))
            && self.gpu.holds(given.gpu)
            && !(self.unpublished && given.installed);
        if !applies {
            return None;
        }
        if !self.cuda.is_any() {
            subjects.push(format!("CUDA {:#}", given.cuda?));
        }
        if !self.driver.is_any() {
            subjects.push(given.driver?.to_string());
        }
        if !self.gpu.is_any() {
            subjects.push(format!("a GPU of compute capability {:#}", given.gpu?));
        }

        let driver_too_old = self.library.is_none() && !self.driver.is_any();
        if driver_too_old && let Some(command) = given.install_command() {
            fix += &format!(", or use the build for this driver: `{command}`");
        }
        Some(Finding {
            status: self.status,
            detail: format!("{}: {}", subjects.join(" with "), self.fact),
            fix: (!fix.is_empty()).then_some(fix),
            source: self.source,
        })
    }

    pub fn row(&self) -> String {
        let short = |version| format!("{version:#}");
        let cells = [
            self.library
                .map_or("any".to_owned(), |library| library.to_string()),
            self.releases.describe(short),
            self.cuda.describe(short),
            self.driver.describe(driver::release_text),
            self.gpu.describe(short),
            self.status.to_string(),
            self.fact.to_owned(),
            self.source.to_owned(),
        ];
        format!("| {} |\n", cells.join(" | "))
    }
}
