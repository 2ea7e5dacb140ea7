//! GDRCopy's module and device node.

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use crate::*;

const DEVICES: &str = "Character devices:\n  1 mem\n234 nvidia-uvm\n";

fn loaded() -> Machine {
    let machine = Machine::empty();
    machine
        .file(
            "proc/devices",
            format!("{DEVICES}510 gdrdrv\n\nBlock devices:\n234 nvme\n"),
        )
        .file("sys/module/gdrdrv/version", "2.5\n");
    machine
}

fn with_node(major: u32, accessible: bool) -> Report {
    loaded()
        .fact("gdrdrv", json!({"major": major, "accessible": accessible}))
        .doctor()
}

#[test]
fn a_module_that_is_not_loaded() {
    Machine::empty().file("proc/devices", DEVICES).expect(
        "gdrdrv",
        "warn",
        &["not loaded", "modprobe gdrdrv"],
    );
}

#[test]
fn a_module_without_its_node() {
    loaded().expect(
        "gdrdrv",
        "warn",
        &["does not exist", "mknod -m 666 /dev/gdrdrv c 510 0"],
    );
}

#[test]
fn a_node_with_the_major_number_of_another_driver() {
    with_node(234, true).expect(
        "gdrdrv",
        "warn",
        &[
            "belongs to nvidia-uvm",
            "rm /dev/gdrdrv && sudo mknod",
            "c 510 0",
        ],
    );
}

#[test]
fn a_node_without_permission() {
    with_node(510, false).expect(
        "gdrdrv",
        "warn",
        &["no permission", "chmod a+rw /dev/gdrdrv"],
    );
}

#[test]
fn a_usable_node_passes_with_the_version() {
    with_node(510, true).expect("gdrdrv", "pass", &["version 2.5"]);
}

#[test]
#[ignore = "needs root, to make a device node"]
fn a_real_node_is_read_as_root() {
    let machine = loaded();
    let node = machine.folder("dev").path("dev/gdrdrv");
    mknodat(
        CWD,
        node,
        FileType::CharacterDevice,
        Mode::RUSR,
        makedev(234, 0),
    )
    .unwrap();
    machine.expect("gdrdrv", "warn", &["major number 234"]);
}

#[test]
fn gdrcopy_2_6_on_a_new_driver_needs_no_module() {
    for (cuda, status) in [(13030, "pass"), (13020, "warn")] {
        Machine::empty()
            .file("proc/devices", DEVICES)
            .fact("nvml", json!({"Ok": {"cuda": cuda}}))
            .fact(
                "gdrcopy",
                json!({"Ok": {"version": "2.6.0", "path": "/usr/lib/libgdrapi.so.2"}}),
            )
            .expect("gdrdrv", status, &["not loaded"]);
    }
}
