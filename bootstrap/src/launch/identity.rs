//! What tells this launch from another that meets at the same address.

use std::{fs, time::Duration};

use super::{Launcher, Placement, slurm};
use crate::{Error, Result, control::Age, environment::Environment};

/// The longest name or token.
const LONGEST: usize = 256;

pub(super) struct Identity {
    pub name: String,
    /// Whether no earlier launch can have had the name.
    pub is_unique: bool,
}

impl Identity {
    pub fn unique(name: String) -> Self {
        let is_unique = true;
        Self { name, is_unique }
    }

    /// It takes only what every rank of a launch is sure to have alike.
    pub fn of(env: &Environment, placement: &Placement) -> Result<Self> {
        if let Some(name) = env.get("GPUCOMM_LAUNCH_ID") {
            return Ok(Self::unique(bounded("GPUCOMM_LAUNCH_ID", name.into())?));
        }
        let own_name = match placement.launcher {
            Launcher::Gpucomm => env
                .get("GPUCOMM_LAUNCH")
                .and_then(|it| it.split(' ').next()),
            Launcher::OpenMpi => env
                .get("OMPI_MCA_orte_hnp_uri")
                .or(env.get("PMIX_NAMESPACE")),
            Launcher::Pals => env.get("PALS_APID"),
            Launcher::Pmix => env.get("PMIX_NAMESPACE"),
            _ => None,
        };
        if let Some(name) = own_name {
            return Ok(Self::unique(format!("{} {name:.200}", placement.launcher)));
        }
        // One launch may be several steps of a job, such as one for each host.
        let is_one_step = match placement.launcher {
            Launcher::Slurm => true,
            Launcher::Env | Launcher::None => slurm::step_size(env) == Some(placement.size),
            _ => false,
        };
        if is_one_step {
            return Ok(Self::unique(slurm::step_name(env)));
        }
        // The user chooses a run id, and often the same one each time.
        let run = env.get("TORCHELASTIC_RUN_ID");
        let run = run.map(|run| format!("torchrun {run:.64}"));
        let parts = Vec::from_iter(slurm::job_name(env).into_iter().chain(run));
        Ok(Self {
            name: parts.join(", "),
            is_unique: false,
        })
    }
}

pub(super) fn bounded(name: &'static str, text: String) -> Result<String> {
    match text.len() {
        ..=LONGEST => Ok(text),
        _ => Err(Error::setting(
            name,
            format!("is longer than {LONGEST} bytes"),
        )),
    }
}

/// When this process began, if `/proc` tells.
pub(super) fn age(env: &Environment) -> Option<Age> {
    let status = fs::read("/proc/self/stat").ok()?;
    // "pid (name) state ...", where the name may hold anything. The start is field 22.
    let after_name = str::from_utf8(status.rsplit(|&byte| byte == b')').next()?).ok()?;
    // Some sandboxes give 0 for every process.
    let ticks = after_name.split_whitespace().nth(19);
    let ticks: f64 = ticks.filter(|&ticks| ticks != "0")?.parse().ok()?;
    let seconds = ticks / rustix::param::clock_ticks_per_second() as f64;
    Some(Age {
        began: Duration::try_from_secs_f64(seconds).ok()?,
        is_pod: env.has("KUBERNETES_SERVICE_HOST"),
    })
}
