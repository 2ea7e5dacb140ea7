//! The command line: subcommands and exit status.

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Run, check and measure jobs that use NCCL, NVSHMEM and GDRCopy.
#[derive(Parser)]
#[command(
    name = "gpucomm",
    version,
    after_help = crate::status::HELP
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Find(crate::find::Args),
    Compat(crate::compat::Args),
    Install(crate::install::Args),
    Run(crate::run::Args),
    Job(crate::job::Args),
    Doctor(crate::doctor::Args),
    Topo(crate::topo::Args),
    Bench(crate::bench::Args),
    #[command(hide = true)]
    Probe(crate::machine::probe::Args),
    #[command(hide = true)]
    VerifyRank(crate::doctor::verify::Args),
}

/// Runs the command line. A subcommand returns its verdict as an exit code, and `Err` only for
/// wrong usage or unreadable input.
pub fn main() -> ExitCode {
    gpucomm_locate::Loader::ignore_build();
    let command = Cli::parse().command;
    if matches!(command, Command::Find(_) | Command::Doctor(_)) {
        crate::find::offer_pkg_config();
    }
    let result: anyhow::Result<ExitCode> = match command {
        Command::Find(args) => crate::find::run(args),
        Command::Compat(args) => crate::compat::run(args),
        Command::Install(args) => crate::install::run(args),
        Command::Run(args) => crate::run::run(args),
        Command::Job(args) => crate::job::run(args),
        Command::Doctor(args) => crate::doctor::run(args),
        Command::Topo(args) => crate::topo::run(args),
        Command::Bench(args) => crate::bench::run(args),
        Command::Probe(args) => crate::machine::probe::run(args),
        Command::VerifyRank(args) => crate::doctor::verify::run(args),
    };
    exit_code(result)
}

/// Runs the benchmark as a program of its own.
pub fn bench_main() -> ExitCode {
    exit_code(crate::bench::run(Parser::parse()))
}

fn exit_code(result: anyhow::Result<ExitCode>) -> ExitCode {
    result.unwrap_or_else(|error| {
        crate::terminal::say(format_args!("gpucomm: {error:#}"));
        ExitCode::from(2)
    })
}
