//! `gpucomm compat`: what the compatibility matrix says about a combination.

use std::io::{self, Write};
use std::process::ExitCode;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use gpucomm_locate::{Combination, Component, Driver, Finding, Status, Version};
use serde_json::json;

/// Judge a combination of versions against the compatibility matrix
///
/// Versions may be typed as packages give them: 2.6, v2.6.0, 2.18.3-1, 2.28.9+cuda13.0. The
/// numbers in logs do too: 22809 for NCCL 2.28.9, and 12080 for CUDA 12.8.
#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("question").required(true).multiple(true)))]
pub(crate) struct Args {
    /// A release of NVSHMEM
    #[arg(long, value_name = "V", group = "question")]
    nvshmem: Option<Build>,
    /// A release of NCCL
    #[arg(long, value_name = "V", group = "question")]
    nccl: Option<Build>,
    /// A release of GDRCopy
    #[arg(long, value_name = "V", group = "question")]
    gdrcopy: Option<Build>,
    /// The CUDA release that the libraries are built with
    #[arg(long, value_name = "V", group = "question", value_parser = cuda)]
    cuda: Option<Version>,
    /// The driver's release (535.104.05), or the CUDA release that nvidia-smi shows for it (12.2)
    #[arg(long, value_name = "V", group = "question", value_parser = driver)]
    driver: Option<Driver>,
    /// The GPU's compute capability (9.0, sm_90) or architecture (hopper)
    #[arg(long, value_name = "ARCH", group = "question", value_parser = gpu)]
    gpu: Option<Version>,
    /// Print the whole matrix as Markdown
    #[arg(long, group = "question", exclusive = true)]
    table: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// A release, and the CUDA that its name says it is built with.
#[derive(Clone, Copy)]
pub(crate) struct Build {
    pub version: Version,
    pub cuda: Option<Version>,
}

impl FromStr for Build {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let cuda = text
            .split_once("cuda")
            .map(|(_, release)| cuda(release))
            .transpose()?;
        let version = decode(text, Version::from_nccl_code)?;
        ensure!(version.major < 10, "write it like 2.28.9");
        Ok(Self { version, cuda })
    }
}

/// A release, or the single number that a log prints for it.
fn decode(text: &str, from_code: fn(u32) -> Version) -> Result<Version> {
    let version: Version = text.parse()?;
    Ok(match (version.major, version.minor, version.patch) {
        (code @ 1000..100_000, 0, 0) => from_code(code),
        _ => version,
    })
}

pub(crate) fn cuda(text: &str) -> Result<Version> {
    let version = decode(text, Version::from_cuda_code)?;
    ensure!(version.major < 100, "write it like 12.8");
    Ok(version)
}

fn driver(text: &str) -> Result<Driver> {
    let text = text.strip_prefix(['r', 'R']).unwrap_or(text);
    let version = decode(text, Version::from_cuda_code)?;
    match version.major {
        ..100 => Ok(Driver::Cuda(version)),
        100..1000 => Ok(Driver::Release(version)),
        _ => bail!("write it like 535.104.05, or 12.2"),
    }
}

fn gpu(text: &str) -> Result<Version> {
    const NAMES: [(&str, u32); 7] = [
        ("pascal", 60),
        ("volta", 70),
        ("turing", 75),
        ("ampere", 80),
        ("ada", 89),
        ("hopper", 90),
        ("blackwell", 100),
    ];
    let text = text.to_ascii_lowercase();
    let named = NAMES
        .iter()
        .find(|(name, _)| *name == text)
        .map(|&(_, code)| code);
    let digits = text
        .trim_start_matches("sm")
        .trim_start_matches('_')
        .trim_end_matches(['a', 'f']);
    match named.or(digits.parse().ok().filter(|code| *code >= 30)) {
        Some(code) => Ok(Version::new(code / 10, code % 10, 0)),
        None => text
            .parse()
            .ok()
            .context("write it like 9.0, sm_90 or hopper"),
    }
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let mut out = io::stdout().lock();
    if args.table {
        write!(out, "{}", gpucomm_locate::matrix_table())?;
        return Ok(ExitCode::SUCCESS);
    }
    let findings = judge(&args);
    let status = Status::of(&findings);
    if args.json {
        let entry = |f: &Finding| json!({"status": f.status.to_string(), "detail": f.detail, "fix": f.fix, "source": f.source});
        let findings: Vec<_> = findings.iter().map(entry).collect();
        let answer = json!({"status": status.to_string(), "findings": findings});
        writeln!(out, "{answer:#}")?;
    } else {
        let verdict = match status {
            Status::Ok => "nothing is known against this combination",
            Status::Warn => "this combination may work",
            Status::Fail => "this combination does not work",
        };
        writeln!(out, "{status}: {verdict}")?;
        for finding in &findings {
            let (detail, source) = (&finding.detail, &finding.source);
            writeln!(out, "  {:4}  {detail} ({source})", finding.status)?;
            if let Some(fix) = &finding.fix {
                writeln!(out, "        {fix}")?;
            }
        }
    }
    Ok(crate::status::of(status != Status::Fail))
}

/// Judges the libraries with `--cuda`, and each that names a CUDA of its own with that one too.
fn judge(args: &Args) -> Vec<Finding> {
    let machine = Combination::new().driver(args.driver).gpu(args.gpu);
    let mut together = machine.clone().cuda(args.cuda);
    let mut apart = Vec::new();
    for (component, build) in [
        (Component::Nvshmem, args.nvshmem),
        (Component::Nccl, args.nccl),
        (Component::Gdrcopy, args.gdrcopy),
    ] {
        let Some(Build { version, cuda }) = build else {
            continue;
        };
        together = together.library(component, version);
        if cuda.is_some() {
            let alone = machine.clone().library(component, version).cuda(cuda);
            apart.extend(alone.judge());
        }
    }
    let mut findings = together.judge();
    for finding in apart {
        if !findings.iter().any(|known| known.detail == finding.detail) {
            findings.push(finding);
        }
    }
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.status));
    findings
}
