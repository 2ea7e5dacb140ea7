//! Questions that are asked in a child process with a deadline, because the driver or library
//! that answers them may crash or hang.

use std::env;
use std::ffi::OsStr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use gpucomm_bootstrap::backend::default_timeout;
use gpucomm_locate::Error;
use gpucomm_testing::launch::Launch;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Cuda, Nvml, Reading, Settings, Tree, Unread};
use crate::terminal::plain;

/// Starting the driver on eight GPUs without persistence mode takes about ten seconds.
/// `GPUCOMM_TIMEOUT` can shorten it.
const DEADLINE: Duration = Duration::from_secs(20);

/// Sets the answer apart from whatever a library prints.
const ANSWER: &str = "gpucomm-answer:";

/// The copy of a library that a program would get.
#[derive(Serialize, Deserialize)]
pub(crate) struct LoadedLibrary {
    pub version: String,
    pub path: String,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Probe {
    Nvml,
    Cuda,
    Nccl,
    Nvshmem,
    Gdrcopy,
    Verbs,
    Plugin,
}

impl Probe {
    /// `T` must be what [`run`] prints for this probe. `Err` means a damaged saved tree.
    pub(crate) fn read<T: Serialize + DeserializeOwned>(self, tree: &Tree) -> Result<Reading<T>> {
        let name = format!("{self:?}").to_lowercase();
        let ask = || {
            let program = env::current_exe().map_err(|error| Unread::Failed(error.to_string()))?;
            let output = output_of(program, &["probe", &name]).map_err(Unread::Failed)?;
            let answer = output.lines().find_map(|line| line.split_once(ANSWER));
            answer
                .and_then(|(_, answer)| serde_json::from_str(answer).ok())
                .unwrap_or_else(|| {
                    Err(Unread::Failed("it ended the process without a word".into()))
                })
        };
        Ok(tree.fact(&name, ask)?.unwrap_or(Err(Unread::NotSaved)))
    }
}

/// What a program prints, or how it failed, with its last words.
pub(crate) fn output_of(program: impl AsRef<OsStr>, args: &[&str]) -> Result<String, String> {
    let deadline = default_timeout().map_or(DEADLINE, |timeout| timeout.min(DEADLINE));
    let mut launch = Launch::captured(program, args, deadline);
    launch.name = "the process".into();
    let outcome = launch.run().map_err(|error| format!("{error:#}"))?;
    let Some(failure) = outcome.failure else {
        return Ok(outcome.output);
    };
    let is_message = |line: &&str| !line.trim().is_empty() && !line.contains(ANSWER);
    Err(match outcome.output.lines().rfind(is_message) {
        Some(last) => format!("{failure}: {:.200}", plain(last)),
        None => failure.to_string(),
    })
}

/// Answer one of doctor's questions
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    probe: Probe,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let answer = match args.probe {
        Probe::Nvml => serde_json::to_string(&Nvml::ask()),
        Probe::Cuda => serde_json::to_string(&Cuda::ask()),
        Probe::Nccl => serde_json::to_string(&library(nccl_sys::load().map(|l| &**l))),
        Probe::Nvshmem => serde_json::to_string(&library(nvshmem_sys::load().map(|l| &**l))),
        Probe::Gdrcopy => serde_json::to_string(&library(gdrcopy_sys::load().map(|l| &**l))),
        Probe::Plugin => serde_json::to_string(&net_plugin()?),
        Probe::Verbs => serde_json::to_string(&verbs()),
    }?;
    crate::terminal::print(&format!("{ANSWER}{answer}\n"))?;
    Ok(ExitCode::SUCCESS)
}

fn library(loaded: Result<&gpucomm_locate::Loaded, Error>) -> Reading<LoadedLibrary> {
    match loaded {
        Ok(loaded) => Ok(LoadedLibrary {
            version: loaded.version().to_string(),
            path: loaded.path().display().to_string(),
        }),
        Err(Error::NotFound { remedy, .. }) => Err(Unread::Absent(remedy)),
        Err(error) => Err(Unread::Failed(error.to_string())),
    }
}

/// NCCL and NVSHMEM reach RDMA NICs through this library.
fn verbs() -> Reading<()> {
    // SAFETY: libibverbs has no initializer or finalizer with a precondition.
    let library = unsafe { libloading::Library::new("libibverbs.so.1") };
    library
        .map(drop)
        .map_err(|_| Unread::Absent("libibverbs.so.1 does not load".into()))
}

/// The network plugin that NCCL would open.
fn net_plugin() -> Result<Reading<String>> {
    let tree = Tree::open(None)?;
    let names = match Settings::read(&tree)?.get("NCCL_NET_PLUGIN") {
        Some(list) => (list.split(','))
            .flat_map(|name| [name.to_owned(), format!("libnccl-net-{name}.so")])
            .collect(),
        None => vec!["libnccl-net.so".to_owned()],
    };
    // SAFETY: NCCL would run the same initializers, and this process does nothing else.
    let opens = |name: &&String| unsafe { libloading::Library::new(*name) }.is_ok();
    let missing = || Unread::Absent("no network plugin for NCCL loads".into());
    Ok(names.iter().find(opens).cloned().ok_or_else(missing))
}
