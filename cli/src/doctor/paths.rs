//! What lies between a GPU and its peers: distance, ACS and the IOMMU.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::check::{Finding, Section, Use, for_each_device};
use super::facts::Facts;
use crate::machine::Acs;
use crate::terminal::{count, plain, quoted};
use crate::topo::{PciPath, Topology};

const GROUPS: &str = "sys/kernel/iommu_groups";

pub(super) fn check(facts: &Facts, mut section: Section) {
    let in_vm = is_virtual(facts);
    section.check("gpu-nic-path", &[Use::Rdma], nearest_nics(facts));
    section.check("acs", Use::PEERS, acs(facts, in_vm));
    section.check("iommu", Use::PEERS, iommu(facts, in_vm));
}

fn is_virtual(facts: &Facts) -> bool {
    let cpu = facts.tree.lines("proc/cpuinfo").unwrap_or_default();
    let flagged = cpu
        .iter()
        .any(|line| line.starts_with("flags") && line.split(' ').any(|flag| flag == "hypervisor"));
    // Arm has no such flag.
    let product = ["sys_vendor", "product_name"]
        .map(|name| facts.tree.value(format!("sys/class/dmi/id/{name}")));
    let named = product.iter().flatten().any(|name| {
        ["QEMU", "KVM", "VMware", "Xen", "Virtual"]
            .iter()
            .any(|maker| name.contains(maker))
    });
    flagged || named || facts.tree.value("sys/hypervisor/type").is_some()
}

fn nearest_nics(facts: &Facts) -> Vec<Finding> {
    if facts.hardware.nics.is_empty() {
        return Vec::new();
    }
    let topology = match Topology::of(&facts.hardware) {
        Ok(topology) => topology,
        Err(error) => return vec![Finding::unknown(error.to_string())],
    };
    let judge = |gpu| {
        let Some((nic, path)) = topology.nearest_nic(gpu) else {
            return Finding::unknown("sysfs does not show where it and the NICs sit");
        };
        let route = format!(
            "{} by {}, {}",
            topology.devices[nic].name,
            path.code(),
            path.meaning()
        );
        match path {
            PciPath::Sockets => Finding::warn(
                route + ", where GPUDirect RDMA may not work at all",
                "put a NIC on each socket that has GPUs, or use only the GPUs on the NIC's socket",
            ),
            _ if path.is_slow() => Finding::warn(
                route,
                "if the machine has PCIe switches, put a NIC on each GPU's; see `gpucomm topo`",
            ),
            _ => Finding::pass(route),
        }
    };
    for_each_device(
        topology
            .gpus()
            .map(|gpu| (&topology.devices[gpu].name, judge(gpu))),
    )
}

fn acs(facts: &Facts, in_vm: bool) -> Vec<Finding> {
    let hardware = &facts.hardware;
    if hardware.gpus.is_empty() {
        return Vec::new();
    }
    let devices = hardware.pci_devices().map(|(_, pci)| pci);
    let devices = devices.chain(&hardware.driverless_nics);
    let bridges: BTreeSet<_> = devices.flat_map(|pci| &pci.bridges).collect();
    if bridges.is_empty() {
        return vec![Finding::unknown(
            "no PCIe bridge above the GPUs is visible here",
        )];
    }

    let (mut redirecting, mut need_root, mut unreadable) = (Vec::new(), 0, 0);
    for bridge in &bridges {
        match Acs::read(facts.tree, bridge) {
            Acs::Control(control) if Acs::redirects(control) => {
                let address = bridge.file_name().unwrap_or_default();
                redirecting.push((plain(&address.to_string_lossy()), control));
            }
            Acs::Control(_) => {}
            Acs::NeedsRoot => need_root += 1,
            Acs::Unreadable => unreadable += 1,
        }
    }

    let fix = if in_vm {
        "a virtual machine needs ACS; ask its provider to turn on ATS for the NICs".to_owned()
    } else {
        let addresses = redirecting
            .iter()
            .map(|(address, _)| quoted(address))
            .join(" ");
        format!(
            "turn ACS off in the firmware setup; until the next boot:\n\
             for bridge in {addresses}; do sudo setpci -s \"$bridge\" ECAP_ACS+6.w=0; done"
        )
    };
    let mut findings = for_each_device(redirecting.iter().map(|(address, control)| {
        let detail =
            format!("ACS control {control:#06x} sends traffic between peers through the CPU");
        (address, Finding::warn(detail, &fix))
    }));
    let counted = |number| count(number, "bridge");
    if need_root > 0 {
        let detail = format!("reading ACS on {} needs root", counted(need_root));
        findings.push(Finding::unknown(detail).fix("sudo \"$(command -v gpucomm)\" doctor"));
    }
    if unreadable > 0 {
        let detail = format!("cannot read the configuration of {}", counted(unreadable));
        findings.push(Finding::unknown(detail));
    }
    if findings.is_empty() {
        let all = counted(bridges.len());
        let detail = format!("no redirection on {all} above the GPUs and NICs");
        findings.push(Finding::pass(detail));
    }
    findings
}

fn iommu(facts: &Facts, in_vm: bool) -> Vec<Finding> {
    let tree = facts.tree;
    let judge = |kind: Option<String>| match kind.as_deref() {
        Some("identity") => Finding::pass("passthrough (identity)"),
        Some(kind @ ("DMA" | "DMA-FQ")) if in_vm => Finding::warn(
            format!("the IOMMU translates ({kind}), which is usual in a virtual machine"),
            "only if transfers between devices are slow, add `iommu=pt` to the guest's kernel command line",
        ),
        Some(kind @ ("DMA" | "DMA-FQ")) => Finding::warn(
            format!(
                "the IOMMU translates ({kind}), which can slow or hang transfers between devices"
            ),
            "add `iommu=pt` (Arm: `iommu.passthrough=1`) to the kernel command line and restart",
        ),
        Some(kind) => Finding::unknown(format!("an IOMMU group of type {kind}")),
        None => Finding::unknown("cannot read the type of its IOMMU group"),
    };

    let grouped = facts.hardware.pci_devices().filter_map(|(name, pci)| {
        let group = tree.resolve(pci.folder.join("iommu_group"))?;
        Some((name, judge(tree.value(group.join("type")))))
    });
    let findings = for_each_device(grouped);
    if !findings.is_empty() {
        return findings;
    }
    // No device names its group, so the machine's groups are the best evidence.
    let kinds: BTreeSet<_> = tree
        .list(GROUPS)
        .iter()
        .map(|group| tree.value(format!("{GROUPS}/{group}/type")))
        .collect();
    match (kinds.is_empty(), tree.has_folder(GROUPS)) {
        (false, _) => kinds.into_iter().map(judge).collect(),
        (true, true) => vec![Finding::pass(if in_vm {
            "none in this virtual machine"
        } else {
            "off"
        })],
        (true, false) => vec![Finding::unknown("sysfs does not show IOMMU groups")],
    }
}
