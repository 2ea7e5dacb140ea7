//! The driver, the installs and the settings.

use crate::*;

const SITE: &str = "usr/local/lib/python3.12/site-packages";

/// Discovery reads versions from the text in a binary.
pub fn nccl(version: &str, cuda: &str) -> String {
    format!("NCCL version {version}+cuda{cuda}\0")
}

fn with_driver_for_cuda_12_8() -> Machine {
    let machine = Machine::new();
    machine.nvml(json!([{"uuid": "GPU-12ab34cd-0000"}, {}]));
    machine
}

#[test]
fn nothing_that_cannot_be_read_passes() {
    let report = Machine::empty().doctor();
    for id in [
        "driver",
        "gpu",
        "nic",
        "iommu",
        "gdrdrv",
        "shm",
        "memlock",
        "settings",
        "launchers",
        "cuda-visible-devices",
        "ld-library-path",
    ] {
        report.expect(id, "unknown", &[]);
    }
}

#[test]
fn a_driver_that_does_not_start_fails_with_its_cure() {
    let machine = with_driver_for_cuda_12_8();
    machine.expect("driver", "pass", &["570.86.15, for CUDA 12.8"]);
    machine.fact(
        "cuda",
        json!({"Err": {"Failed": "CUDA_ERROR_SYSTEM_NOT_READY"}}),
    );
    machine.expect("driver", "fail", &["nvidia-fabricmanager"]);
    machine.fact(
        "nvml",
        json!({"Err": {"Failed": "driver/library version mismatch"}}),
    );
    machine.expect("driver", "fail", &["version mismatch", "restart"]);
}

#[test]
fn the_toolkit_is_held_against_the_driver() {
    for (code, status, phrase) in [
        (12040, "pass", "12.4 at"),
        (12090, "warn", "PTX"),
        (13000, "fail", "580"),
    ] {
        with_driver_for_cuda_12_8()
            .file(
                "usr/local/cuda/include/cuda.h",
                format!("#define CUDA_VERSION {code}\n"),
            )
            .file("usr/local/cuda/bin/nvcc", "")
            .expect("cuda-toolkit", status, &[phrase]);
    }
}

#[test]
fn headers_of_another_release_are_named_and_the_binary_is_believed() {
    Machine::new()
        .file("usr/lib/libnccl.so.2", nccl("2.14.3", "11.7"))
        .file(
            "usr/include/nccl.h",
            "#define NCCL_MAJOR 2\n#define NCCL_MINOR 27\n#define NCCL_PATCH 3\n",
        )
        .expect(
            "nccl",
            "warn",
            &[
                "headers say 2.27.3 and the binary 2.14.3",
                "2.14.3 for CUDA 11 wins",
            ],
        );
}

#[test]
fn a_cuda_13_build_on_a_driver_for_12_8_fails_with_the_package_to_install() {
    let report = with_driver_for_cuda_12_8()
        .file("usr/lib/libnccl.so.2", nccl("2.28.9", "13.0"))
        .doctor();
    report.expect("compatibility", "fail", &["CUDA 13", "nvidia-nccl-cu12"]);
    assert_eq!(report.code, 1);
}

#[test]
fn two_flavours_of_a_wheel_in_one_folder_warn() {
    let machine = with_driver_for_cuda_12_8();
    machine
        .file(
            &format!("{SITE}/nvidia/nccl/lib/libnccl.so.2"),
            nccl("2.27.7", "12.9"),
        )
        .folder(&format!("{SITE}/nvidia_nccl_cu12-2.27.7.dist-info"));
    machine.expect("wheels", "pass", &[]);
    machine.folder(&format!("{SITE}/nvidia_nccl_cu13-2.28.9.dist-info"));
    machine.expect(
        "wheels",
        "warn",
        &["nvidia-nccl-cu13 2.28.9", "&& pip install nvidia-nccl-cu12"],
    );
}

