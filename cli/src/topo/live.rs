//! The topology of a machine, from sysfs and NVML.

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::model::{Device, Fabric, Kind, Link, MAX_DEVICES, PciPath, Topology};
use crate::machine::{Gpu, Hardware, Nic, PciDevice};

impl Topology {
    pub(crate) fn of(hardware: &Hardware) -> Result<Self> {
        let count = hardware.gpus.len() + hardware.nics.len();
        ensure!(
            count <= MAX_DEVICES,
            "this machine has {count} GPUs and NICs, more than the {MAX_DEVICES} that can be placed"
        );
        let only_node = (hardware.numa_nodes == 1).then_some(0);
        let device = |kind, name: &String, model, pci: Option<&PciDevice>| Device {
            kind,
            name: name.clone(),
            model,
            fabric: None,
            numa_node: pci.and_then(|pci| pci.numa_node).or(only_node),
            cpus: pci.and_then(|pci| pci.cpus.clone()),
        };
        let gpus = hardware.gpus.iter().map(|gpu| {
            let pci = gpu.pci.as_ref();
            (device(Kind::Gpu, &gpu.name, gpu.model.clone(), pci), pci)
        });
        let nics = hardware.nics.iter().map(|nic| {
            let kind = if nic.is_down() {
                Kind::DownNic
            } else {
                Kind::Nic
            };
            let pci = nic.pci.as_ref();
            let (device, fabric) = (
                device(kind, &nic.name, Some(nic.family.clone()), pci),
                fabric(nic),
            );
            (Device { fabric, ..device }, pci)
        });
        let (devices, places): (Vec<_>, Vec<_>) = gpus.chain(nics).unzip();

        Ok(Self::new(devices, |a, b| {
            let gpus = hardware.gpus.get(a).zip(hardware.gpus.get(b));
            Link {
                pci: places[a]
                    .zip(places[b])
                    .and_then(|(a, b)| pci_path(a, b, hardware.numa_nodes)),
                nvlinks: gpus.map_or(0, |(a, b)| nvlinks(a, b, &hardware.gpus)),
            }
        }))
    }
}

fn fabric(nic: &Nic) -> Option<Fabric> {
    let active = || nic.ports.iter().filter(|port| port.is_active());
    let mut names = active().filter_map(|port| port.fabric).unique();
    let rates =
        active().filter_map(|port| port.rate.as_ref()?.split([' ', '.']).next()?.parse().ok());
    Some(Fabric {
        name: names.next()?,
        gigabits: rates.fold(0, u32::saturating_add),
        suits_list: names.next().is_none() && !nic.is_efa(),
    })
}

fn pci_path(a: &PciDevice, b: &PciDevice, numa_nodes: usize) -> Option<PciPath> {
    if a.numa_node.zip(b.numa_node).is_some_and(|(a, b)| a != b) {
        return Some(PciPath::Sockets);
    }
    if a.host_bridge.as_ref()? != b.host_bridge.as_ref()? {
        let one_node = numa_nodes <= 1 || a.numa_node.and(b.numa_node).is_some();
        return one_node.then_some(PciPath::HostBridges);
    }
    // A switch shows as two bridges: its upstream port, which both devices share, and a
    // downstream port for each.
    let shared = a
        .bridges
        .iter()
        .zip(&b.bridges)
        .take_while(|(a, b)| a == b)
        .count();
    Some(match a.bridges.len().max(b.bridges.len()) - shared {
        _ if shared == 0 => PciPath::HostBridge,
        0 | 1 => PciPath::Switch,
        _ => PciPath::Switches,
    })
}

/// Direct links, and links into an NVSwitch fabric, any of which reaches every GPU on it.
fn nvlinks(a: &Gpu, b: &Gpu, all: &[Gpu]) -> u32 {
    let count = |gpu: &Gpu, leads: &dyn Fn(&Option<String>) -> bool| {
        let links = gpu.nvml.iter().flat_map(|nvml| &nvml.nvlinks);
        links
            .filter(|link| link.active && leads(&link.remote))
            .count()
    };
    let to_switch =
        |remote: &Option<String>| all.iter().all(|gpu| Some(&gpu.address) != remote.as_ref());
    let direct = count(a, &|remote| remote.as_ref() == Some(&b.address));
    let to_switch_only = |gpu| match count(gpu, &|remote| !to_switch(remote)) {
        0 => count(gpu, &to_switch),
        // The other links of a directly wired GPU lead to CPUs, or to GPUs that we cannot see.
        _ => 0,
    };
    u32::try_from(direct + to_switch_only(a).min(to_switch_only(b))).unwrap_or(u32::MAX)
}
