//! Every copy of a library, and which one wins.

use super::places::{Place, Places};
use super::{Install, Origin, Search};
use crate::{Component, Error, Include};

/// Every copy of a library that a search found, and which one wins.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Report {
    /// The copy to use, or why there is none.
    pub chosen: Result<Install, Error>,
    /// The other copies, each with the reason why it lost.
    pub others: Vec<Install>,
    /// The headers to build against: the chosen copy's, or those that `X_INCLUDE_DIR` names.
    pub include: Option<Include>,
}

impl Search {
    /// Finds every copy of a library and chooses among them.
    pub fn find(&self, component: Component) -> Report {
        let settings = self.settings(component);
        let forced_include = self.forced_include(component);
        let places = [
            Places::of_lib_dir(self, component),
            Places::of_home(self, component),
            Places::usual(self, component),
        ]
        .concat();
        let all_headers: Vec<_> = places
            .iter()
            .filter_map(|place| Some((place, place.include(&self.machine, component)?)))
            .collect();

        let setting = self.setting(component).map(Origin::Setting);
        let mut chosen = None::<Install>;
        let mut first_refusal = None;
        let mut others = Vec::new();
        for mut install in self.installs(component, &places) {
            pair(&mut install, &all_headers);
            let eligible = setting
                .as_ref()
                .is_none_or(|setting| *setting == install.origin);
            match (self.admit(&mut install), &chosen, &setting) {
                (Err(refusal), ..) => {
                    install.reason = refusal.reason;
                    first_refusal = first_refusal.or(eligible.then_some(refusal.error));
                }
                (Ok(()), _, Some(setting)) if !eligible => {
                    install.reason = format!("{setting} is set")
                }
                (Ok(()), Some(winner), _) if winner.origin == install.origin => {
                    install.reason = format!("{} comes first", winner.lib_dir().display());
                }
                (Ok(()), Some(winner), _) => {
                    install.reason = format!("the copy from {} comes first", winner.origin);
                    if matches!(install.origin, Origin::Path(_)) {
                        let home = component.variable("HOME");
                        install.reason += &format!("; set {home} to use this one");
                    }
                }
                (Ok(()), None, _) => {
                    install.reason = self.why_chosen(&install);
                    chosen = Some(install);
                    continue;
                }
            }
            others.push(install);
        }

        let include = forced_include.clone().ok().flatten();
        let chosen = match (settings.and(forced_include), chosen) {
            (Ok(_), Some(install)) => Ok(Install {
                include: include.clone().or(install.include),
                ..install
            }),
            (Ok(_), None) => Err(first_refusal.unwrap_or_else(|| self.not_found(component))),
            (Err(error), chosen) => {
                let reason = "a setting leads nowhere".to_owned();
                others.splice(..0, chosen.map(|install| Install { reason, ..install }));
                Err(error)
            }
        };
        Report {
            include: chosen
                .as_ref()
                .map_or(include, |install| install.include.clone()),
            chosen,
            others,
        }
    }

    fn forced_include(&self, component: Component) -> Result<Option<Include>, Error> {
        let variable = component.variable("INCLUDE_DIR");
        let Some(path) = self.machine.dir(&variable) else {
            return Ok(None);
        };
        let include = Include::read(&self.machine, component, &path);
        include.map(Some).ok_or_else(|| {
            self.bad_setting(
                variable,
                path,
                &format!("{component} header with a version"),
            )
        })
    }

    fn why_chosen(&self, install: &Install) -> String {
        let place = match &install.origin {
            Origin::Setting(variable) => format!("{variable} is set"),
            origin => format!("first usable copy, from {origin}"),
        };
        let Some(major) = install.cuda.map(|cuda| cuda.major) else {
            return place;
        };
        if self.cuda == Some(major) {
            format!("{place}; built for CUDA {major}, which is wanted")
        } else if self
            .toolkit_version()
            .is_some_and(|toolkit| toolkit.major == major)
        {
            format!("{place}; built for CUDA {major}, like the toolkit")
        } else {
            place
        }
    }
}

/// Gives a library whose own headers are missing, or of another release, the right ones from
/// another place.
fn pair(install: &mut Install, headers: &[(&Place, Include)]) {
    if install
        .include
        .as_ref()
        .is_some_and(|own| install.matches(own))
    {
        return;
    }
    let fits = |(place, include): &&(&Place, Include)| {
        install.matches(include)
            && place
                .cuda
                .zip(install.cuda)
                .is_none_or(|(a, b)| a.major == b.major)
    };
    if let Some((_, include)) = headers.iter().find(fits) {
        install.include = Some(include.clone());
    }
}
