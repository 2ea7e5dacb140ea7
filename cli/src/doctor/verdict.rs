//! What the machine is ready for.

use serde::Serialize;

use super::check::{Check, Status, Use, list};

#[derive(Debug, Serialize)]
pub(super) struct Verdict {
    #[serde(rename = "use")]
    pub purpose: Use,
    /// `Fail` where the use is ruled out.
    pub status: Status,
    pub detail: String,
}

pub(super) fn verdicts(checks: &[Check], gpus: usize) -> Vec<Verdict> {
    let verdict = |&purpose: &Use| {
        let relevant = checks.iter().filter(|check| check.uses.contains(&purpose));
        let ids = |status| {
            let checks = relevant.clone().filter(|check| check.status == status);
            list(checks.map(|check| check.id))
        };
        let blocker = relevant
            .clone()
            .find_map(|check| Some((check.id, check.blocker.as_ref()?)));
        let (status, detail) = match (blocker, ids(Status::Warn), ids(Status::Unknown)) {
            (Some((id, reason)), ..) => (Status::Fail, format!("{reason} (see {id})")),
            _ if purpose == Use::SeveralGpus && gpus == 1 => (
                Status::Fail,
                "only one GPU; `gpucomm run --share-gpu` runs several ranks on it".into(),
            ),
            (_, Some(warnings), Some(unknown)) => (
                Status::Unknown,
                format!("could not check {unknown}; see also {warnings}"),
            ),
            (_, None, Some(unknown)) => (Status::Unknown, format!("could not check {unknown}")),
            (_, Some(warnings), None) => (Status::Warn, format!("but see {warnings}")),
            (_, None, None) => (Status::Pass, String::new()),
        };
        Verdict {
            purpose,
            status,
            detail,
        }
    };
    Use::ALL.iter().map(verdict).collect()
}
