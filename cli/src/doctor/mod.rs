//! `gpucomm doctor`: is this machine ready, and if not, what should be typed?

mod check;
mod driver;
mod facts;
mod gdrcopy;
mod gpus;
mod inventory;
mod launchers;
mod libraries;
mod limits;
mod nics;
mod nvlink;
mod paths;
mod report;
mod settings;
mod switches;
mod verdict;
pub(crate) mod verify;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;

use self::check::{Check, Section, Status, Use};
use self::facts::Facts;
use crate::machine::Tree;
use crate::{status, terminal};

/// Check the installs and the machine, and say how to fix what is wrong
///
/// It needs no root and changes nothing. What it cannot read is `unknown`, never a pass. It ends
/// with a verdict for one GPU, several GPUs, RDMA across hosts, and GDRCopy.
#[derive(Debug, clap::Args)]
#[command(
    after_help = status::HELP
)]
pub(crate) struct Args {
    /// Also run a real put and a real all-reduce on two ranks
    #[arg(long, conflicts_with = "root")]
    verify: bool,

    /// Check a saved tree instead of this machine; DIR stands for `/`
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,

    /// Save what was read into a new folder for a bug report, without host names, addresses,
    /// serial numbers and the values of settings that no check reads
    #[arg(long, value_name = "DIR")]
    capture: Option<PathBuf>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let tree = Tree::open(args.root.as_deref())?;
    if let Some(folder) = &args.capture {
        crate::install::refuse_tilde(folder)?;
        Tree::check_capture_folder(folder)?;
    }
    let facts = Facts::gather(&tree)?;
    let mut checks = examine(&facts)?;
    if args.verify {
        verify::check(&facts, Section::new("Verification", &mut checks));
    }
    if let Some(folder) = &args.capture {
        tree.capture(folder)?;
        terminal::say(format_args!(
            "gpucomm: saved; read it with `gpucomm doctor --root {}`, and pack it with tar, which \
             keeps its links",
            terminal::quoted(folder.display())
        ));
    }

    let verdicts = verdict::verdicts(&checks, facts.hardware.gpus.len());
    terminal::print(&if args.json {
        format!("{:#}\n", json!({"checks": checks, "verdicts": verdicts}))
    } else {
        report::draw(&checks, &verdicts)
    })?;
    let failed = checks.iter().any(|check| check.status == Status::Fail);
    Ok(status::of(!failed))
}

fn examine(facts: &Facts) -> Result<Vec<Check>> {
    let mut checks = Vec::new();
    let mut software = Section::new("Software", &mut checks);
    driver::check(facts, &mut software);
    libraries::check(facts, &mut software);
    let visible = settings::visible_devices(facts);
    software.check("cuda-visible-devices", Use::ALL, [visible]);
    software.check("settings", Use::JOBS, settings::check(facts)?);
    software.check("peer-access", &[Use::SeveralGpus], switches::peers(facts));
    software.check("launchers", Use::PEERS, launchers::check(facts));

    gpus::check(facts, Section::new("GPUs", &mut checks));
    nics::check(facts, Section::new("NICs", &mut checks))?;
    paths::check(facts, Section::new("Topology", &mut checks));
    gdrcopy::check(facts, Section::new("GDRCopy", &mut checks))?;
    limits::check(facts, Section::new("Limits", &mut checks))?;
    Ok(checks)
}
