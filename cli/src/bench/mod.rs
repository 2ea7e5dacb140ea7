//! `gpucomm bench`: times every collective, put and get over a range of sizes.

mod chart;
mod measure;
mod operation;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::{fmt, iter};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use gpucomm_bootstrap::Job;
use itertools::Itertools;
use serde::Serialize;

use self::measure::Bench;
use self::operation::Operation;
use crate::{picture, status};

/// Time collectives, put and get, under any launcher, and check their results
///
/// The elements are f32 and reductions are sums. Size, algorithm bandwidth and bus bandwidth are
/// as nccl-tests defines them. The time is that of one call, averaged over the calls and the ranks.
#[derive(Debug, Parser)]
#[command(after_help = "Example: mpirun -np 8 gpucomm bench all-reduce --max-bytes 1G")]
pub(crate) struct Args {
    /// What to time [default: everything]
    operations: Vec<Operation>,
    /// The smallest size, with K, M or G for powers of 1024
    #[arg(long, default_value = "8", value_parser = parse_bytes, value_name = "BYTES")]
    min_bytes: usize,
    /// The largest size
    #[arg(long, default_value = "64M", value_parser = parse_bytes, value_name = "BYTES")]
    max_bytes: usize,
    /// The factor between sizes
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(2..))]
    factor: u32,
    /// The timed calls at each size
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    iterations: u32,
    /// The calls before those
    #[arg(long, default_value_t = 5)]
    warmup: u32,
    /// Replay graphs of 20 calls, which leaves out the host's cost. NVSHMEM's calls and the dispatch stay eager
    #[arg(long)]
    graph: bool,
    /// Draw time against size for each operation, into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Args {
    fn sizes(&self) -> impl Iterator<Item = usize> {
        let next = |size: &usize| size.checked_mul(self.factor as usize);
        iter::successors(Some(self.min_bytes), next).take_while(|&size| size <= self.max_bytes)
    }
}

#[derive(Serialize)]
struct Report {
    ranks: usize,
    simulated: bool,
    results: Vec<Row>,
    skipped: Vec<Skipped>,
}

/// The figures are null on the simulator, whose speed means nothing.
#[derive(Serialize)]
struct Row {
    operation: Operation,
    bytes: usize,
    time_us: Option<f64>,
    algbw_gb_s: Option<f64>,
    busbw_gb_s: Option<f64>,
    wrong: u64,
}

const HEADER: &str =
    "# operation                 size (B)    time (us)  algbw (GB/s)  busbw (GB/s)   wrong";

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [time, algbw, busbw] = [self.time_us, self.algbw_gb_s, self.busbw_gb_s]
            .map(|figure| figure.map_or("-".into(), |figure| format!("{figure:.2}")));
        write!(f, "{:<24}{:>12}", self.operation, self.bytes)?;
        write!(f, "{time:>13}{algbw:>14}{busbw:>14}{:>8}", self.wrong)
    }
}

#[derive(Serialize)]
struct Skipped {
    operation: Operation,
    reason: String,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    ensure!(
        args.min_bytes <= args.max_bytes,
        "--min-bytes is above --max-bytes; swap them"
    );
    Ok(sweep(&args).map_or_else(status::failure, status::of))
}

