//! Settings that turn something off, and NCCL's configuration file.

use std::fs;

use crate::machine::{Machine, PORT};

#[test]
fn a_setting_that_turns_a_path_off_rules_it_out() {
    for (setting, id) in [
        ("NCCL_IB_DISABLE=1", "rdma-settings"),
        ("NCCL_NET=Socket", "rdma-settings"),
        ("NCCL_SOCKET_IFNAME=lo", "rdma-settings"),
        ("NCCL_IB_HCA=mlx5_0:2", "rdma-settings"),
        ("NCCL_IB_HCA==^mlx5_1", "rdma-settings"),
        ("NVSHMEM_REMOTE_TRANSPORT=none", "rdma-settings"),
        ("NCCL_P2P_DISABLE=1", "peer-access"),
    ] {
        Machine::new()
            .environment(&[setting])
            .expect(id, "warn", &[setting]);
    }
}

#[test]
fn a_list_of_nics_that_is_partly_wrong_is_a_warning() {
    let machine = Machine::new();
    machine
        .environment(&["NCCL_IB_HCA==mlx5_0:1"])
        .expect("settings", "pass", &[]);
    machine.environment(&["NCCL_IB_HCA==mlx5_0,mlx5"]).expect(
        "settings",
        "warn",
        &["mlx5 matches no"],
    );
}

#[test]
fn the_configuration_file_is_read_as_nccl_reads_it() {
    let (good, bad) = ("NCCL_SOCKET_IFNAME=eth", "NCCL_SOCKET_IFNAME=ib");
    for (text, status) in [
        (format!("{good}\n{bad}\n"), "pass"),
        (format!("{bad}\n{good}\n"), "fail"),
        (format!("  {bad}\n"), "pass"),
        (format!("{good} \n"), "fail"),
        (format!("{good}\r\n"), "fail"),
        ("#\n".repeat(1 << 19) + bad, "unknown"),
    ] {
        let machine = Machine::new();
        machine
            .environment(&[])
            .file("etc/nccl.conf", text)
            .expect("settings", status, &[]);
    }
}

#[test]
fn our_own_variables_are_checked() {
    let mut doctor = crate::gpucomm();
    doctor
        .arg("doctor")
        .env("GPUCOMM_TIMEOUT", "10m")
        .env("GPUCOMM_DISABLE", "all of it");
    crate::Report::of(&mut doctor).expect(
        "settings",
        "fail",
        &["GPUCOMM_TIMEOUT", "GPUCOMM_DISABLE"],
    );
}

#[test]
fn ibgda_needs_a_driver_option() {
    let machine = Machine::new();
    machine.environment(&["NVSHMEM_IB_ENABLE_IBGDA=true"]);
    for (words, status) in [("", "warn"), ("PeerMappingOverride=1;", "pass")] {
        machine.file(
            "proc/driver/nvidia/params",
            format!("RegistryDwords: \"{words}\"\n"),
        );
        machine.expect("ibgda", status, &["PeerMappingOverride"]);
    }
}

#[test]
fn efa_needs_a_plugin_and_no_list_of_nics() {
    let machine = Machine::new();
    machine.file("sys/class/infiniband/mlx5_0/device/vendor", "0x1d0f\n");
    let (class, absent) = (
        "sys/class/infiniband",
        serde_json::json!({"Err": {"Absent": "none"}}),
    );
    fs::rename(
        machine.path(&format!("{class}/mlx5_0")),
        machine.path(&format!("{class}/efa_0")),
    )
    .unwrap();
    machine
        .fact("plugin", absent)
        .expect("efa-plugin", "warn", &["TCP"]);
    assert!(machine.topo()["nccl_ib_hca"].is_null());
}

#[test]
fn the_advised_nics_are_of_one_fabric() {
    let machine = Machine::new();
    machine
        .file(&format!("{PORT}/link_layer"), "Ethernet\n")
        .file(&format!("{PORT}/rate"), "25 Gb/sec\n");
    machine.nic("mlx5_1", "pci0000:40/0000:40:01.0/0000:41:00.0", 0);
    assert_eq!(machine.topo()["nccl_ib_hca"], "=mlx5_1");
}

#[test]
fn a_machine_with_too_many_devices_is_not_cut_short() {
    let machine = Machine::new();
    for number in 1..512 {
        machine.folder(&format!("sys/class/infiniband/mlx5_{number}"));
    }
    machine.expect("gpu-nic-path", "unknown", &["513 GPUs and NICs"]);
}

#[test]
fn a_capture_that_has_lost_its_links_is_refused() {
    let machine = Machine::new();
    machine.environment(&[]);
    for list in ["sys/bus/pci/devices", "sys/class/infiniband"] {
        fs::remove_dir_all(machine.path(list)).unwrap();
    }
    let output = crate::gpucomm()
        .args(["doctor", "--root"])
        .arg(machine.path(""))
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("lost its symbolic links"),
        "{output:?}"
    );
}
