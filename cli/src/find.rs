//! `gpucomm find`: the install that a build would use, and the others.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use gpucomm_locate::{Capability, Component, Install, Report, Search, Status, Version};
use serde_json::{Value, json};

/// Show the install of a library that a build would use, the others, and why
///
/// It reads files and runs none of them.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// nccl, nvshmem or gdrcopy
    #[arg(value_name = "LIB")]
    library: Component,
    /// Pass over builds for any other major version of CUDA
    #[arg(long, value_name = "MAJOR")]
    cuda: Option<Version>,
    /// Look for builds for this processor instead of this machine's
    #[arg(long, value_parser = ["x86_64", "aarch64"])]
    arch: Option<String>,
    /// Let DIR stand for /, also in variables
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let mut search = Search::new().cuda(args.cuda.map(|cuda| cuda.major));
    if let Some(root) = &args.root {
        ensure!(root.is_dir(), "--root {} is not a folder", root.display());
        search = search.root(root);
    }
    if let Some(arch) = args.arch {
        search = search.arch(arch);
    }
    let mut report = search.find(args.library);
    // A build stops at a `CUDA_HOME` that leads nowhere.
    if let Err(error) = search.toolkits() {
        report
            .others
            .splice(..0, std::mem::replace(&mut report.chosen, Err(error)));
    }
    let capabilities = report
        .chosen
        .as_ref()
        .ok()
        .and_then(|install| search.capabilities(install));

    let mut out = io::stdout().lock();
    if args.json {
        writeln!(out, "{:#}", to_json(&report, capabilities.as_deref()))?;
    } else {
        print(&mut out, &report, capabilities.as_deref())?;
    }
    Ok(report
        .chosen
        .map_or_else(crate::status::failure, |_| ExitCode::SUCCESS))
}

fn print(
    out: &mut impl Write,
    report: &Report,
    capabilities: Option<&[Capability]>,
) -> io::Result<()> {
    if let Ok(install) = &report.chosen {
        let headers = match &install.include {
            Some(include) => include.dir.display().to_string(),
            None => "none; the checked-in declarations serve".into(),
        };
        writeln!(out, "{}", title(install))?;
        writeln!(out, "  library  {}", install.library.display())?;
        writeln!(out, "  headers  {headers}")?;
        writeln!(out, "  why      {}", install.reason)?;
        for warning in warnings(install) {
            writeln!(out, "  warning  {warning}")?;
        }
    }
    if let Some(capabilities) = capabilities {
        writeln!(out, "\nOptional parts:")?;
        for part in capabilities {
            let state = match &part.missing[..] {
                _ if !part.enabled => "not built".into(),
                [] => "ready".into(),
                missing => format!("built, but the loader finds no {}", missing.join(", ")),
            };
            writeln!(out, "  {:20} {state}", part.name)?;
        }
    }
    if !report.others.is_empty() {
        writeln!(out, "\nNot used:")?;
    }
    for other in &report.others {
        writeln!(out, "  {}, from {}", title(other), other.origin)?;
        writeln!(out, "    {}", other.library.display())?;
        writeln!(out, "    {}", other.reason)?;
    }
    Ok(())
}

/// Such as `NCCL 2.28.9 for CUDA 13`.
pub(crate) fn title(install: &Install) -> String {
    let mut title = match install.version {
        Some(version) => format!("{} {version}", install.component),
        None => format!("{} of unknown version", install.component),
    };
    title.extend(install.cuda.map(|cuda| format!(" for CUDA {}", cuda.major)));
    title
}

fn warnings(install: &Install) -> Vec<String> {
    let mut warnings = Vec::new();
    if let Some(headers) = install.header_mismatch() {
        warnings.push(format!(
            "the headers are from {headers}; the library counts"
        ));
    }
    if install.wheels.len() > 1 {
        let wheels = install.wheels.join(" and ");
        warnings.push(format!("{wheels} have overwritten each other"));
    }
    let problems = install.findings.iter().filter(|it| it.status != Status::Ok);
    warnings.extend(problems.map(ToString::to_string));
    warnings
}

fn to_json(report: &Report, capabilities: Option<&[Capability]>) -> Value {
    let mut object = install_json(report.chosen.as_ref().ok());
    object["error"] = json!(report.chosen.as_ref().err().map(ToString::to_string));
    object["others"] = report.others.iter().map(Some).map(install_json).collect();
    if let Some(capabilities) = capabilities {
        let entry = |c: &Capability| json!({"name": c.name, "option": c.option, "enabled": c.enabled, "missing": c.missing});
        object["capabilities"] = capabilities.iter().map(entry).collect();
    }
    object
}

fn install_json(install: Option<&Install>) -> Value {
    let text = |path: &Path| path.display().to_string();
    let include = install.and_then(|install| install.include.as_ref());
    json!({
        "version": install.and_then(|install| Some(install.version?.to_string())),
        "cuda": install.and_then(|install| Some(install.cuda?.major)),
        "library": install.map(|install| text(&install.library)),
        "include_dir": include.map(|include| text(&include.dir)),
        "header_version": include.map(|include| include.version.to_string()),
        "origin": install.map(|install| install.origin.to_string()),
        "reason": install.map(|install| &install.reason),
        "warnings": install.map(warnings).unwrap_or_default(),
    })
}

/// Lets a search use the system's `pkg-config` where `PATH` is bare, as under cron or `env -i`.
pub(crate) fn offer_pkg_config() {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_on_path = std::env::split_paths(&path).any(|dir| dir.join("pkg-config").is_file());
    if !is_on_path && std::env::var_os("PKG_CONFIG").is_none() {
        let system = [("PKG_CONFIG".into(), "/usr/bin/pkg-config".into())];
        gpucomm_bootstrap::backend::extend_environment(&system.into());
    }
}
