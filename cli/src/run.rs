//! `gpucomm run`: the ranks of one job on this machine.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use gpucomm_testing::launch::{Backend, Launch, note};

/// Each rank costs the launcher two descriptors and a thread.
const MAX_RANKS: usize = 4096;

/// Start the ranks of a job on this machine
///
/// Output lines stay whole and signals are passed on. When a rank fails, the others get a moment
/// to report it and are then ended. No process or file is left behind. Rank 0 gets standard input.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  gpucomm run -n 8 -- ./train                        one rank on each of 8 GPUs
  gpucomm run -n 4 --share-gpu -- ./train            four ranks on one GPU
  gpucomm run -n 4 --simulate -- ./train             four ranks and no GPU
  gpucomm run --simulate -- mpirun -np 2 ./train     around another launcher

Exit status: that of the first rank to fail (128 + N for signal N), 1 if output cannot be written,
or 2 if the job cannot start.")]
pub(crate) struct Args {
    /// Number of ranks. Without it, COMMAND runs once in the chosen environment
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks, allow_negative_numbers = true)]
    ranks: Option<usize>,

    /// Use CPU stand-ins for the CUDA driver, NCCL, NVSHMEM and GDRCopy
    #[arg(long, conflicts_with = "share_gpu")]
    simulate: bool,

    /// Put all ranks on the first visible GPU, under a private MPS daemon
    #[arg(long)]
    share_gpu: bool,

    /// Share the GPU without MPS, as a job that kills a rank should
    #[arg(long, requires = "share_gpu")]
    no_mps: bool,

    /// Make NCCL talk over sockets on the shared GPU, as it does between hosts
    #[arg(long, requires = "share_gpu")]
    sockets: bool,

    /// Begin each output line with its rank
    #[arg(long, requires = "ranks")]
    tag: bool,

    /// How long ranks may go on after a failure or a signal [default: 4]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    grace: Option<Duration>,

    /// Let the other ranks finish when one fails; succeed if they recover, and all succeed
    #[arg(long, requires = "ranks")]
    keep_going: bool,

    /// End the job if it runs for longer than this
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    timeout: Option<Duration>,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let (program, arguments) = args.command.split_first().context("no command to run")?;
    let mut launch = Launch::foreground(program, arguments);
    if args.simulate {
        launch.backend = Backend::Simulated;
    } else if args.share_gpu {
        launch.backend = Backend::SharedGpu {
            mps: !args.no_mps,
            sockets: args.sockets,
        };
    }
    launch.ranks = args.ranks;
    launch.tag = args.tag;
    launch.limits.grace = args.grace.unwrap_or(launch.limits.grace);
    launch.limits.keep_going = args.keep_going;
    launch.limits.timeout = args.timeout;
    let outcome = launch.run()?;

    if let Some(failure) = &outcome.failure {
        note(failure);
    }
    outcome.notes.iter().for_each(note);
    Ok(ExitCode::from(
        outcome.failure.map_or(0, |failure| failure.exit_code()),
    ))
}

fn parse_ranks(text: &str) -> Result<usize, String> {
    match text.parse() {
        Ok(ranks @ 1..=MAX_RANKS) => Ok(ranks),
        Ok(0) => Err("a job needs at least 1 rank".into()),
        _ => Err(format!("give a number of ranks from 1 to {MAX_RANKS}")),
    }
}

fn parse_seconds(text: &str) -> Result<Duration, String> {
    text.parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or_else(|| "give a number of seconds, such as 10 or 0.5".into())
}
