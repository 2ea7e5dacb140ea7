//! GPUs, their PCIe links and their NVLinks.

use crate::*;

#[test]
fn a_bar1_of_256_mib_warns() {
    let resource = |bar1: u64| {
        format!(
            "0xf0000000 0xf0ffffff 0x40200\n0x2000000000 {:#x} 0x14220c\n0x0 0x0 0x0\n",
            0x20_0000_0000 + bar1 - 1
        )
    };
    let with = |bar1| {
        Machine::new()
            .file(&format!("{GPU}/resource"), resource(bar1))
            .doctor()
    };
    with(256 << 20).expect("bar1", "warn", &["256 MiB", "Resizable BAR"]);
    with(32 << 30).expect("bar1", "pass", &["32 GiB"]);
    Machine::new()
        .nvml(json!([{"bar1_bytes": 256 << 20}]))
        .expect("bar1", "warn", &["256 MiB"]);
}

#[test]
fn bar1_follows_a_64_bit_bar0() {
    let resource =
        "0x1000000000 0x1000ffffff 0x14220c\n0x0 0x0 0x0\n0x2000000000 0x3fffffffff 0x14220c\n";
    Machine::new()
        .file(&format!("{GPU}/resource"), resource)
        .expect("bar1", "pass", &["128 GiB"]);
}

#[test]
fn the_pcie_link_is_held_against_its_maximum() {
    for (generation, width, is_idle, status, detail) in [
        (5, 16, false, "pass", "Gen5 x16, the maximum"),
        (5, 8, true, "warn", "Gen5 x8 of Gen5 x16"),
        (3, 16, false, "warn", "Gen3 x16 of Gen5 x16"),
        (1, 16, true, "unknown", "an idle GPU slows its link"),
    ] {
        let link =
            json!([{"generation": generation, "width": width}, {"generation": 5, "width": 16}]);
        Machine::new()
            .nvml(json!([{"link": link, "is_idle": is_idle}]))
            .expect("pcie-link", status, &[detail]);
    }
}

#[test]
fn without_nvml_sysfs_gives_the_link() {
    let machine = Machine::new();
    for (name, value) in [
        ("current_link_speed", "16.0 GT/s PCIe"),
        ("max_link_speed", "16.0 GT/s PCIe"),
        ("current_link_width", "4"),
        ("max_link_width", "16"),
    ] {
        machine.file(&format!("{GPU}/{name}"), value);
    }
    machine.expect("pcie-link", "warn", &["Gen4 x4 of Gen4 x16"]);
}

#[test]
fn nvlinks_are_held_against_the_model() {
    let (v100, a100) = ("Tesla V100-SXM2-32GB", "NVIDIA A100-SXM4-80GB");
    let (h100, card) = ("NVIDIA H100 80GB HBM3", "NVIDIA A100-PCIE-40GB");
    for (model, active, present, status, detail) in [
        (v100, 6, 6, "pass", "6 of 6 links active, 300 GB/s"),
        (a100, 12, 12, "pass", "12 of 12 links active, 600 GB/s"),
        (h100, 18, 18, "pass", "18 of 18 links active, 900 GB/s"),
        (h100, 16, 18, "warn", "800 of 900 GB/s; inactive: 16, 17"),
        (a100, 0, 0, "warn", "0 of 12"),
        ("NVIDIA A100 80GB PCIe", 0, 12, "pass", "no NVLink bridge"),
        (card, 8, 12, "warn", "inactive: 8, 9, 10, 11"),
        ("NVIDIA RTX A1000", 0, 0, "pass", "has no NVLink"),
    ] {
        let links: Vec<_> = (0..present)
            .map(|number| json!({"number": number, "active": number < active}))
            .collect();
        Machine::new()
            .nvml(json!([{"model": model, "nvlinks": links}]))
            .expect("nvlink", status, &[detail]);
    }
}

#[test]
fn gpus_that_are_alike_share_a_line() {
    let gpus =
        ["H100", "H100", "H100", "GeForce RTX 4090", "H100"].map(|model| json!({"model": model}));
    let report = Machine::new().nvml(json!(gpus)).doctor();
    report.expect(
        "gpu",
        "pass",
        &["GPU0-2, GPU4: H100, data centre\nGPU3: GeForce RTX 4090, consumer"],
    );
}

#[test]
fn what_cuda_says_a_gpu_lacks_is_reported() {
    let gpu = json!({"address": "0000:13:00.0", "unified_addressing": true, "gpudirect_rdma": false, "dma_buf": false});
    Machine::new()
        .fact("cuda", json!({"Ok": {"gpus": [gpu]}}))
        .expect("unified-addressing", "pass", &[])
        .expect("gpudirect-rdma", "warn", &["no GPUDirect RDMA"])
        .expect("dma-buf", "warn", &["open kernel modules"]);
}

#[test]
fn a_machine_without_a_gpu_fails_for_every_use() {
    let report = Machine::empty()
        .nic("mlx5_0", "pci0000:30/0000:31:00.0", 0)
        .doctor();
    report.expect("gpu", "fail", &["no NVIDIA GPU", "--simulate"]);
    assert_eq!((report.code, report.verdicts()), (1, vec!["fail"; 4]));
}

#[test]
fn two_good_gpus_and_no_nic_are_ready_for_one_host() {
    let machine = Machine::empty();
    let addresses = ["0000:13:00.0", "0000:14:00.0"];
    let link = json!({"generation": 4, "width": 16});
    let by_nvml = addresses.map(|address| json!({"address": address, "model": "NVIDIA L40S", "bar1_bytes": 64_u64 << 30, "link": [link, link]}));
    let by_cuda = addresses.map(|address| json!({"address": address, "unified_addressing": true, "gpudirect_rdma": true, "dma_buf": true}));
    let copy = |name: &str| json!({"chosen": {"Ok": {"path": name, "version": "3.0.0", "origin": "", "reason": "", "wheels": [], "matrix": []}}, "others": []});
    machine
        .gpu(&format!("{SWITCH}/0000:12:00.0/0000:13:00.0"), 0)
        .gpu(&format!("{SWITCH}/0000:12:01.0/0000:14:00.0"), 0)
        .bridges(&acs_config(0))
        .folder("sys/kernel/iommu_groups")
        .file("proc/devices", "Character devices:\n  1 mem\n")
        .nvml(json!(by_nvml))
        .environment(&[])
        .fact("cuda", json!({"Ok": {"gpus": by_cuda}}))
        .fact("launchers", json!([]))
        .fact("shm", json!([8_u64 << 30, 8_u64 << 30]))
        .fact("inventory", json!({"toolkits": {"Ok": []}, "nccl": copy("nccl"), "nvshmem": copy("nvshmem"), "gdrcopy": copy("gdrcopy"), "library_path": []}));
    for name in ["nccl", "nvshmem", "gdrcopy"] {
        machine.fact(name, json!({"Ok": {"path": name, "version": "3.0.0"}}));
    }
    let report = machine.doctor();
    assert_eq!(
        (report.code, report.verdicts()),
        (0, vec!["pass", "pass", "fail", "fail"]),
        "{:#}",
        report.json
    );
}

#[test]
fn bridged_hopper_cards_use_twelve_of_their_links() {
    for (active, status) in [(12, "pass"), (8, "warn")] {
        let link = |number| json!({"number": number, "active": number < active, "remote": null});
        let gpu = json!({"model": "NVIDIA H100 NVL", "nvlinks": Vec::from_iter((0..18).map(link))});
        Machine::new()
            .nvml(json!([gpu]))
            .expect("nvlink", status, &[]);
    }
}
