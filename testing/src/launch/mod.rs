//! The local launcher, which `gpucomm run`, `doctor --verify` and the test harness share.
//!
//! It is public only for the `gpucomm` crate, and may change in any release.

mod gpus;
mod mps;
mod orphans;
mod outcome;
mod relay;
mod share_gpu;
mod sink;
mod supervise;

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, IsTerminal};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use gpucomm_bootstrap::LocalLaunch;
use gpucomm_simulator::{Simulator, temp_dir};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::NamedTempFile;

use orphans::Orphans;
pub use outcome::{Exit, Failure, Outcome};
use relay::{Pipe, Relay};
use share_gpu::SharedGpu;
pub use sink::note;
use sink::{Sink, Source, Stream};
pub use supervise::Limits;
use supervise::{Role, Supervisor};

/// What the ranks run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// One GPU for each rank.
    Gpus,
    /// The first visible GPU for all ranks.
    SharedGpu { mps: bool, sockets: bool },
    /// The CPU stand-ins.
    Simulated,
}

/// A job to run on this machine.
#[derive(Debug)]
pub struct Launch {
    program: OsString,
    args: Vec<OsString>,
    /// What messages call a program that runs once.
    pub name: String,
    /// Variables for every rank, over what the backend sets.
    pub env: Vec<(OsString, OsString)>,
    /// Without a number of ranks, the program runs once.
    pub ranks: Option<usize>,
    pub backend: Backend,
    pub limits: Limits,
    /// Begins each line of output with its rank.
    pub tag: bool,
    capture: bool,
}

