//! What NVSHMEM keeps for the whole process: one world at a time, and settings that it reads once.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use gpucomm_bootstrap::Job;
use gpucomm_bootstrap::backend::extend_environment;
use gpucomm_bootstrap::process::Effect;
use nvshmem_sys::Library;

use super::plugin;
use super::settings::{
    HEAP_SIZE, INTERFACE, Limits, MAX_TEAMS, TRANSPORT, Variables, team_table_size,
};
use crate::{Error, Options, Result};

static IS_CLAIMED: AtomicBool = AtomicBool::new(false);
/// The variables as the library has read them.
static FROZEN: OnceLock<Variables> = OnceLock::new();

/// The sole right to start the library.
#[derive(Debug)]
pub(crate) struct Claim {
    is_kept: bool,
}

/// Settings that have been checked.
#[derive(Debug)]
pub(crate) struct Settings {
    pub limits: Limits,
    variables: Variables,
}

impl Claim {
    pub fn new() -> Result<Self> {
        match IS_CLAIMED.swap(true, Ordering::Acquire) {
            true => Err(Error::AlreadyInitialized),
            false => Ok(Self { is_kept: false }),
        }
    }

    /// Keeps the claim until [`release`], which only a clean finalize calls.
    pub fn keep(&mut self) {
        self.is_kept = true;
    }

    /// Merges `options` with the environment, and checks the result.
    pub fn settings(&self, library: &Library, job: &Job, options: &Options) -> Result<Settings> {
        let mut variables = FROZEN.get().cloned().unwrap_or_else(read_variables);
        let bootstrap = options.bootstrap_for(library.version());
        let mut chosen = plugin::select(bootstrap, job.launcher(), library, &variables)?;
        chosen.extend(
            options
                .transport
                .map(|choice| (TRANSPORT.into(), choice.name().into())),
        );
        chosen.extend(
            options
                .interface
                .as_ref()
                .map(|name| (INTERFACE.into(), format!("={name}"))),
        );

        if FROZEN.get().is_none() {
            if job.local_size() == job.size() {
                variables.entry(INTERFACE.into()).or_insert("lo".into());
            }
            if let Some(slots) = team_table_size(&variables, library.version()) {
                variables
                    .entry(MAX_TEAMS.into())
                    .or_insert(slots.to_string());
            }
            variables.extend(
                options
                    .heap_size
                    .map(|bytes| (HEAP_SIZE.into(), bytes.to_string())),
            );
            variables.extend(chosen);
            // To NVSHMEM this name means no transport, and IBGDA has a switch of its own.
            let transport = variables.get(TRANSPORT);
            if transport.is_some_and(|name| name.eq_ignore_ascii_case("ibgda")) {
                let switch = variables.entry("NVSHMEM_IB_ENABLE_IBGDA".into());
                switch.or_insert("1".into());
            }
        } else if let Some((name, value)) =
            chosen.iter().find(|&(n, v)| variables.get(n) != Some(v))
        {
            let problem = "NVSHMEM reads its settings once in a process, and an earlier World \
                           had others; use the same options each time";
            return Err(Error::setting(name, value, problem));
        }
        if !Effect::Environment.is_enabled()
            && FROZEN.get().is_none()
            && let Some((name, value)) = unset(&variables).first_key_value()
        {
            let problem =
                "setting variables is disabled in this process; export it before the start";
            return Err(Error::setting(name, value, problem));
        }
        let limits = Limits::new(&variables, library.version())?;
        Ok(Settings { limits, variables })
    }

    /// Puts the settings where the library will read them.
    pub fn apply(&mut self, settings: Settings) -> Limits {
        FROZEN.get_or_init(|| {
            if Effect::Environment.is_enabled() {
                extend_environment(&unset(&settings.variables));
            }
            settings.variables
        });
        settings.limits
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.is_kept {
            release();
        }
    }
}

/// Whether the library is running, or about to be.
pub(crate) fn is_claimed() -> bool {
    IS_CLAIMED.load(Ordering::Acquire)
}

/// Lets the library be started again.
pub(crate) fn release() {
    IS_CLAIMED.store(false, Ordering::Release);
}

/// Those of `variables` that the environment does not have.
fn unset(variables: &Variables) -> Variables {
    let (current, mut unset) = (read_variables(), variables.clone());
    unset.retain(|name, value| current.get(name) != Some(value));
    unset
}

/// The `NVSHMEM_*` variables of this process.
fn read_variables() -> Variables {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let all = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
    all.filter(|(name, _)| name.starts_with("NVSHMEM_"))
        .collect()
}
