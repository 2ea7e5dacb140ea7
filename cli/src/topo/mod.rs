//! `gpucomm topo`: how GPUs and NICs connect.

mod hierarchy;
mod live;
mod model;
mod parse;
mod paste;
mod svg;
mod text;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use serde_json::json;

use crate::machine::{Hardware, Tree};
use crate::terminal;

pub(crate) use model::{PciPath, Topology};

/// Show how GPUs and NICs connect, and the best NIC for each GPU
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Paths, from fast to slow:
  PIX   one PCIe switch
  PXB   several PCIe switches
  PHB   through a host bridge
  NODE  between host bridges
  SYS   between sockets")]
pub(crate) struct Args {
    /// Read pasted output of `nvidia-smi topo -m` instead of this machine; `-` is standard input
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,

    /// Read a tree saved by `doctor --capture` instead of this machine
    #[arg(long, value_name = "DIR", conflicts_with = "from")]
    root: Option<PathBuf>,

    /// Also draw a picture into FILE
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let topology = match &args.from {
        Some(file) => read(file)?,
        None => Topology::of(&Hardware::read(&Tree::open(args.root.as_deref())?)?)?,
    };
    if let Some(file) = &args.svg {
        crate::picture::save(file, &svg::draw(&topology))?;
    }
    terminal::print(&if args.json {
        format!("{:#}\n", to_json(&topology))
    } else {
        text::draw(&topology)
    })?;
    Ok(ExitCode::SUCCESS)
}

fn read(file: &Path) -> Result<Topology> {
    let (name, text) = if file == Path::new("-") {
        ("standard input".into(), paste::read(io::stdin()))
    } else {
        let text = File::open(file).map_err(Into::into).and_then(paste::read);
        (file.display().to_string(), text)
    };
    text.and_then(|text| parse::parse(&text)).context(name)
}

fn to_json(topology: &Topology) -> serde_json::Value {
    let name = |device: usize| &topology.devices[device].name;
    let gpu = |gpu| {
        let nearest = topology.nearest_nic(gpu);
        let peers = topology.gpus().filter(|&peer| peer != gpu).map(|peer| {
            let link = topology.link(gpu, peer);
            json!({"name": name(peer), "nvlinks": link.nvlinks, "path": link.pci.map(PciPath::code)})
        });
        json!({
            "name": name(gpu),
            "nearest_nic": nearest.map(|(nic, _)| name(nic)),
            "path": nearest.map(|(_, path)| path.code()),
            "numa_node": topology.devices[gpu].numa_node,
            "peers": peers.collect::<Vec<_>>(),
        })
    };
    json!({
        "gpus": topology.gpus().map(gpu).collect::<Vec<_>>(),
        "nics": topology.nics().map(name).collect::<Vec<_>>(),
        "nccl_ib_hca": topology.nccl_ib_hca(),
    })
}