impl Launch {
    /// Runs `program` as the only job of this process, whose signals and children it takes over.
    pub fn foreground(
        program: impl AsRef<OsStr>,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Self {
        Self {
            program: program.as_ref().into(),
            args: args.into_iter().map(|arg| arg.as_ref().into()).collect(),
            name: program.as_ref().display().to_string(),
            env: Vec::new(),
            ranks: None,
            backend: Backend::Gpus,
            limits: Limits {
                grace: Duration::from_secs(4),
                keep_going: false,
                timeout: None,
            },
            tag: false,
            capture: false,
        }
    }

    /// Collects the output, tagged by rank, in [`Outcome::output`]. Nothing global is touched, so
    /// such jobs can run side by side, but a daemon that a rank starts is not ended.
    pub fn captured(
        program: impl AsRef<OsStr>,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
        timeout: Duration,
    ) -> Self {
        let mut launch = Self::foreground(program, args);
        launch.limits.timeout = Some(timeout);
        launch.capture = true;
        launch.tag = true;
        launch
    }

    /// Runs the job to its end. `Err` means that it could not start.
    pub fn run(self) -> Result<Outcome> {
        // Signals are caught before there is anything to clean up. On every way out, ranks end
        // first, then the MPS daemon and the files, then any process that is left.
        let supervisor = Supervisor::new();
        let mut orphans = None;
        if !self.capture {
            supervisor.catch_signals().context("cannot catch signals")?;
            orphans = Some(Orphans::adopt().context("cannot adopt orphaned processes")?);
        }
        let platform = Platform::prepare(self.backend, self.ranks)?;
        if let (Platform::Shared(gpu), false) = (&platform, self.capture) {
            gpu.restrictions().iter().for_each(note);
        }
        // A caller that captures says this itself, where the test harness can capture it too.
        if self.backend == Backend::Simulated && !self.capture {
            note(gpucomm_simulator::NOTICE);
        }
        if let Some(orphans) = &mut orphans {
            orphans.spare_present_children();
        }

        // Rebound, so that it is dropped before the platform.
        let mut supervisor = supervisor;
        let record = self.limits.keep_going.then(new_record).transpose()?;
        let mut rendezvous = self.ranks.map(LocalLaunch::new).transpose()?;
        if let (Some(rendezvous), Some(record)) = (&mut rendezvous, &record) {
            rendezvous.record = Some(record.path().into());
        }
        // Each thread would slow every later fork, so the threads start after all processes.
        let pipes = self.start(&mut supervisor, &platform, rendezvous.as_ref())?;
        let has_company = self.capture || self.tag || self.ranks > Some(1);
        let relay = Relay::start(pipes, Sink::new(self.capture), has_company);
        let relay = relay.context("cannot pass on the output")?;
        let survivors = || rendezvous.as_ref()?.survivors();
        let result = supervisor.wait(self.limits, orphans.as_ref(), survivors);
        if let Some(orphans) = &orphans {
            orphans.end();
        }
        let mut sink = relay.finish();

        let mut outcome = result.context("cannot watch the processes")?;
        match (sink.failure.take(), &outcome.failure, &platform) {
            (Some(failure), None, _) => outcome.failure = Some(failure),
            (Some(failure), ..) => outcome.notes.insert(0, failure.to_string()),
            (None, Some(Failure::Process { .. }), Platform::NoGpu) => outcome
                .notes
                .push("no GPU is visible here; if the program needs GPUs, add --simulate".into()),
            _ => {}
        }
        if outcome.failure.is_some() || !outcome.notes.is_empty() {
            sink.end_error_line();
        }
        outcome.output = String::from_utf8_lossy(&sink.captured.unwrap_or_default()).into();
        Ok(outcome)
    }

    /// Starts all processes, and gives the pipes that carry their output.
    fn start(
        &self,
        supervisor: &mut Supervisor,
        platform: &Platform,
        rendezvous: Option<&LocalLaunch>,
    ) -> Result<Vec<Pipe>> {
        let mut pipes = Vec::new();
        let mut start = |name, role, tag: String, mut command: Command| -> Result<()> {
            command.envs(self.env.iter().cloned());
            if self.capture {
                command.stdin(Stdio::null());
            }
            if self.capture || role == Role::Rank {
                command.stdout(Stdio::piped()).stderr(Stdio::piped());
            }
            let child = supervisor.spawn(name, role, &mut command);
            let child = child.map_err(|error| cannot_start(self.program.as_ref(), &error))?;
            if let Some((stdout, stderr)) = child.stdout.take().zip(child.stderr.take()) {
                let source = |stream| {
                    let tag = tag.clone();
                    Source { stream, tag }
                };
                pipes.push(Pipe::new(stdout, source(Stream::Stdout)));
                pipes.push(Pipe::new(stderr, source(Stream::Stderr)));
            }
            Ok(())
        };

        let Some((ranks, rendezvous)) = self.ranks.zip(rendezvous) else {
            let interactive = !self.capture && io::stdin().is_terminal();
            let role = if interactive {
                Role::Interactive
            } else {
                Role::Launcher
            };
            let command = self.command(platform, None)?;
            start(self.name.clone(), role, String::new(), command)?;
            return Ok(pipes);
        };

        if !self.capture {
            allow_descriptors(ranks)?;
        }
        let width = ranks.saturating_sub(1).to_string().len();
        for rank in 0..ranks {
            let mut command = self.command(platform, Some((rank, ranks)))?;
            rendezvous.configure(rank, &mut command);
            if rank > 0 {
                command.stdin(Stdio::null());
            }
            let tag = if self.tag {
                format!("[{rank:width$}] ")
            } else {
                String::new()
            };
            start(format!("rank {rank}"), Role::Rank, tag, command)?;
        }
        Ok(pipes)
    }

    /// The command for one rank out of so many, or for the only process.
    fn command(&self, platform: &Platform, place: Option<(usize, usize)>) -> Result<Command> {
        let mut command = Command::new(&self.program);
        command.args(&self.args);
        match (platform, place) {
            (Platform::Gpus | Platform::NoGpu, _) => {}
            (Platform::Simulated(simulator), _) => drop(command.envs(simulator.env())),
            (Platform::Shared(gpu), Some((rank, ranks))) => {
                gpu.configure_rank(rank, ranks, &mut command)
            }
            (Platform::Shared(gpu), None) => gpu.configure_launcher(&mut command)?,
        }
        Ok(command)
    }
}

/// A [`Backend`] made ready. Dropping it removes what was set up.
enum Platform {
    Gpus,
    /// Not an error by itself: a program that only uses `Job` needs none.
    NoGpu,
    Shared(SharedGpu),
    Simulated(Simulator),
}

impl Platform {
    fn prepare(backend: Backend, ranks: Option<usize>) -> Result<Self> {
        Ok(match (backend, ranks) {
            (Backend::Gpus, None) => Self::Gpus,
            (Backend::Gpus, Some(ranks)) => match gpus::count() {
                Ok(gpus) if gpus < ranks => bail!(
                    "{ranks} ranks need {ranks} GPUs, but only {gpus} {} visible. Add --share-gpu to \
                     put all ranks on one GPU, or --simulate to use none; for a program that needs \
                     no GPU, set CUDA_VISIBLE_DEVICES to nothing",
                    if gpus == 1 { "is" } else { "are" }
                ),
                Ok(_) => Self::Gpus,
                Err(_) => Self::NoGpu,
            },
            (Backend::SharedGpu { mps, sockets }, _) => {
                Self::Shared(SharedGpu::prepare(mps, sockets)?)
            }
            (Backend::Simulated, _) => Self::Simulated(Simulator::install()?),
        })
    }
}

/// The file in which the ranks note each recovery.
fn new_record() -> Result<NamedTempFile> {
    NamedTempFile::with_prefix_in("gpucomm-", temp_dir())
        .context("cannot create a temporary file; set TMPDIR to a writable folder")
}

/// The usual soft limit of 1,024 descriptors would stop a job at about 500 ranks.
fn allow_descriptors(ranks: usize) -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    let [soft, hard] = [limit.current, limit.maximum].map(|it| it.unwrap_or(u64::MAX));
    let (needed, ample) = (2 * ranks as u64 + 16, 2 * ranks as u64 + 64);
    ensure!(
        needed <= hard,
        "{ranks} ranks take {needed} descriptors, and the hard limit is {hard}; raise `ulimit -Hn`"
    );
    if soft < ample {
        let current = Some(hard.min(ample));
        let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
    Ok(())
}

fn cannot_start(program: &Path, error: &io::Error) -> anyhow::Error {
    let name = program.display();
    let searched = !program.as_os_str().as_encoded_bytes().contains(&b'/');
    let reason = match error.kind() {
        ErrorKind::NotFound if searched && program.is_file() => {
            format!("not found on PATH; for the file in this folder, write ./{name}")
        }
        ErrorKind::NotFound if searched => "not found on PATH".into(),
        ErrorKind::NotFound if program.exists() => "its interpreter was not found".into(),
        ErrorKind::NotFound => "no such file".into(),
        ErrorKind::PermissionDenied if program.is_dir() => "it is a folder".into(),
        ErrorKind::PermissionDenied => format!("it is not executable; try `chmod +x {name}`"),
        _ => error.to_string(),
    };
    anyhow!("cannot run `{name}`: {reason}")
}
