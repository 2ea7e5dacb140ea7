//! What a check found, and which uses of the machine that bears on.

use std::fmt::Display;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Pass,
    Unknown,
    Warn,
    Fail,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Use {
    OneGpu,
    SeveralGpus,
    Rdma,
    Gdrcopy,
}

impl Use {
    pub(super) const ALL: &[Self] = &[Self::OneGpu, Self::SeveralGpus, Self::Rdma, Self::Gdrcopy];
    /// The uses that go through NCCL or NVSHMEM.
    pub(super) const JOBS: &[Self] = &[Self::OneGpu, Self::SeveralGpus, Self::Rdma];
    /// The uses in which a GPU talks to another device.
    pub(super) const PEERS: &[Self] = &[Self::SeveralGpus, Self::Rdma];
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Finding {
    pub status: Status,
    pub detail: String,
    pub fix: Option<String>,
    /// Whether it rules out the uses that its check bears on.
    pub blocks: bool,
}

impl Finding {
    fn new(status: Status, detail: impl Into<String>) -> Self {
        Self {
            status,
            detail: detail.into(),
            fix: None,
            blocks: status == Status::Fail,
        }
    }

    pub(super) fn pass(detail: impl Into<String>) -> Self {
        Self::new(Status::Pass, detail)
    }

    pub(super) fn unknown(detail: impl Into<String>) -> Self {
        Self::new(Status::Unknown, detail)
    }

    pub(super) fn warn(detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(Status::Warn, detail).fix(fix)
    }

    /// Something that many good machines lack: only a warning, but its uses are out.
    pub(super) fn lacks(detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            blocks: true,
            ..Self::warn(detail, fix)
        }
    }

    pub(super) fn fail(detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(Status::Fail, detail).fix(fix)
    }

    pub(super) fn fix(mut self, fix: impl Into<String>) -> Self {
        self.fix = Some(fix.into());
        self
    }
}

impl From<&gpucomm_locate::Finding> for Finding {
    fn from(row: &gpucomm_locate::Finding) -> Self {
        let status = match row.status {
            gpucomm_locate::Status::Ok => Status::Pass,
            gpucomm_locate::Status::Warn => Status::Warn,
            gpucomm_locate::Status::Fail => Status::Fail,
        };
        Self {
            fix: row.fix.clone(),
            ..Self::new(status, &row.detail)
        }
    }
}

/// Puts the devices' names before their findings, and says once what holds for several.
pub(super) fn for_each_device<S: AsRef<str>>(
    findings: impl IntoIterator<Item = (S, Finding)>,
) -> Vec<Finding> {
    let mut groups: Vec<(Vec<String>, Finding)> = Vec::new();
    for (name, finding) in findings {
        let name = name.as_ref().to_owned();
        match groups.iter_mut().find(|(_, known)| *known == finding) {
            Some((names, _)) => names.push(name),
            None => groups.push((vec![name], finding)),
        }
    }
    let named = |(names, finding): (Vec<String>, Finding)| Finding {
        detail: format!("{}: {}", ranges(&names), finding.detail),
        ..finding
    };
    groups.into_iter().map(named).collect()
}

/// "GPU0-3, GPU6".
fn ranges(names: &[String]) -> String {
    let number = |name: &str| name.strip_prefix("GPU")?.parse::<u64>().ok();
    let follows = |a: &String, b: &String| {
        number(a).is_some() && number(a) == number(b).and_then(|b| b.checked_sub(1))
    };
    let range = |run: &[String]| match run {
        [first, .., last] => format!("{first}-{}", last.trim_start_matches("GPU")),
        _ => run.concat(),
    };
    names.chunk_by(follows).map(range).join(", ")
}

/// "a, b, c", or `None` for no names.
pub(super) fn list(names: impl IntoIterator<Item = impl Display>) -> Option<String> {
    Some(names.into_iter().join(", ")).filter(|list| !list.is_empty())
}

#[derive(Debug, Serialize)]
pub(super) struct Check {
    pub id: &'static str,
    pub section: &'static str,
    pub status: Status,
    /// One line for each finding, the worst first.
    pub detail: String,
    pub fix: Option<String>,
    #[serde(skip)]
    pub uses: &'static [Use],
    /// The finding that rules out `uses`.
    #[serde(skip)]
    pub blocker: Option<String>,
}

/// The checks of one part of the report.
pub(super) struct Section<'a> {
    name: &'static str,
    checks: &'a mut Vec<Check>,
}

impl<'a> Section<'a> {
    pub(super) fn new(name: &'static str, checks: &'a mut Vec<Check>) -> Self {
        Self { name, checks }
    }

    /// Adds a check, unless it has no findings because it does not apply to this machine.
    pub(super) fn check(
        &mut self,
        id: &'static str,
        uses: &'static [Use],
        findings: impl IntoIterator<Item = Finding>,
    ) {
        let mut findings: Vec<_> = findings.into_iter().unique().collect();
        findings.sort_by_key(|finding| std::cmp::Reverse(finding.status));
        let Some(worst) = findings.first() else {
            return;
        };
        let fixes = findings.iter().filter_map(|it| it.fix.as_ref());
        let blocker = findings.iter().find(|finding| finding.blocks);
        self.checks.push(Check {
            id,
            section: self.name,
            status: worst.status,
            detail: findings.iter().map(|finding| &finding.detail).join("\n"),
            fix: Some(fixes.unique().join("\n")).filter(|fix| !fix.is_empty()),
            uses,
            blocker: blocker
                .and_then(|finding| finding.detail.lines().next())
                .map(str::to_owned),
        });
    }
}

/// "256 MiB", "79.6 GiB".
pub(super) fn bytes(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    let (shift, unit) = units
        .into_iter()
        .find(|(shift, _)| bytes >> shift > 0)
        .unwrap_or((0, "bytes"));
    let amount = format!("{:.1}", bytes as f64 / (1u64 << shift) as f64);
    format!("{} {unit}", amount.trim_end_matches(".0"))
}
