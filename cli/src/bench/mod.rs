//! `gpucomm bench`: times every collective, put and get over a range of sizes.

mod measure;
mod operation;

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use gpucomm_bootstrap::Job;
use serde::Serialize;

use measure::Bench;
use operation::Operation;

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
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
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
    let is_right = sweep(&args).unwrap_or_else(|error| {
        eprintln!("gpucomm: {error:#}");
        false
    });
    Ok(if is_right {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// Returns whether every result was right.
fn sweep(args: &Args) -> Result<bool> {
    let job = Job::from_env()?;
    let (ranks, prints) = (job.size(), job.rank() == 0 && !args.json);
    let simulated = std::env::var_os("GPUCOMM_SIMULATED").is_some();
    let mut report = Report {
        ranks,
        simulated,
        ..Report::default()
    };
    let mut bench = Bench::new(&job, args.warmup, args.iterations)?;
    if prints {
        println!(
            "# {ranks} ranks{}",
            if simulated {
                ", simulated: no figures"
            } else {
                ""
            }
        );
        print_row([
            "# operation",
            "size (B)",
            "time (us)",
            "algbw (GB/s)",
            "busbw (GB/s)",
            "wrong",
        ]);
    }
    let chosen = if args.operations.is_empty() {
        Operation::value_variants()
    } else {
        &args.operations
    };
    for &operation in chosen {
        if let Some(reason) = bench.prepare(operation)? {
            ensure!(
                args.operations.is_empty(),
                "cannot run {operation}: {reason}"
            );
            if prints {
                println!("# {operation} skipped: {reason}");
            }
            report.skipped.push(Skipped { operation, reason });
            continue;
        }
        let sizes = std::iter::successors(Some(args.min_bytes), |size| {
            size.checked_mul(args.factor as usize)
        });
        let mut parts: Vec<_> = sizes
            .take_while(|&size| size <= args.max_bytes)
            .map(|size| operation.part(size, ranks))
            .collect();
        parts.dedup();
        for part in parts {
            let bytes = operation.bytes(part, ranks);
            let (seconds, wrong) = bench
                .measure(operation, part)
                .with_context(|| format!("{operation} of {bytes} bytes"))?;
            let seconds = (!simulated).then_some(seconds);
            let algbw_gb_s = seconds.map(|seconds| bytes as f64 / seconds / 1e9);
            let busbw_gb_s = algbw_gb_s.map(|rate| rate * operation.bus_factor(ranks));
            let time_us = seconds.map(|seconds| seconds * 1e6);
            if prints {
                let [time, algbw, busbw] = [time_us, algbw_gb_s, busbw_gb_s]
                    .map(|it| it.map_or("-".into(), |it| format!("{it:.2}")));
                print_row([
                    &operation.to_string(),
                    &bytes.to_string(),
                    &time,
                    &algbw,
                    &busbw,
                    &wrong.to_string(),
                ]);
            }
            report.results.push(Row {
                operation,
                bytes,
                time_us,
                algbw_gb_s,
                busbw_gb_s,
                wrong,
            });
        }
    }
    let is_right = report.results.iter().all(|row| row.wrong == 0);
    if prints {
        println!("{}", if is_right { "PASSED" } else { "FAILED" });
    } else if job.rank() == 0 {
        println!("{}", serde_json::to_string_pretty(&report)?);
    }
    Ok(is_right)
}

fn print_row([operation, size, time, algbw, busbw, wrong]: [&str; 6]) {
    println!("{operation:<24}{size:>12}{time:>13}{algbw:>14}{busbw:>14}{wrong:>8}");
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
