//! `gpucomm job`: what the launcher's variables say.

use std::process::ExitCode;

use gpucomm_bootstrap::Placement;
use serde_json::json;

/// Show the launcher and the rank that this process would get. Connects to no other rank.
#[derive(clap::Args)]
#[command(after_help = "Start it as you start your program, as in `mpirun -np 2 gpucomm job`.")]
pub struct Args {
    /// Print one JSON object, with null for what the variables do not tell.
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Placement {
        launcher,
        rank,
        size,
        local_rank,
        local_size,
        root_host,
        ..
    } = Placement::from_env()?;
    let line = if args.json {
        json!({
            "launcher": launcher.to_string(),
            "rank": rank,
            "size": size,
            "local_rank": local_rank,
            "local_size": local_size,
            "root_host": root_host,
        })
        .to_string()
    } else {
        format!(
            "launcher {launcher}, rank {rank} of {size}, local rank {} of {}, root host {}",
            or_unknown(local_rank),
            or_unknown(local_size),
            or_unknown(root_host.as_deref().map(str::escape_debug)),
        )
    };
    // One write for each rank, so that the lines of a launch do not interleave.
    crate::terminal::print(&format!("{line}\n"))?;
    Ok(ExitCode::SUCCESS)
}

fn or_unknown(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "unknown".into(), |value| value.to_string())
}
