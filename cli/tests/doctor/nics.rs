//! NICs, GIDs, the RDMA stack and peer memory.

use crate::*;

#[test]
fn peer_memory_passes_under_each_of_its_names() {
    for folder in [
        "sys/module/nvidia_peermem",
        "sys/kernel/mm/memory_peers/nv_mem",
        "sys/kernel/mm/memory_peers/nv_mem_nc",
        "sys/kernel/mm/memory_peers/nvidia-peermem",
    ] {
        let name = folder.rsplit('/').next().unwrap();
        Machine::new().folder(folder).expect(
            "peer-memory",
            "pass",
            &[&format!("{name} is loaded")],
        );
    }
}

#[test]
fn without_a_peer_memory_module_dma_buf_decides() {
    let with = |dma_buf| {
        Machine::new()
            .fact("cuda", json!({"Ok": {"gpus": [{"dma_buf": dma_buf}]}}))
            .doctor()
    };
    with(true).expect("peer-memory", "pass", &["DMA-BUF"]);
    with(false).expect("peer-memory", "warn", &["modprobe nvidia-peermem"]);
    Machine::new().expect("peer-memory", "unknown", &[]);
}

#[test]
fn without_cuda_the_kernel_and_its_module_tell_of_dma_buf() {
    for (module, kernel, status) in [
        ("Open Kernel", "6.8.0-45-generic", "pass"),
        ("Open Kernel", "5.4.0", "warn"),
        ("Kernel", "6.8.0", "warn"),
    ] {
        Machine::new()
            .file(
                "proc/driver/nvidia/version",
                format!("NVRM version: NVIDIA UNIX {module} Module for x86_64  570.86.15\n"),
            )
            .file("proc/sys/kernel/osrelease", kernel)
            .expect("peer-memory", status, &[]);
    }
}

#[test]
fn the_gid_is_the_roce_v2_one_with_an_ipv4_address() {
    for (first, index) in [(0, "index 3 "), (4, "index 7 "), (8, "index 11 ")] {
        Machine::new()
            .roce(first, [LINK_LOCAL, IPV4])
            .expect("roce-gid", "pass", &[index]);
    }
}

#[test]
fn a_port_without_a_routable_gid_warns() {
    Machine::new()
        .roce(0, [LINK_LOCAL; 2])
        .expect("roce-gid", "warn", &["ip address add"]);
}

#[test]
fn a_gid_index_from_a_tutorial_is_corrected() {
    let report = Machine::new()
        .roce(4, [LINK_LOCAL, IPV4])
        .environment(&["NCCL_IB_GID_INDEX=3"])
        .doctor();
    report.expect("roce-gid", "warn", &["export NCCL_IB_GID_INDEX=7"]);
}

#[test]
fn roce_is_told_from_infiniband_by_its_link_layer() {
    // `node_type`, from which tools derive the transport, is the same in both.
    let machine = Machine::new();
    machine.expect(
        "nic-port",
        "pass",
        &["mlx5_0: InfiniBand, active, 400 Gb/sec"],
    );
    machine
        .roce(0, [LINK_LOCAL, IPV4])
        .expect("nic-port", "pass", &["mlx5_0: RoCE v2, active"]);
}

#[test]
fn adapters_are_named_by_family() {
    let machine = Machine::new();
    for (name, bus, device) in [("hfi1_0", 31, "0x24f0"), ("irdma0", 32, "0x1592")] {
        machine
            .nic(name, &format!("pci0000:30/0000:{bus}:00.0"), 0)
            .file(
                &format!("sys/class/infiniband/{name}/device/vendor"),
                "0x8086",
            )
            .file(
                &format!("sys/class/infiniband/{name}/device/device"),
                device,
            );
    }
    machine
        .expect(
            "nic",
            "pass",
            &[
                "mlx5_0: ConnectX-7",
                "hfi1_0: Omni-Path",
                "irdma0: Intel Ethernet",
            ],
        )
        .expect("nic-port", "pass", &["hfi1_0: Omni-Path, active"]);
}

#[test]
fn a_port_that_is_not_active_says_why_and_rules_out_rdma() {
    for (state, advice) in [("1: DOWN", "cable"), ("2: INIT", "opensm")] {
        let report = Machine::new()
            .file("usr/lib/libnccl.so.2.26.2", "")
            .file(&format!("{PORT}/state"), state)
            .doctor();
        report.expect("nic-port", "warn", &[advice]);
        assert_eq!(report.verdicts()[..3], ["unknown", "fail", "fail"]);
    }
}

#[test]
fn an_adapter_without_its_driver_is_found() {
    let report = Machine::empty()
        .device(
            "pci0000:30/0000:31:00.0",
            ["0x15b3", "0x101d", "0x020000"],
            0,
        )
        .doctor();
    report.expect("nic", "warn", &["0000:31:00.0", "modprobe mlx5_ib"]);
}

#[test]
fn the_rdma_stack_is_named_with_its_version() {
    let machine = Machine::new();
    machine
        .fact("verbs", json!({"Ok": null}))
        .file("proc/sys/kernel/osrelease", "6.8.0");
    machine.expect("rdma-stack", "pass", &["the kernel's own, Linux 6.8.0"]);
    machine
        .folder("sys/module/mlx_compat")
        .file("sys/module/mlx5_core/version", "24.10-1.1.4\n");
    machine.expect("rdma-stack", "pass", &["MLNX_OFED 24.10-1.1.4"]);
    machine.fact("uverbs", json!(false)).expect(
        "rdma-stack",
        "warn",
        &["--device /dev/infiniband"],
    );
}
