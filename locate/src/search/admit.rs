//! Whether a copy of a library may be used.

use super::{Install, Search};
use crate::{ALLOW_INCOMPATIBLE, Combination, Component, Error, Status};

/// Why a copy may not be used.
pub(crate) struct Refusal {
    /// For a list of copies.
    pub reason: String,
    /// For when there is no other copy.
    pub error: Error,
}

impl Search {
    /// Fills in the findings of `install`, and decides whether it may be used.
    pub(crate) fn admit(&self, install: &mut Install) -> Result<(), Box<Refusal>> {
        let component = install.component;
        let mut combination = Combination::new()
            .installed()
            .library(component, install.version);
        // GDRCopy's library holds no CUDA code.
        if component != Component::Gdrcopy {
            // The toolkit is a guess, and too weak a one to refuse a driver on.
            let guess = || self.toolkit_version().filter(|_| self.building);
            combination = match install.cuda {
                Some(cuda) => combination.cuda(cuda).driver(self.detected_driver()),
                None => combination.cuda(guess()),
            }
            .gpu(self.gpu);
        }
        install.findings = combination.judge();

        let path = install.library.clone();
        let refuse = |reason: String, remedy: String| {
            let error = Error::Incompatible {
                component,
                path: path.clone(),
                reason: format!("{reason} {remedy}"),
            };
            Err(Box::new(Refusal {
                reason: reason.trim_end_matches('.').to_owned(),
                error,
            }))
        };
        if let Some(arch) = install.arch.filter(|arch| *arch != self.machine.arch) {
            let reason = format!("built for {arch}, and the target is {}.", self.machine.arch);
            let home = component.variable("HOME");
            return refuse(reason, format!("Set {home} to a build for the target."));
        }
        if let (Some(built), Some(wanted)) = (install.cuda, self.cuda)
            && built.major != wanted
        {
            let built = built.major;
            let reason = format!("built for CUDA {built}, and CUDA {wanted} is wanted.");
            return refuse(reason, self.remedy(component));
        }
        if let (Some(found), Some(needed)) = (install.version, self.minimum)
            && found < needed
        {
            let error = Error::TooOld {
                component,
                needed,
                found,
                path,
            };
            let reason = format!("older than the {needed:#} that is needed");
            return Err(Box::new(Refusal { reason, error }));
        }
        if Status::of(&install.findings) == Status::Fail && !self.allows_incompatible() {
            let failures = install
                .problems()
                .filter(|finding| finding.status == Status::Fail);
            let reasons: Vec<_> = failures.map(ToString::to_string).collect();
            let remedy = format!("To try it all the same, set {ALLOW_INCOMPATIBLE}=1.");
            return refuse(reasons.join(" "), remedy);
        }
        Ok(())
    }

    /// Whether the user has overridden the matrix.
    #[doc(hidden)]
    pub fn allows_incompatible(&self) -> bool {
        self.switch(ALLOW_INCOMPATIBLE).unwrap_or(false)
    }

    /// Whether a variable says yes. Unset, it says no.
    pub(super) fn switch(&self, variable: &'static str) -> Result<bool, Error> {
        let value = self.machine.var(variable).map(|it| it.to_string_lossy());
        let value = value.as_deref().unwrap_or("0");
        match value.to_ascii_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Ok(true),
            "0" | "false" | "no" | "off" => Ok(false),
            _ => Err(Error::BadSwitch {
                variable,
                value: value.to_owned(),
            }),
        }
    }
}
