//! `doctor --verify`: a real put and a real all-reduce on two ranks.

use std::env;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use gpucomm_bootstrap::Job;
use gpucomm_testing::launch::{Backend, Launch};

use super::check::{Finding, Section, Use};
use super::facts::Facts;
use crate::machine::{LoadedLibrary, Reading};
use crate::terminal::plain;

const DEADLINE: Duration = Duration::from_secs(90);
const LENGTH: usize = 1 << 18;
/// Sets a rank's own error apart from whatever the libraries print.
const FAILED: &str = "gpucomm-verify:";

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Trial {
    Put,
    AllReduce,
}

pub(super) fn check(facts: &Facts, mut section: Section) {
    for (trial, name, library) in [
        ("put", "NVSHMEM", &facts.nvshmem),
        ("all-reduce", "NCCL", &facts.nccl),
    ] {
        section.check(trial, Use::JOBS, [attempt(facts, trial, name, library)]);
    }
}

fn attempt(facts: &Facts, trial: &str, name: &str, library: &Reading<LoadedLibrary>) -> Finding {
    let kind = if env::var_os("GPUCOMM_SIMULATED").is_some() {
        "simulated GPU"
    } else {
        "GPU"
    };
    let (backend, options, place) = match facts.cuda.as_ref().map_or(0, |cuda| cuda.gpus.len()) {
        0 => return Finding::unknown("not run: CUDA sees no GPU"),
        // Neither trial needs MPS, and the doctor starts no daemon.
        1 => (
            Backend::SharedGpu {
                mps: false,
                sockets: false,
            },
            "-n 2 --share-gpu --no-mps",
            format!("sharing one {kind}"),
        ),
        _ => (Backend::Gpus, "-n 2", format!("on two {kind}s")),
    };
    let Ok(LoadedLibrary { version, .. }) = library else {
        return Finding::unknown(format!("not run: {name} does not load"));
    };
    let by_hand = format!("{name}_DEBUG=INFO gpucomm run {options} -- gpucomm verify-rank {trial}");
    match launch(trial, backend) {
        Ok(()) => Finding::pass(format!(
            "{name} {version} moved 1 MiB rightly between two ranks {place}"
        )),
        Err(error) => Finding::fail(
            format!("{error:#}"),
            format!("for the library's own log: {by_hand}"),
        ),
    }
}

fn launch(trial: &str, backend: Backend) -> Result<()> {
    let mut launch = Launch::captured(env::current_exe()?, ["verify-rank", trial], DEADLINE);
    launch.ranks = Some(2);
    launch.backend = backend;
    let outcome = launch.run()?;
    let Some(failure) = outcome.failure else {
        return Ok(());
    };
    let lines = || outcome.output.lines();
    let own = lines().find_map(|line| Some(line.split_once(FAILED)?.1));
    match own.or(lines().last()) {
        Some(line) => bail!("{failure}: {}", plain(line)),
        None => bail!("{failure}"),
    }
}

/// Be one rank of `doctor --verify`
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    trial: Trial,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let result = Job::from_env()
        .map_err(Into::into)
        .and_then(|job| match args.trial {
            Trial::Put => put(&job),
            Trial::AllReduce => all_reduce(&job),
        });
    if let Err(error) = &result {
        crate::terminal::say(FAILED.to_owned() + &plain(&format!("{error:#}")));
    }
    Ok(crate::status::of(result.is_ok()))
}

/// Differs in every element, and between ranks.
fn pattern(factor: usize) -> Vec<u32> {
    (1..=LENGTH).map(|index| (index * factor) as u32).collect()
}

fn put(job: &Job) -> Result<()> {
    let stream = job.device()?.new_stream()?;
    let world = nvshmem::World::init(job)?;
    let (me, n) = (world.my_pe(), world.n_pes());
    let (outbox, inbox) = (world.alloc::<u32>(LENGTH)?, world.alloc::<u32>(LENGTH)?);
    outbox.copy_from_host(&pattern(me + 1), &stream)?;
    inbox.put(&outbox, (me + 1) % n, &stream)?;
    world.barrier_all(&stream)?;
    let sender = (me + n - 1) % n;
    ensure!(
        inbox.to_vec(&stream)? == pattern(sender + 1),
        "the put delivered wrong data"
    );
    Ok(())
}

fn all_reduce(job: &Job) -> Result<()> {
    let stream = job.device()?.new_stream()?;
    let comm = nccl::Communicator::connect(job, &stream)?;
    let mine = stream.clone_htod(&pattern(comm.rank() + 1))?;
    let mut sum = stream.alloc_zeros::<u32>(LENGTH)?;
    comm.all_reduce(&mine, &mut sum, nccl::Sum)?;
    comm.synchronize()?;
    ensure!(
        stream.clone_dtoh(&sum)? == pattern((1..=comm.size()).sum()),
        "the all-reduce gave wrong sums"
    );
    Ok(())
}
