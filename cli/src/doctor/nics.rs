//! RDMA NICs, their ports, and what lets them reach GPU memory.

use anyhow::Result;
use gpucomm_locate::Version;

use super::check::{Finding, Section, Status, Use, for_each_device};
use super::facts::Facts;
use super::switches;
use crate::machine::{Gid, Nic, Port, Probe, Unread};

const RDMA: &[Use] = &[Use::Rdma];

pub(super) fn check(facts: &Facts, mut section: Section) -> Result<()> {
    let nics = &facts.hardware.nics;
    let ports = || {
        nics.iter().flat_map(|nic| {
            let name = |port: &Port| match nic.ports.len() {
                1 => nic.name.clone(),
                _ => format!("{}:{}", nic.name, port.number),
            };
            nic.ports.iter().map(move |port| (name(port), port))
        })
    };

    section.check("nic", RDMA, adapters(facts));

    let mut states = for_each_device(ports().map(|(name, port)| (name, state(port))));
    if !nics.is_empty() && nics.iter().all(|nic| nic.is_down()) {
        states.iter_mut().for_each(|finding| finding.blocks = true);
    }
    let portless = nics.iter().filter(|nic| nic.ports.is_empty());
    states.extend(for_each_device(
        portless.map(|nic| (&nic.name, Finding::unknown("cannot read its ports"))),
    ));
    section.check("nic-port", RDMA, states);

    let roce = ports()
        .filter(|(_, port)| port.fabric == Some("RoCE") && port.state.as_deref() != Some("DOWN"));
    section.check(
        "roce-gid",
        RDMA,
        for_each_device(roce.map(|(name, port)| (name, gid(facts, &port.gids)))),
    );

    if !nics.is_empty() {
        section.check("rdma-stack", RDMA, stack(facts));
        section.check("rdma-settings", RDMA, switches::rdma(facts));
    }
    let peer_memory = peer_memory(facts);
    if !nics.is_empty() || peer_memory.status == Status::Pass {
        section.check("peer-memory", RDMA, [peer_memory]);
    }
    section.check("ibgda", RDMA, switches::ibgda(facts));
    if nics.iter().any(Nic::is_efa) {
        section.check("efa-plugin", RDMA, [efa_plugin(facts)?]);
    }
    Ok(())
}

fn efa_plugin(facts: &Facts) -> Result<Finding> {
    const FIX: &str = "install aws-ofi-nccl, and add its folder to LD_LIBRARY_PATH";
    Ok(match Probe::Plugin.read::<String>(facts.tree)? {
        Ok(name) => Finding::pass(format!("{name} loads")),
        Err(Unread::NotSaved) => {
            Finding::unknown("the saved tree does not say whether NCCL has its plugin for EFA")
        }
        Err(reason) => Finding::lacks(format!("{reason}, so NCCL uses TCP in place of EFA"), FIX),
    })
}

fn adapters(facts: &Facts) -> Vec<Finding> {
    let hardware = &facts.hardware;
    let mut findings = for_each_device(
        hardware
            .nics
            .iter()
            .map(|nic| (&nic.name, Finding::pass(&nic.family))),
    );
    let driverless = Finding {
        blocks: hardware.nics.is_empty(),
        ..Finding::warn(
            "an adapter with no RDMA device",
            "sudo modprobe mlx5_ib    (hfi1 for Omni-Path)\nin a container: use the host's network, or an RDMA device plugin",
        )
    };
    findings.extend(for_each_device(
        hardware
            .driverless_nics
            .iter()
            .map(|pci| (&pci.address, driverless.clone())),
    ));
    if findings.is_empty() {
        findings.push(
            if hardware.bus_is_visible || facts.tree.has_folder("sys/class/infiniband") {
                Finding::lacks(
                    "no RDMA NIC",
                    "none needed on one host; between hosts, NCCL falls back to TCP",
                )
            } else {
                Finding::unknown("sysfs shows neither RDMA devices nor the PCI bus")
            },
        );
    }
    findings
}

fn state(port: &Port) -> Finding {
    let Some((fabric, state)) = port.fabric.zip(port.state.as_deref()) else {
        return Finding::unknown("cannot read the port's link layer and state");
    };
    let fabric = if port.gids.iter().any(|gid| gid.is_v2 == Some(true)) {
        "RoCE v2"
    } else {
        fabric
    };
    match (state, &port.rate) {
        ("ACTIVE", Some(rate)) => Finding::pass(format!("{fabric}, active, {rate}")),
        ("ACTIVE", None) => Finding::pass(format!("{fabric}, active")),
        ("INIT" | "ARMED", _) => Finding::warn(
            format!("{fabric}, cabled but waiting for a subnet manager"),
            "on one host of the fabric: sudo systemctl start opensm",
        ),
        _ => Finding::warn(
            format!("{fabric}, {}", state.to_lowercase()),
            "if the port is meant to be used, check its cable and switch port; for RoCE also `sudo ip link set INTERFACE up`",
        ),
    }
}