/// Returns whether every result was right.
fn sweep(args: &Args) -> Result<bool> {
    let job = Job::from_env()?;
    let ranks = job.size();
    let simulated = std::env::var_os("GPUCOMM_SIMULATED").is_some();
    if let Some(file) = args.svg.as_deref().filter(|_| job.rank() == 0) {
        ensure!(
            !simulated,
            "the simulator gives no times to draw; leave out --svg"
        );
        picture::check(file)?;
    }
    let show = |line: &dyn fmt::Display| {
        if job.rank() == 0 && !args.json {
            // A rank that stopped here would fail the others.
            let _ = crate::terminal::print(&format!("{line}\n"));
        }
    };
    let mut bench = Bench::new(&job, args.warmup, args.iterations, args.graph)?;
    let caveat = simulated.then_some(", simulated: no figures");
    show(&format!("# {ranks} ranks{}", caveat.unwrap_or_default()));
    show(&HEADER);

    let chosen = match &args.operations[..] {
        [] => Operation::value_variants(),
        chosen => chosen,
    };
    let (mut results, mut skipped) = (Vec::new(), Vec::new());
    for (nth, &operation) in (1..).zip(chosen) {
        if job.rank() == 0 {
            // It goes to standard error, so that it also shows while the results go to a file.
            let _ = writeln!(
                io::stderr(),
                "timing {operation} ({nth} of {})",
                chosen.len()
            );
        }
        if let Some(reason) = bench.prepare(operation)? {
            ensure!(
                args.operations.is_empty(),
                "cannot run {operation}: {reason}"
            );
            show(&format!("# {operation} skipped: {reason}"));
            skipped.push(Skipped { operation, reason });
            continue;
        }
        if let Some(reason) = bench.peer_fallback().filter(|_| operation.uses_peer()) {
            show(&format!("# {operation} goes to NCCL, since {reason}"));
        }
        for part in args.sizes().map(|size| operation.part(size, ranks)).dedup() {
            let bytes = operation.bytes(part, ranks);
            let (seconds, wrong) = bench
                .measure(operation, part)
                .with_context(|| format!("{operation} of {bytes} bytes"))?;
            let seconds = (!simulated).then_some(seconds);
            let algbw_gb_s = seconds.map(|seconds| bytes as f64 / seconds / 1e9);
            let row = Row {
                operation,
                bytes,
                time_us: seconds.map(|seconds| seconds * 1e6),
                algbw_gb_s,
                busbw_gb_s: algbw_gb_s.map(|rate| rate * operation.bus_factor(ranks)),
                wrong,
            };
            show(&row);
            results.push(row);
        }
    }
    let is_right = results.iter().all(|row| row.wrong == 0);
    show(&if is_right { "PASSED" } else { "FAILED" });
    if let Some(file) = args.svg.as_deref().filter(|_| job.rank() == 0) {
        let line = |rows: &[Row]| {
            let points = rows
                .iter()
                .filter_map(|row| Some((row.bytes, row.time_us?)));
            (rows[0].operation.to_string(), points.collect())
        };
        let lines = Vec::from_iter(
            results
                .chunk_by(|a, b| a.operation == b.operation)
                .map(line),
        );
        let how = if args.graph {
            ", replayed from a graph"
        } else {
            ""
        };
        let title = format!(
            "Time of a call on {}{how}",
            crate::terminal::count(ranks, "rank")
        );
        picture::save(file, &chart::draw(&title, &lines))?;
    }
    if job.rank() == 0 && args.json {
        let report = Report {
            ranks,
            simulated,
            results,
            skipped,
        };
        crate::terminal::print(&(serde_json::to_string_pretty(&report)? + "\n"))?;
    }
    Ok(is_right)
}

fn parse_bytes(text: &str) -> Result<usize> {
    let size = text.replace(' ', "");
    let bytes = gpucomm_locate::shared::parse_size(size.trim_end_matches(['B', 'b']));
    let bytes = bytes.filter(|bytes| (1..=1 << 40).contains(bytes));
    Ok(bytes.context("give a size from 1 to 1T, such as 8, 64K or 1.5G")? as usize)
}

#[cfg(test)]
mod tests {
    use super::parse_bytes;

    #[test]
    fn sizes_take_binary_units() {
        for (text, bytes) in [
            ("8", 8),
            ("64k", 64 << 10),
            ("3 MiB", 3 << 20),
            ("1G", 1 << 30),
            ("1.5G", 3 << 29),
            ("1e9", 1_000_000_000),
        ] {
            assert_eq!(parse_bytes(text).unwrap(), bytes, "{text}");
        }
        for text in ["", "0", "1X", "-1", "K", "2T", "99999999999999999999G"] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }
}
