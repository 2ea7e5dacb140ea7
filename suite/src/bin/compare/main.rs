//! The same work through gpucomm, plain C, cudarc's `nccl` and PyTorch, in turns.
//!
//! `suite/compare/run` builds the C side and starts this.

mod baseline;
mod checking;
mod init;
mod launch;
mod overlap;
mod peer;
mod timing;
mod works;

use std::path::PathBuf;

use clap::Parser;

#[derive(Parser)]
enum Part {
    /// The host's cost of a call, on one rank.
    Host {
        library: PathBuf,
        torch: Option<PathBuf>,
    },
    /// Operations between two ranks.
    Pair {
        library: PathBuf,
        torch: Option<PathBuf>,
    },
    /// Steps with and without comparing their calls, on two ranks.
    Checking,
    /// Handles with a peer that is late, and futures, on two ranks.
    Overlap,
    /// The host's cost of launching a kernel, on two ranks.
    Launch { library: PathBuf },
    /// `gpucomm-peer` against NCCL and PyTorch, on any number of ranks.
    Peer { torch: Option<PathBuf> },
    /// The time from the start of a process to its first result.
    Init { program: PathBuf },
    /// What `init` starts for gpucomm's turn.
    #[command(hide = true)]
    FirstResult {
        rank: usize,
        size: usize,
        root: String,
        start_ns: u128,
    },
}

fn main() -> anyhow::Result<()> {
    let is_simulated = std::env::var_os("GPUCOMM_SIMULATED").is_some();
    anyhow::ensure!(
        !is_simulated,
        "the simulator's speed means nothing; run this on a GPU"
    );
    match Part::parse() {
        Part::Host { library, torch } => works::Comparison::new(&library, torch.as_deref())?.host(),
        Part::Pair { library, torch } => works::Comparison::new(&library, torch.as_deref())?.pair(),
        Part::Checking => checking::compare(),
        Part::Overlap => overlap::compare(),
        Part::Launch { library } => launch::compare(&library),
        Part::Peer { torch } => peer::compare(torch.as_deref()),
        Part::Init { program } => init::compare(&program),
        Part::FirstResult {
            rank,
            size,
            root,
            start_ns,
        } => init::first_result(rank, size, root, start_ns),
    }
}
