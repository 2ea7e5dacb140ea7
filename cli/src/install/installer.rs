//! The user's pip or conda.

use std::env;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpucomm_locate::Component;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::plan::Plan;

/// Where packages come from.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Source {
    /// NVIDIA's wheels, through pip or uv
    Pip,
    /// conda-forge, through conda, mamba or micromamba
    Conda,
}

/// A pip or a conda that runs.
pub(super) struct Installer {
    pub source: Source,
    /// The program and the arguments that come before its verb.
    words: Vec<OsString>,
    interrupted: Arc<AtomicBool>,
}

impl Installer {
    pub fn find(from: Option<Source>) -> Result<Self> {
        let words = |line: &str| line.split(' ').map(OsString::from).collect::<Vec<_>>();
        let pips =
            ["pip", "pip3", "python3 -m pip", "uv pip"].map(|line| (Source::Pip, words(line)));
        let named = ["CONDA_EXE", "MAMBA_EXE"]
            .into_iter()
            .filter_map(env::var_os);
        let condas = named
            .chain(words("conda mamba micromamba"))
            .map(|program| (Source::Conda, vec![program]));
        let runs = |words: &[OsString]| {
            let help = Command::new(&words[0])
                .args(&words[1..])
                .arg("--help")
                .stdin(Stdio::null())
                .output();
            help.is_ok_and(|output| output.status.success())
        };
        let mut candidates = pips
            .into_iter()
            .chain(condas)
            .filter(|(source, _)| from.is_none_or(|from| from == *source));
        let (source, words) = candidates.find(|(_, words)| runs(words)).context(match from {
            Some(Source::Pip) => "pip was not found. Install it (`apt install python3-pip`), or use --from conda.",
            Some(Source::Conda) => "conda, mamba and micromamba were not found. Install one, or use --from pip.",
            None => "neither pip nor conda was found. Install one, for example with `apt install python3-pip`.",
        })?;

        let interrupted = Arc::default();
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register(signal, Arc::clone(&interrupted))?;
        }
        Ok(Self {
            source,
            words,
            interrupted,
        })
    }

    /// Installs into the empty folder `dir`, and returns the prefix that holds `lib` and `include`.
    pub fn install(&self, plan: &Plan, dir: &Path) -> Result<PathBuf> {
        let Plan {
            component,
            cuda,
            releases,
            ..
        } = plan;
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]);
        let home = match self.source {
            Source::Pip => {
                let wheel = component
                    .wheel(*cuda)
                    .with_context(|| format!("{component} has no wheel"))?;
                command
                    .args(["install", "--no-deps", "--only-binary", ":all:", "--target"])
                    .arg(dir)
                    .arg(wheel + releases);
                // A pip that is set to `--user` would refuse `--target`.
                command.env("PIP_USER", "0");
                dir.join("nvidia").join(component.id())
            }
            Source::Conda => {
                let package = if *component == Component::Nccl {
                    "nccl"
                } else {
                    "libnvshmem-dev"
                };
                let home = dir.join("env");
                command
                    .args(["create", "--yes", "--channel", "conda-forge", "--prefix"])
                    .arg(&home);
                command.args([
                    format!("{package}{}", releases.replace("==", "=")),
                    format!("cuda-version={cuda}.*"),
                ]);
                home
            }
        };
        self.supervise(&mut command)?;
        Ok(home)
    }

    /// Runs a command, whose progress goes to standard error, and ends it if we are interrupted.
    pub fn supervise(&self, command: &mut Command) -> Result<()> {
        let program = Path::new(command.get_program()).display().to_string();
        let mut child = command
            .stdin(Stdio::null())
            .stdout(io::stderr())
            .spawn()
            .with_context(|| format!("cannot run {program}"))?;
        loop {
            if self.interrupted.load(Ordering::Relaxed) {
                child.kill()?;
                child.wait()?;
                bail!("interrupted");
            }
            if let Some(status) = child.try_wait()? {
                ensure!(status.success(), "{program} failed ({status})");
                return Ok(());
            }
            sleep(Duration::from_millis(20));
        }
    }
}