/// Only a RoCE v2 GID with a routable address crosses switches that route; IPv4 is preferred.
fn gid(facts: &Facts, gids: &[Gid]) -> Finding {
    let is_routable = |gid: &&Gid| match gid.address.to_ipv4_mapped() {
        Some(address) => !address.is_link_local(),
        None => !gid.address.is_unicast_link_local(),
    };
    let usable = gids
        .iter()
        .filter(|gid| gid.is_v2 == Some(true))
        .filter(is_routable);
    let Some(best) = usable
        .clone()
        .min_by_key(|gid| gid.address.to_ipv4_mapped().is_none())
    else {
        return if gids.is_empty() || gids.iter().any(|gid| gid.is_v2.is_none()) {
            Finding::unknown("cannot read its GID table")
        } else {
            Finding::warn(
                "no RoCE v2 GID with a routable address",
                "give its interface an address: sudo ip address add ADDRESS/PREFIX dev INTERFACE",
            )
        };
    };
    let index = best.index;
    let family = if best.address.to_ipv4_mapped().is_some() {
        "IPv4"
    } else {
        "IPv6"
    };
    for name in ["NCCL_IB_GID_INDEX", "NVSHMEM_IB_GID_INDEX"] {
        let chosen = facts
            .settings
            .get(name)
            .and_then(|value| value.parse::<u32>().ok());
        if let Some(chosen) = chosen.filter(|&chosen| usable.clone().all(|gid| gid.index != chosen))
        {
            return Finding::warn(
                format!("{name} is {chosen}, but the RoCE v2 {family} GID is index {index}"),
                format!("export {name}={index}"),
            );
        }
    }
    Finding::pass(format!("GID index {index} (RoCE v2, {family})"))
}

fn stack(facts: &Facts) -> Vec<Finding> {
    let tree = facts.tree;
    // Only NVIDIA's own builds of these modules carry a version, and only they have mlx_compat.
    let ofed = || {
        ["mlx5_core", "mlx4_core"]
            .iter()
            .find_map(|module| tree.value(format!("sys/module/{module}/version")))
    };
    let is_ofed = facts.has_module("mlx_compat");
    let mut findings = vec![match (is_ofed.then(ofed), &facts.kernel) {
        (Some(Some(version)), _) => Finding::pass(format!("MLNX_OFED {version}")),
        (Some(None), _) => Finding::unknown("MLNX_OFED, whose version cannot be read"),
        (None, Some(kernel)) => Finding::pass(format!("the kernel's own, Linux {kernel}")),
        (None, None) => Finding::unknown("the kernel's own, whose version cannot be read"),
    }];
    match &facts.verbs {
        Ok(()) => {}
        Err(Unread::NotSaved) => findings.push(Finding::unknown(
            "the saved tree does not say whether libibverbs loads",
        )),
        Err(reason) => findings.push(Finding::lacks(
            reason.to_string(),
            "sudo apt install libibverbs1 ibverbs-providers    (dnf: libibverbs)",
        )),
    }
    let has_nodes = || {
        tree.list("dev/infiniband")
            .iter()
            .any(|name| name.starts_with("uverbs"))
    };
    if tree
        .fact("uverbs", has_nodes)
        .is_ok_and(|found| found == Some(false))
    {
        findings.push(Finding::lacks(
            "/dev/infiniband has no uverbs device",
            "sudo modprobe ib_uverbs\nDocker: --device /dev/infiniband",
        ));
    }
    findings
}

fn peer_memory(facts: &Facts) -> Finding {
    let clients = facts.tree.list("sys/kernel/mm/memory_peers");
    let client = ["nvidia-peermem", "nv_mem", "nv_mem_nc"]
        .into_iter()
        .find(|name| clients.iter().any(|client| client == name));
    let module = ["nvidia_peermem", "nv_peer_mem"]
        .into_iter()
        .find(|name| facts.has_module(name));
    if let Some(name) = module.or(client) {
        return Finding::pass(format!("{name} is loaded"));
    }
    match has_dma_buf(facts) {
        Some(true) => Finding::pass("no module, and none needed: the GPUs support DMA-BUF"),
        Some(false) => Finding::warn(
            "neither a peer memory module nor DMA-BUF, so NICs cannot reach GPU memory",
            "sudo modprobe nvidia-peermem",
        ),
        None => Finding::unknown("no peer memory module, and cannot tell whether DMA-BUF works")
            .fix("sudo modprobe nvidia-peermem"),
    }
}

/// What CUDA says; failing that, whether the open kernel module runs on a kernel new enough.
fn has_dma_buf(facts: &Facts) -> Option<bool> {
    let gpus = facts.cuda.iter().flat_map(|cuda| &cuda.gpus);
    gpus.filter_map(|gpu| gpu.dma_buf)
        .reduce(|a, b| a && b)
        .or_else(|| {
            let mut numbers = facts.kernel.as_ref()?.split(['.', '-']).map(str::parse);
            let kernel = Version::new(numbers.next()?.ok()?, numbers.next()?.ok()?, 0);
            Some(facts.kernel_module.as_ref()?.is_open && kernel >= Version::new(5, 12, 0))
        })
}
