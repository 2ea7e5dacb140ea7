//! `doctor --verify`: a real put and a real all-reduce on two ranks.

use std::env;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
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
    section.check(
        "put",
        Use::JOBS,
        [attempt(facts, "put", "NVSHMEM", &facts.nvshmem)],
    );
    section.check(
        "all-reduce",
        Use::JOBS,
        [attempt(facts, "all-reduce", "NCCL", &facts.nccl)],
    );
}

fn attempt(facts: &Facts, trial: &str, name: &str, library: &Reading<LoadedLibrary>) -> Finding {
    let kind = if env::var_os("GPUCOMM_SIMULATED").is_some() {
        "simulated GPU"
    } else {
        "GPU"
    };
    let (backend, place) = match facts.cuda.as_ref().map_or(0, |cuda| cuda.gpus.len()) {
        0 => return Finding::unknown("not run: CUDA sees no GPU"),
        // Neither trial needs MPS, and the doctor starts no daemon.
        1 => (
            Backend::SharedGpu { mps: false },
            format!("sharing one {kind}"),
        ),
        _ => (Backend::Gpus, format!("on two {kind}s")),
    };
    let Ok(library) = library else {
        return Finding::unknown(format!("not run: {name} does not load"));
    };
    let outcome = env::current_exe().map_err(Into::into).and_then(|program| {
        let mut launch = Launch::captured(program, ["verify-rank", trial], DEADLINE);
        launch.ranks = Some(2);
        launch.backend = backend;
        launch.run()
    });
    let reason = match outcome {
        Err(error) => format!("{error:#}"),
        Ok(outcome) => match outcome.failure {
            None => {
                let version = &library.version;
                return Finding::pass(format!(
                    "{name} {version} moved 1 MiB rightly between two ranks {place}"
                ));
            }
            Some(failure) => {
                let lines = outcome.output.lines();
                let own = lines
                    .clone()
                    .find_map(|line| Some(line.split_once(FAILED)?.1));
                own.or(lines.last()).map_or(failure.to_string(), |line| {
                    format!("{failure}: {}", plain(line))
                })
            }
        },
    };
    let share = if backend == Backend::Gpus {
        ""
    } else {
        " --share-gpu --no-mps"
    };
    Finding::fail(
        reason,
        format!(
            "for the library's own log: {name}_DEBUG=INFO gpucomm run -n 2{share} -- gpucomm verify-rank {trial}"
        ),
    )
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
        eprintln!("{FAILED}{}", plain(&format!("{error:#}")));
    }
    Ok(ExitCode::from(u8::from(result.is_err())))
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