#[test]
fn nvshmem_is_checked_for_the_parts_in_use() {
    let machine = Machine::new();
    let version = "#define NVSHMEM_VENDOR_MAJOR_VERSION 3\n#define NVSHMEM_VENDOR_MINOR_VERSION 4\n#define NVSHMEM_VENDOR_PATCH_VERSION 5\n";
    machine
        .file("opt/nvshmem/lib/libnvshmem_host.so.3", "")
        .file("opt/nvshmem/include/nvshmem.h", "")
        .file("opt/nvshmem/include/non_abi/nvshmem_version.h", version)
        .file(
            "opt/nvshmem/include/non_abi/nvshmem_build_options.h",
            "#define NVSHMEM_IBRC_SUPPORT\n",
        );
    machine.expect(
        "nvshmem-build",
        "warn",
        &["ibrc transport is chosen but lacks", "libibverbs.so.1"],
    );
    machine
        .environment(&["NVSHMEM_REMOTE_TRANSPORT=none"])
        .expect("nvshmem-build", "pass", &["built without: GDRCopy"]);
    machine
        .environment(&["NVSHMEM_REMOTE_TRANSPORT=ucx"])
        .expect(
            "nvshmem-build",
            "warn",
            &["UCX transport is chosen but was not built"],
        );
}

#[test]
fn invalid_settings_are_named_with_what_would_do() {
    for (setting, status, advice) in [
        ("NVSHMEM_REMOTE_TRANSPORT=ib", "warn", "ibrc"),
        ("NVSHMEM_SYMMETRIC_SIZE=lots", "fail", "512M"),
        ("NVSHMEM_BOOTSTRAP=pmix", "fail", "PMI, MPI"),
        ("NCCL_DEBUG=1", "warn", "INFO"),
        ("NCCL_IB_DISABLE=true", "warn", "0 or 1"),
        ("NCCL_IB_SL=16", "warn", "0 to 15"),
        ("NCCL_P2P_LEVEL=NVLINK", "warn", "NVL,"),
        ("NCCL_ALGO=allreduce:ring,tre", "fail", "Tree"),
        ("NCCL_SOCKET_IFNAME=ib0", "fail", "lo, eth0"),
        ("NCCL_SOCKET_IFNAME==eth", "fail", "lo, eth0"),
        ("NCCL_IB_HCA=mlx5_1:1", "warn", "mlx5_0"),
    ] {
        Machine::new()
            .environment(&[setting])
            .expect("settings", status, &[setting, advice]);
    }
}

#[test]
fn valid_settings_pass() {
    let settings = [
        "NVSHMEM_SYMMETRIC_SIZE=1.5G",
        "NVSHMEM_MAX_MEMORY_PER_GPU=1e9",
        "NCCL_DEBUG=info",
        "NCCL_IB_DISABLE=1",
        "NCCL_P2P_LEVEL=2",
        "NCCL_PROTO=^LL128",
        "NCCL_ALGO=ring;allreduce:^tree,nvls",
        "NCCL_SOCKET_IFNAME=^docker,lo",
        "NCCL_IB_HCA==mlx5_0:1",
    ];
    Machine::new()
        .environment(&settings)
        .expect("settings", "pass", &["9 settings"]);
}

#[test]
fn nccl_conf_counts_unless_the_environment_overrides_it() {
    let machine = Machine::new();
    machine.file("etc/nccl.conf", "# NCCL_ALGO=none\nNCCL_DEBUG=loud\n");
    machine.expect("settings", "warn", &["NCCL_DEBUG=loud in /etc/nccl.conf"]);
    machine
        .environment(&["NCCL_DEBUG=WARN"])
        .expect("settings", "pass", &[]);
}

#[test]
fn visible_devices_are_read_as_cuda_reads_them() {
    for (value, status, detail) in [
        ("1,0", "pass", "2 of 2"),
        ("GPU-12ab", "pass", "1 of 2"),
        ("", "fail", "empty"),
        ("-1", "fail", "hides every GPU"),
        ("0,0", "fail", "twice"),
        ("0,2,1", "warn", "`2` names no GPU"),
    ] {
        let report = with_driver_for_cuda_12_8()
            .environment(&[&format!("CUDA_VISIBLE_DEVICES={value}")])
            .doctor();
        report.expect("cuda-visible-devices", status, &[detail]);
    }
}

#[test]
fn a_pmi_dialect_that_the_launcher_does_not_speak_warns() {
    let machine = Machine::new();
    machine.fact(
        "launchers",
        json!([{"command": "mpirun", "product": "Open MPI 4.1.6", "dialects": ["PMIX"]}]),
    );
    machine.environment(&["NVSHMEM_BOOTSTRAP_PMI=pmix"]).expect(
        "launchers",
        "pass",
        &["Open MPI 4.1.6"],
    );
    machine.environment(&["NVSHMEM_BOOTSTRAP=PMI"]).expect(
        "launchers",
        "warn",
        &["under mpirun each rank is a job of its own"],
    );
}
