//! The GPUs to compile for.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::str::FromStr;
use std::{env, fmt};

use anyhow::{Context, Result, ensure};

use crate::cargo;

/// Replaces the architectures that a build script asks for, as in `90,100`.
pub(crate) const VARIABLE: &str = "GPUCOMM_CUDA_ARCHS";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Architecture {
    /// The compute capability, such as 90.
    pub number: u32,
    /// `a` for the features of that one GPU, `f` for those of its family, or nothing.
    suffix: &'static str,
}

impl Architecture {
    /// Code that asks for a GPU's own features would not compile without them.
    pub fn refined_by(self, own: &[Self]) -> Self {
        let refines = |it: &&Self| it.number == self.number && self.suffix.is_empty();
        *own.iter().find(refines).unwrap_or(&self)
    }

    /// The argument that has nvcc make machine code for it.
    pub fn flag(self) -> String {
        format!("--generate-code=arch=compute_{self},code=sm_{self}")
    }
}

impl From<u32> for Architecture {
    fn from(number: u32) -> Self {
        Self { number, suffix: "" }
    }
}

impl FromStr for Architecture {
    type Err = anyhow::Error;

    /// Takes `90`, `9.0` and `sm_90`, each with a suffix or without.
    fn from_str(text: &str) -> Result<Self> {
        let suffix = ["a", "f"].into_iter().find(|it| text.ends_with(it));
        let suffix = suffix.unwrap_or_default();
        let digits = text[..text.len() - suffix.len()].trim_start_matches("sm_");
        let number = digits.replace('.', "").parse().ok();
        let number =
            number.with_context(|| format!("{text:?} is no architecture such as 80 or 90a"))?;
        Ok(Self { number, suffix })
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.number, self.suffix)
    }
}

/// The architectures that the user has set for all device code.
pub(crate) fn requested() -> Result<Option<Vec<Architecture>>> {
    cargo::watch_variable(VARIABLE);
    let list = env::var(VARIABLE).ok().filter(|list| !list.is_empty());
    list.as_deref().map(parse_list).transpose()
}

fn parse_list(list: &str) -> Result<Vec<Architecture>> {
    let items = list.split([',', ';', ' ']).filter(|item| !item.is_empty());
    let parsed: Result<Vec<_>> = items.map(str::parse).collect();
    (parsed.ok().filter(|all| !all.is_empty()))
        .with_context(|| format!("{VARIABLE}={list} is not a list such as 80,90a"))
}

/// The compute capabilities that `nvcc` compiles for.
pub(crate) fn known_to(nvcc: &Path) -> Result<BTreeSet<u32>> {
    let remedy = || {
        let nvcc = nvcc.display();
        format!(
            "{nvcc} is no working nvcc of CUDA 11.1 or newer; set CUDA_HOME to a toolkit with one"
        )
    };
    let listed = Command::new(nvcc).arg("--list-gpu-code").output();
    let listed = listed.with_context(remedy)?.stdout;
    let number = |line: &str| line.strip_prefix("sm_")?.parse().ok();
    let known = BTreeSet::from_iter(String::from_utf8_lossy(&listed).lines().filter_map(number));
    ensure!(!known.is_empty(), remedy());
    Ok(known)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(all: impl IntoIterator<Item = Architecture>) -> Vec<String> {
        all.into_iter().map(|it| it.to_string()).collect()
    }

    #[test]
    fn architectures_are_read_as_people_write_them() {
        let all = parse_list("80, 9.0;sm_100 9.0a sm_100f").unwrap();
        assert_eq!(names(all), ["80", "90", "100", "90a", "100f"]);
        for list in ["hopper", ",", "a", "90b"] {
            assert!(parse_list(list).is_err(), "{list}");
        }
    }

    #[test]
    fn the_variable_keeps_the_features_that_the_code_asks_for() {
        let (own, set) = (parse_list("90a 100f").unwrap(), parse_list("80 90 100a"));
        let refined = set.unwrap().into_iter().map(|it| it.refined_by(&own));
        assert_eq!(names(refined), ["80", "90a", "100a"]);
    }
}
