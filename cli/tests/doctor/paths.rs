//! Distances, ACS and the IOMMU.

use crate::*;

#[test]
fn acs_that_redirects_warns_and_names_its_bridge() {
    let machine = Machine::new();
    machine
        .bridges(&acs_config(0x0000))
        .expect("acs", "pass", &["4 bridges"]);
    machine.file(
        &format!("sys/devices/{SWITCH}/0000:12:01.0/config"),
        acs_config(0x001d),
    );
    machine.expect(
        "acs",
        "warn",
        &["0x001d", "for bridge in 0000:12:01.0; do sudo setpci"],
    );
}

#[test]
fn acs_that_cannot_be_read_is_never_a_pass() {
    let mut looping = vec![0; 4096];
    looping[0x100..0x104].copy_from_slice(&0x1001_0001_u32.to_le_bytes());
    let clear = acs_config(0x0000);
    for (config, reason) in [
        (&clear[..64], "needs root"),
        (&clear[..256], "cannot read"),
        (&clear[..0x14e], "cannot read"),
        (&looping, "cannot read"),
    ] {
        let machine = Machine::new();
        machine
            .bridges(&clear)
            .file(&format!("sys/devices/{SWITCH}/config"), config);
        machine.expect("acs", "unknown", &[reason]);
    }
}

#[test]
fn acs_on_a_bridge_above_other_devices_does_not_matter() {
    let machine = Machine::new();
    let disk = "pci0000:10/0000:10:02.0/0000:20:00.0";
    machine
        .bridges(&acs_config(0))
        .device(disk, ["0x144d", "0xa80a", "0x010802"], 0);
    machine.file(
        "sys/devices/pci0000:10/0000:10:02.0/config",
        acs_config(0x001d),
    );
    machine.expect("acs", "pass", &[]);
}

fn with_iommu(kind: &str) -> Machine {
    let machine = Machine::new();
    machine
        .file("sys/kernel/iommu_groups/7/type", format!("{kind}\n"))
        .file("sys/kernel/iommu_groups/8/type", "DMA\n")
        .link(
            &format!("sys/devices/{SWITCH}/0000:12:00.0/0000:13:00.0/iommu_group"),
            "sys/kernel/iommu_groups/7",
        );
    machine
}

#[test]
fn an_iommu_that_translates_warns_and_more_softly_in_a_virtual_machine() {
    for kind in ["DMA", "DMA-FQ"] {
        let machine = with_iommu(kind);
        machine.expect("iommu", "warn", &[kind, "slow or hang", "iommu=pt"]);
        machine.file("proc/cpuinfo", "flags\t\t: fpu hypervisor sse\n");
        machine.expect("iommu", "warn", &["usual in a virtual machine"]);
    }
}

#[test]
fn an_iommu_in_passthrough_or_off_passes() {
    with_iommu("identity").expect("iommu", "pass", &["identity"]);
    Machine::new()
        .folder("sys/kernel/iommu_groups")
        .expect("iommu", "pass", &["off"]);
}

#[test]
fn the_farther_the_nic_the_stronger_the_warning() {
    for (place, numa_node, status, route) in [
        (format!("{SWITCH}/0000:12:01.0"), 0, "pass", "PIX, one"),
        (
            format!("{SWITCH}/0000:12:01.0/0000:14:00.0/0000:15:00.0"),
            0,
            "pass",
            "PXB, several",
        ),
        ("pci0000:10/0000:10:02.0".into(), 0, "warn", "PHB, slow:"),
        ("pci0000:30/0000:30:01.0".into(), 0, "warn", "NODE, slow:"),
        (
            "pci0000:90/0000:90:01.0".into(),
            1,
            "warn",
            "SYS, slowest: crosses sockets, where GPUDirect RDMA may not work",
        ),
    ] {
        let machine = Machine::empty();
        machine.gpu(&format!("{SWITCH}/0000:12:00.0/0000:13:00.0"), 0);
        machine.nic("mlx5_3", &format!("{place}/0000:99:00.0"), numa_node);
        machine.expect(
            "gpu-nic-path",
            status,
            &[&format!("GPU0: mlx5_3 by {route}")],
        );
        assert_eq!(
            machine.topo()["gpus"][0]["path"],
            route.split(',').next().unwrap()
        );
    }
}

#[test]
fn a_nic_that_is_down_is_not_the_nearest() {
    let machine = Machine::new();
    machine.nic("mlx5_1", "pci0000:30/0000:30:01.0/0000:31:00.0", 0);
    assert_eq!(machine.topo()["nccl_ib_hca"], "=mlx5_0");
    machine.file(&format!("{PORT}/state"), "1: DOWN\n");
    assert_eq!(machine.topo()["nccl_ib_hca"], "=mlx5_1");
}

#[test]
fn nvlinks_are_counted_directly_and_through_switches() {
    let (first, second, switch) = ("0000:13:00.0", "0000:23:00.0", "0000:c0:00.0");
    let links = |remote, active: usize| -> Vec<_> {
        (0..4)
            .map(|number| json!({"number": number, "active": number < active, "remote": remote}))
            .collect()
    };
    for (from_first, from_second, expected) in [
        (links(second, 2), links(first, 2), 2),
        (links(switch, 4), links(switch, 3), 3),
        (links(switch, 4), links(switch, 0), 0),
    ] {
        let gpus = json!([{"nvlinks": from_first}, {"address": second, "nvlinks": from_second}]);
        assert_eq!(
            Machine::new().nvml(gpus).topo()["gpus"][0]["peers"][0]["nvlinks"],
            expected
        );
    }
}
