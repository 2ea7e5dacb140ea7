//! Whether the launchers on `PATH` speak the PMI that NVSHMEM is told to use.

use itertools::Itertools;

use super::check::Finding;
use super::facts::Facts;
use crate::machine::launchers::Launcher;

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    let Some(launchers) = &facts.launchers else {
        return vec![Finding::unknown("the saved tree does not list launchers")];
    };
    if launchers.is_empty() {
        return vec![Finding::pass(
            "none on PATH; `gpucomm run` serves for one host",
        )];
    }
    let describe = |launcher: &Launcher| match &launcher.dialects[..] {
        [] => Finding::pass(format!("{}: {}", launcher.command, launcher.product)),
        dialects => Finding::pass(format!(
            "{}: {}, speaks {}",
            launcher.command,
            launcher.product,
            dialects.join(", ")
        )),
    };
    let mut findings: Vec<_> = launchers.iter().map(describe).collect();

    // Our crates pass a unique id, which fits any launcher. These settings choose NVSHMEM's own PMI.
    let settings = &facts.settings;
    let by_default = settings
        .get("NVSHMEM_BOOTSTRAP")
        .filter(|mode| mode.eq_ignore_ascii_case("PMI"));
    if let Some(dialect) = settings.get("NVSHMEM_BOOTSTRAP_PMI").or(by_default) {
        let dialect = dialect.to_uppercase().replace("PMI2", "PMI-2");
        let (fitting, others): (Vec<_>, Vec<_>) = launchers
            .iter()
            .partition(|launcher| launcher.dialects.contains(&dialect));
        let commands =
            |launchers: &[&Launcher]| launchers.iter().map(|it| &it.command).join(" or ");
        if !others.is_empty() {
            let unset = "unset NVSHMEM_BOOTSTRAP NVSHMEM_BOOTSTRAP_PMI";
            findings.push(Finding::warn(
                format!("NVSHMEM is set to {dialect}; with that, under {} each rank is a job of its own", commands(&others)),
                if fitting.is_empty() { unset.into() } else { format!("start with {}, or: {unset}", commands(&fitting)) },
            ));
        }
    }
    findings
}
