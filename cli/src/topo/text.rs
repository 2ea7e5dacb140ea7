//! The topology, drawn for a terminal.

use std::collections::BTreeMap;

use anstyle::Style;
use itertools::Itertools;

use super::hierarchy::{self, Node};
use super::model::{Kind, PciPath, Topology};
use crate::terminal::{ACCENT, BAD, BOLD, CAUTION, DIM, GOOD, count};

pub(super) fn draw(topology: &Topology) -> String {
    let mut sections = vec![
        tree(topology),
        between_gpus(topology),
        nearest_nics(topology),
    ];
    if topology.gpus().next().is_none() {
        sections.push(vec![
            "No GPU found. To draw another machine: gpucomm topo --from FILE".into(),
        ]);
    }
    sections.retain(|lines| !lines.is_empty());
    sections.iter().map(|it| it.join("\n") + "\n").join("\n")
}

fn tree(topology: &Topology) -> Vec<String> {
    let mut lines = Vec::new();
    for socket in hierarchy::sockets(topology) {
        lines.push(format!(
            "{BOLD}{}{BOLD:#}{}",
            socket.title,
            aside(&socket.detail)
        ));
        branches(topology, &socket.children, "", &mut lines);
    }
    lines
}

fn branches(topology: &Topology, nodes: &[Node], indent: &str, lines: &mut Vec<String>) {
    for (position, node) in nodes.iter().enumerate() {
        let (branch, below) = if position + 1 < nodes.len() {
            ("├─", "│  ")
        } else {
            ("└─", "   ")
        };
        match node {
            Node::Device(index) => {
                let device = &topology.devices[*index];
                let style = if device.kind == Kind::Gpu {
                    GOOD
                } else {
                    ACCENT
                };
                let down = (device.kind == Kind::DownNic).then(|| "down".to_owned());
                let detail: Vec<_> = device.model.clone().into_iter().chain(down).collect();
                lines.push(format!(
                    "{indent}{branch} {style}{}{style:#}{}",
                    device.name,
                    aside(&detail)
                ));
            }
            Node::Bridge { reach, children } => {
                lines.push(format!(
                    "{indent}{branch} {}",
                    hierarchy::bridge_name(*reach)
                ));
                branches(topology, children, &format!("{indent}{below}"), lines);
            }
        }
    }
}

fn aside(detail: &[String]) -> String {
    if detail.is_empty() {
        String::new()
    } else {
        format!("  {DIM}{}{DIM:#}", detail.join(", "))
    }
}

fn between_gpus(topology: &Topology) -> Vec<String> {
    if topology.gpus().count() < 2 {
        return Vec::new();
    }
    let mut lines = vec![format!("{BOLD}Between GPUs{BOLD:#}")];
    if let Some(links) = topology.uniform_nvlinks() {
        lines.push(format!(
            "  {GOOD}{}{GOOD:#} between any two",
            count(links as usize, "NVLink")
        ));
        return lines;
    }
    let name = |gpu: usize| topology.devices[gpu].name.as_str();
    // For each GPU, its later peers by the way that leads to them, best first.
    let mut ways: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (a, b, link) in topology.gpu_pairs() {
        let pci = link.pci.filter(|_| link.nvlinks == 0);
        ways.entry((a, std::cmp::Reverse(link.nvlinks), pci))
            .or_default()
            .push(name(b));
    }
    let width = ways
        .values()
        .map(|peers| peers.join(" ").len())
        .max()
        .unwrap_or(0);
    for ((gpu, std::cmp::Reverse(nvlinks), pci), peers) in ways {
        let way = match (nvlinks, pci) {
            (0, Some(path)) => describe(path),
            (0, None) => "path unknown".into(),
            _ => format!(
                "{GOOD}{:4}{GOOD:#}  {}",
                format!("NV{nvlinks}"),
                count(nvlinks as usize, "NVLink")
            ),
        };
        lines.push(format!(
            "  {} to {:width$}  {way}",
            name(gpu),
            peers.join(" ")
        ));
    }
    lines
}

fn nearest_nics(topology: &Topology) -> Vec<String> {
    if topology.gpus().next().is_none() {
        return Vec::new();
    }
    let mut lines = vec![format!("{BOLD}Nearest NIC{BOLD:#}")];
    if topology.nics().next().is_none() {
        lines.push("  no RDMA NIC; one is needed only between hosts".into());
        return lines;
    }
    let name = |device: usize| topology.devices[device].name.as_str();
    let width = topology
        .nics()
        .map(|nic| name(nic).chars().count())
        .max()
        .unwrap_or(0)
        .min(24);
    for gpu in topology.gpus() {
        lines.push(match topology.nearest_nic(gpu) {
            Some((nic, path)) => {
                format!("  {}  {:width$}  {}", name(gpu), name(nic), describe(path))
            }
            None => format!("  {}  unknown", name(gpu)),
        });
    }
    lines.push(String::new());
    lines.push(match topology.nccl_ib_hca() {
        Some(value) => format!("  export NCCL_IB_HCA='{value}'"),
        None if topology
            .devices
            .iter()
            .any(|device| device.fabric.is_some()) =>
        {
            "  No value of NCCL_IB_HCA is advised for these NICs".into()
        }
        None => {
            "  NCCL_IB_HCA takes device names such as mlx5_0, as in the table's NIC legend".into()
        }
    });
    lines
}

fn describe(path: PciPath) -> String {
    let style: Style = match path {
        PciPath::Sockets => BAD,
        _ if path.is_slow() => CAUTION,
        _ => GOOD,
    };
    format!("{style}{:4}{style:#}  {}", path.code(), path.meaning())
}
