//! `--capture` and `--root`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::*;

/// Every name and every byte in a folder.
fn contents(folder: &Path) -> String {
    let entry = |entry: fs::DirEntry| {
        let inside = match entry.file_type().unwrap() {
            kind if kind.is_dir() => contents(&entry.path()),
            kind if kind.is_file() => {
                String::from_utf8_lossy(&fs::read(entry.path()).unwrap()).into()
            }
            _ => String::new(),
        };
        format!("{}\n{inside}\n", entry.file_name().display())
    };
    fs::read_dir(folder)
        .unwrap()
        .map(Result::unwrap)
        .map(entry)
        .collect()
}

#[test]
fn a_capture_of_this_machine_gives_the_same_statuses() {
    let saved = Machine::empty();
    let live = Report::of(
        gpucomm()
            .args(["doctor", "--capture"])
            .arg(saved.path(""))
            .env("NCCL_DEBUG", "loud"),
    );
    let statuses = |report: &Report| -> Vec<_> {
        report
            .checks()
            .iter()
            .map(|check| format!("{} {}", check["id"], check["status"]))
            .collect()
    };
    let replayed = saved.doctor();
    assert_eq!(statuses(&replayed), statuses(&live));
    replayed.expect("settings", "warn", &["NCCL_DEBUG=loud"]);
}

#[test]
fn a_capture_keeps_the_findings_and_drops_what_identifies_the_machine() {
    let (machine, saved) = (Machine::new(), Machine::empty());
    machine
        .bridges(&acs_config(0x001d))
        .roce(4, [LINK_LOCAL, IPV4])
        .file("proc/sys/kernel/hostname", "rack7-node3.corp.example\n")
        .file(
            "proc/mounts",
            "filer9:/home /home nfs rw 0 0\nshm /dev/shm tmpfs rw,size=65536k 0 0\n",
        )
        .file("proc/cpuinfo", "flags : hypervisor\nSerial : CPUSERIAL\n")
        .file(
            "sys/class/infiniband/mlx5_0/node_guid",
            "0a11:2203:0033:4455\n",
        )
        .file(
            "etc/nccl.conf",
            "# ask on rack7-node3\nNCCL_RAS_ADDR=head5:28028\nNCCL_KEY secret1\nNCCL_IB_TC=300\n",
        )
        .nvml(json!([{"uuid": "GPU-12ab34cd-5678-9abc-def0-123456789abc"}]))
        .environment(&[
            "CUDA_VISIBLE_DEVICES=GPU-12ab",
            "NCCL_COMM_ID=head5:1234",
            "NVSHMEM_PLUGIN_TOKEN=secret2",
            "NCCL_SOCKET_IFNAME=10.9.8.7,enx0a11deadbeef",
            "NCCL_DEBUG_FILE=/logs/rack7-node3.txt",
            "NCCL_TOPO_FILE=/rack7-node3.corp.example/t",
        ]);
    let mut command = gpucomm();
    Report::of(
        command
            .args(["doctor", "--root"])
            .arg(machine.path(""))
            .arg("--capture")
            .arg(saved.path("new")),
    );

    let contents = contents(&saved.path("new"));
    for secret in [
        "rack7",
        "corp",
        "head5",
        "filer9",
        "SERIAL",
        "12ab",
        "4455",
        "0a01:0203",
        "secret",
        "10.9.8.7",
        "deadbeef",
    ] {
        assert!(!contents.contains(secret), "{secret} was saved");
    }
    assert!(contents.contains("NVSHMEM_PLUGIN_TOKEN") && contents.contains("NCCL_IB_TC=300"));
    let mode = |path| fs::metadata(saved.path(path)).unwrap().permissions().mode() & 0o777;
    assert_eq!((mode("new"), mode("new/etc/nccl.conf")), (0o700, 0o600));
    Report::of(gpucomm().args(["doctor", "--root"]).arg(saved.path("new")))
        .expect("acs", "warn", &["0x001d"])
        .expect("roce-gid", "pass", &["index 7"])
        .expect("shm", "warn", &["64 MiB"])
        .expect("gpu-nic-path", "pass", &["PIX"])
        .expect("cuda-visible-devices", "pass", &["1 of 1"]);
}

#[test]
fn unusable_folders_are_refused() {
    let machine = Machine::new();
    machine.file("gpucomm/nvml.json", "{");
    for (option, folder, message) in [
        ("--capture", "", "new or empty folder"),
        ("--root", "missing", "cannot read"),
        ("--root", "", "nvml.json is damaged"),
    ] {
        let output = gpucomm()
            .args(["doctor", option])
            .arg(machine.path(folder))
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(
            String::from_utf8_lossy(&output.stderr).contains(message),
            "{output:?}"
        );
    }
}

#[test]
fn links_never_lead_out_of_a_saved_tree() {
    let machine = Machine::empty();
    std::os::unix::fs::symlink("/proc", machine.path("proc")).unwrap();
    std::os::unix::fs::symlink("../../../../../../sys", machine.path("sys")).unwrap();
    machine
        .expect("memlock", "unknown", &[])
        .expect("gpu", "unknown", &[]);
}

#[test]
fn text_from_a_saved_tree_cannot_steer_the_terminal() {
    let machine = Machine::new();
    machine
        .nvml(json!([{"model": "H100\u{1b}[2J"}]))
        .file(&format!("{PORT}/rate"), "400\x1b[2J");
    machine.expect("gpu", "pass", &["H100\u{fffd}[2J"]).expect(
        "nic-port",
        "pass",
        &["400\u{fffd}[2J"],
    );
}
