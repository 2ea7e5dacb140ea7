//! Builds trees laid out as Linux lays out sysfs and procfs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Report, gpucomm};

/// A root port, then a switch's upstream port.
pub const SWITCH: &str = "pci0000:10/0000:10:01.0/0000:11:00.0";
pub const GPU: &str = "sys/bus/pci/devices/0000:13:00.0";
pub const PORT: &str = "sys/class/infiniband/mlx5_0/ports/1";

pub struct Machine(TempDir);

impl Machine {
    pub fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// One GPU and one InfiniBand NIC on one switch.
    pub fn new() -> Self {
        let machine = Self::empty();
        machine.gpu(&format!("{SWITCH}/0000:12:00.0/0000:13:00.0"), 0);
        machine.nic("mlx5_0", &format!("{SWITCH}/0000:12:01.0/0000:14:00.0"), 0);
        machine
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    pub fn folder(&self, path: &str) -> &Self {
        fs::create_dir_all(self.path(path)).unwrap();
        self
    }

    pub fn file(&self, path: &str, contents: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), contents).unwrap();
        self
    }

    /// Links `path` to `target`, relatively.
    pub fn link(&self, path: &str, target: &str) -> &Self {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        let up = "../".repeat(path.matches('/').count());
        symlink(Path::new(&up).join(target), self.path(path)).unwrap();
        self
    }

    /// What a capture records of something that is not a file.
    pub fn fact(&self, name: &str, value: Value) -> &Self {
        self.file(&format!("gpucomm/{name}.json"), value.to_string())
    }

    pub fn environment(&self, variables: &[&str]) -> &Self {
        self.fact(
            "environment",
            json!({"variables": variables, "interfaces": ["lo", "eth0"]}),
        )
    }

    /// NVML's answer. Each GPU is numbered in order, and is the one at `GPU` unless it says otherwise.
    pub fn nvml(&self, mut gpus: Value) -> &Self {
        for (index, gpu) in gpus.as_array_mut().unwrap().iter_mut().enumerate() {
            gpu["index"] = index.into();
            gpu.as_object_mut()
                .unwrap()
                .entry("address")
                .or_insert("0000:13:00.0".into());
        }
        self.fact(
            "nvml",
            json!({"Ok": {"driver": "570.86.15", "cuda": 12080, "gpus": gpus}}),
        )
    }

    /// `place` runs from the host bridge down to the device.
    pub fn device(&self, place: &str, [vendor, device, class]: [&str; 3], numa_node: i32) -> &Self {
        let folder = format!("sys/devices/{place}");
        for (name, value) in [
            ("vendor", vendor),
            ("device", device),
            ("class", class),
            ("numa_node", &numa_node.to_string()),
        ] {
            self.file(&format!("{folder}/{name}"), format!("{value}\n"));
        }
        self.link(
            &format!("sys/bus/pci/devices/{}", place.rsplit('/').next().unwrap()),
            &folder,
        )
    }

    pub fn gpu(&self, place: &str, numa_node: i32) -> &Self {
        self.device(place, ["0x10de", "0x2330", "0x030200"], numa_node)
    }

    pub fn nic(&self, name: &str, place: &str, numa_node: i32) -> &Self {
        let folder = format!("sys/devices/{place}/infiniband/{name}");
        self.device(place, ["0x15b3", "0x1021", "0x020700"], numa_node)
            .file(&format!("{folder}/node_type"), "1: CA\n")
            .file(&format!("{folder}/ports/1/state"), "4: ACTIVE\n")
            .file(&format!("{folder}/ports/1/rate"), "400 Gb/sec (4X NDR)\n")
            .file(&format!("{folder}/ports/1/link_layer"), "InfiniBand\n")
            .link(&format!("{folder}/device"), &format!("sys/devices/{place}"))
            .link(&format!("sys/class/infiniband/{name}"), &folder)
    }

    /// Gives the four bridges of [`Machine::new`] this configuration space.
    pub fn bridges(&self, config: &[u8]) -> &Self {
        for bridge in ["..", ".", "0000:12:00.0", "0000:12:01.0"] {
            self.file(&format!("sys/devices/{SWITCH}/{bridge}/config"), config);
        }
        self
    }

    /// Makes mlx5_0 a RoCE port, with a v1 and a v2 GID for each address from index `first` on.
    pub fn roce(&self, first: usize, addresses: [&str; 2]) -> &Self {
        self.file(&format!("{PORT}/link_layer"), "Ethernet\n");
        for index in 0..12 {
            self.file(
                &format!("{PORT}/gids/{index}"),
                "0000:0000:0000:0000:0000:0000:0000:0000\n",
            );
        }
        for entry in 0..4 {
            let index = first + entry;
            self.file(&format!("{PORT}/gids/{index}"), addresses[entry / 2]);
            self.file(
                &format!("{PORT}/gid_attrs/types/{index}"),
                ["IB/RoCE v1\n", "RoCE v2\n"][entry % 2],
            );
        }
        self
    }

    pub fn doctor(&self) -> Report {
        Report::of(gpucomm().args(["doctor", "--root"]).arg(self.0.path()))
    }

    /// Runs the doctor, and asserts as [`Report::expect`] does.
    #[track_caller]
    pub fn expect(&self, id: &str, status: &str, phrases: &[&str]) -> Report {
        let report = self.doctor();
        report.expect(id, status, phrases);
        report
    }

    pub fn topo(&self) -> Value {
        let output = gpucomm()
            .args(["topo", "--json", "--root"])
            .arg(self.0.path())
            .output();
        serde_json::from_slice(&output.unwrap().stdout).unwrap()
    }
}

pub const LINK_LOCAL: &str = "fe80:0000:0000:0000:0a11:22ff:fe33:4455\n";
pub const IPV4: &str = "0000:0000:0000:0000:0000:ffff:0a01:0203\n";

/// A bridge's configuration space: a serial number, then ACS with this control register.
pub fn acs_config(control: u16) -> Vec<u8> {
    let mut config = vec![0; 4096];
    config[0x100..0x104].copy_from_slice(&0x1481_0003_u32.to_le_bytes());
    config[0x104..0x10c].copy_from_slice(b"SERIAL42");
    config[0x148..0x14e].copy_from_slice(&[0x0d, 0, 0x01, 0, 0x5f, 0]);
    config[0x14e..0x150].copy_from_slice(&control.to_le_bytes());
    config
}
