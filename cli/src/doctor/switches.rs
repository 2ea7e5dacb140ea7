//! Valid settings that turn a fast path off, or that need something of the machine.

use gpucomm_locate::shared::{Filter, selects};

use super::check::Finding;
use super::facts::Facts;
use crate::machine::Nic;

/// NCCL takes a number, and NVSHMEM a word too.
fn is_on(facts: &Facts, name: &str) -> bool {
    let value = facts.settings.get(name).map(str::trim);
    value.is_some_and(|value| match name.starts_with("NCCL_") {
        true => value.starts_with(|digit| ('1'..='9').contains(&digit)),
        false => !value.is_empty() && !value.starts_with(['0', 'n', 'N', 'f', 'F']),
    })
}

fn is(facts: &Facts, name: &str, words: &[&str]) -> bool {
    let value = facts.settings.get(name);
    value.is_some_and(|value| words.iter().any(|word| word.eq_ignore_ascii_case(value)))
}

/// A finding for each setting that is in effect, with what it does.
fn report<const N: usize>(facts: &Facts, rules: [(&str, bool, &str); N]) -> Vec<Finding> {
    let finding = |(name, _, effect)| {
        let value = facts.settings.get(name).unwrap_or_default();
        let fix = format!("unset {name}, in nccl.conf too");
        Finding::lacks(format!("{name}={value} {effect}"), fix)
    };
    rules
        .into_iter()
        .filter(|rule| rule.1)
        .map(finding)
        .collect()
}

pub(super) fn peers(facts: &Facts) -> Vec<Finding> {
    const EFFECT: &str = "turns off direct access between GPUs";
    let on = |name| (name, is_on(facts, name), EFFECT);
    let level = "NCCL_P2P_LEVEL";
    let is_local = (level, is(facts, level, &["LOC", "0"]), EFFECT);
    report(
        facts,
        [on("NCCL_P2P_DISABLE"), on("NVSHMEM_DISABLE_P2P"), is_local],
    )
}

fn wants_ibgda(facts: &Facts) -> bool {
    is_on(facts, "NVSHMEM_IB_ENABLE_IBGDA") || is(facts, "NVSHMEM_REMOTE_TRANSPORT", &["ibgda"])
}

pub(super) fn rdma(facts: &Facts) -> Vec<Finding> {
    const TCP: &str = "leaves NCCL only TCP between hosts";
    let (settings, nics) = (&facts.settings, &facts.hardware.nics);
    let uses_verbs = !nics.iter().all(Nic::is_efa);
    let one_of = |name, words, effect| (name, is(facts, name, words), effect);
    let loopback = |name| {
        let lists = settings.get(name).zip(settings.interfaces.as_ref());
        let is_only_lo = lists.is_some_and(|(filter, all)| {
            all.iter()
                .filter(|it| selects(filter, it))
                .eq(["lo"].iter())
        });
        (
            name,
            is_only_lo,
            "selects only loopback, which no other host can reach",
        )
    };
    let no_nic = |name| {
        let filter = settings.get(name).map(Filter::new);
        let is_empty = filter.is_some_and(|it| !nics.iter().any(|nic| nic.is_selected_by(&it)));
        (name, uses_verbs && is_empty, "selects no NIC")
    };
    let (disable, transport) = ("NCCL_IB_DISABLE", "NVSHMEM_REMOTE_TRANSPORT");
    let has_no_transport = is(facts, transport, &["none"]) && !wants_ibgda(facts);
    let rules = [
        (disable, uses_verbs && is_on(facts, disable), TCP),
        one_of("NCCL_NET", &["Socket"], TCP),
        one_of(
            "NCCL_NET_GDR_LEVEL",
            &["LOC", "0"],
            "turns off GPUDirect RDMA",
        ),
        (transport, has_no_transport, "leaves NVSHMEM no network"),
        loopback("NCCL_SOCKET_IFNAME"),
        loopback("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"),
        no_nic("NCCL_IB_HCA"),
        no_nic("NVSHMEM_HCA_LIST"),
    ];
    report(facts, rules)
}

/// A GPU rings a NIC's doorbell only with a driver option. Otherwise the CPU can, through GDRCopy.
pub(super) fn ibgda(facts: &Facts) -> Option<Finding> {
    const OPTION: &str = "PeerMappingOverride=1";
    if !wants_ibgda(facts) {
        return None;
    }
    let Some(lines) = facts.tree.lines("proc/driver/nvidia/params") else {
        return Some(Finding::unknown(format!(
            "cannot tell whether the driver has {OPTION}"
        )));
    };
    let may_use_cpu = !is(facts, "NVSHMEM_IBGDA_NIC_HANDLER", &["gpu"]);
    Some(if lines.iter().any(|line| line.contains(OPTION)) {
        Finding::pass(format!("the driver has {OPTION}"))
    } else if may_use_cpu && facts.has_module("gdrdrv") {
        Finding::pass(format!("through the CPU, since the driver lacks {OPTION}"))
    } else {
        Finding::lacks(
            format!("IBGDA is turned on, but the driver lacks {OPTION}"),
            format!(
                "put this line in /etc/modprobe.d/nvidia.conf, update the initramfs and restart:\n\
                 options nvidia NVreg_EnableStreamMemOPs=1 NVreg_RegistryDwords=\"{OPTION};\""
            ),
        )
    })
}
