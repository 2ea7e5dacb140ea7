//! RDMA NICs, from sysfs.

use std::net::Ipv6Addr;
use std::path::Path;

use gpucomm_locate::shared::Filter;

use super::pci::MELLANOX;
use super::{PciDevice, Tree};
use crate::terminal::plain;

const CLASS: &str = "sys/class/infiniband";

pub(crate) struct Nic {
    /// Such as `mlx5_0`.
    pub name: String,
    /// Such as "ConnectX-7".
    pub family: String,
    pub pci: Option<PciDevice>,
    pub ports: Vec<Port>,
}

pub(crate) struct Port {
    pub number: String,
    /// Such as `ACTIVE`, `INIT` or `DOWN`.
    pub state: Option<String>,
    pub rate: Option<String>,
    /// "InfiniBand", "RoCE", "iWARP", "Omni-Path" or "EFA".
    pub fabric: Option<&'static str>,
    /// The entries in use; read for RoCE only.
    pub gids: Vec<Gid>,
}

pub(crate) struct Gid {
    pub index: u32,
    pub address: Ipv6Addr,
    pub is_v2: Option<bool>,
}

impl Nic {
    /// Whether `test` holds for the number of one of its ports, or for `None` if none is known.
    pub(crate) fn has_port(&self, test: impl Fn(Option<&str>) -> bool) -> bool {
        self.ports.iter().any(|port| test(Some(&port.number)))
            || self.ports.is_empty() && test(None)
    }

    pub(crate) fn is_selected_by(&self, filter: &Filter) -> bool {
        self.has_port(|port| filter.selects(&self.name, port))
    }

    /// Whether it is Amazon's, which NCCL drives only through a plugin.
    pub(crate) fn is_efa(&self) -> bool {
        self.ports.iter().any(|port| port.fabric == Some("EFA"))
    }

    pub(crate) fn is_down(&self) -> bool {
        !self.ports.is_empty()
            && self
                .ports
                .iter()
                .all(|port| port.state.is_some() && !port.is_active())
    }
}

impl Port {
    pub(crate) fn is_active(&self) -> bool {
        self.state.as_deref() == Some("ACTIVE")
    }
}

pub(super) fn all(tree: &Tree) -> Vec<Nic> {
    let nic = |name: String| {
        let folder = Path::new(CLASS).join(&name);
        let pci = PciDevice::read(tree, folder.join("device"));
        let family = family(&name, pci.as_ref());
        let is_iwarp = tree
            .value(folder.join("node_type"))
            .is_some_and(|kind| kind.ends_with("RNIC"));
        let port = |number: String| {
            let folder = folder.join("ports").join(&number);
            // The transport reads InfiniBand for RoCE too; only the link layer tells them apart.
            let fabric = match (family, tree.value(folder.join("link_layer")).as_deref()) {
                ("Omni-Path", _) => Some("Omni-Path"),
                ("Amazon EFA", _) => Some("EFA"),
                (_, Some("Ethernet")) if is_iwarp => Some("iWARP"),
                (_, Some("Ethernet")) => Some("RoCE"),
                (_, Some("InfiniBand")) => Some("InfiniBand"),
                _ => None,
            };
            let state = tree.value(folder.join("state"));
            Port {
                number: plain(&number),
                state: state.and_then(|state| Some(state.split_whitespace().last()?.to_owned())),
                rate: tree.value(folder.join("rate")),
                gids: if fabric == Some("RoCE") {
                    gids(tree, &folder)
                } else {
                    Vec::new()
                },
                fabric,
            }
        };
        Nic {
            ports: tree
                .list(folder.join("ports"))
                .into_iter()
                .map(port)
                .collect(),
            name: plain(&name),
            family: family.into(),
            pci,
        }
    };
    tree.list(CLASS).into_iter().map(nic).collect()
}

fn gids(tree: &Tree, port: &Path) -> Vec<Gid> {
    let gid = |name: String| {
        let address: Ipv6Addr = tree.value(port.join("gids").join(&name))?.parse().ok()?;
        // An unused entry is all zeroes, on some kernels after a link-local prefix.
        let index = name
            .parse()
            .ok()
            .filter(|_| address.segments()[4..] != [0; 4])?;
        let kind = tree.value(port.join("gid_attrs/types").join(&name));
        Some(Gid {
            index,
            address,
            is_v2: kind.map(|kind| kind.ends_with("v2")),
        })
    };
    tree.list(port.join("gids"))
        .into_iter()
        .filter_map(gid)
        .collect()
}

fn family(name: &str, pci: Option<&PciDevice>) -> &'static str {
    const INTEL: u32 = 0x8086;
    let (vendor, device) = pci.map_or((None, None), |pci| (pci.vendor, pci.device));
    let driver = |prefix| name.starts_with(prefix);
    match (vendor, device) {
        (Some(MELLANOX), Some(0x1003 | 0x1004 | 0x1007)) => "ConnectX-3",
        (Some(MELLANOX), Some(0x1013..=0x1016)) => "ConnectX-4",
        (Some(MELLANOX), Some(0x1017..=0x101a)) => "ConnectX-5",
        (Some(MELLANOX), Some(0x101b..=0x101d | 0x101f)) => "ConnectX-6",
        (Some(MELLANOX), Some(0x1021)) => "ConnectX-7",
        (Some(MELLANOX), Some(0x1023)) => "ConnectX-8",
        (Some(MELLANOX), Some(0xa2d2..=0xa2df)) => "BlueField",
        _ if vendor == Some(MELLANOX) || driver("mlx") => "ConnectX",
        _ if (vendor, device) == (Some(INTEL), Some(0x24f0)) || driver("hfi1") => "Omni-Path",
        _ if vendor == Some(INTEL) || driver("irdma") => "Intel Ethernet",
        _ if vendor == Some(0x14e4) || driver("bnxt") => "Broadcom NetXtreme",
        _ if vendor == Some(0x1d0f) || driver("efa") => "Amazon EFA",
        _ if driver("rxe") || driver("siw") => "software RDMA",
        _ => "RDMA adapter",
    }
}
