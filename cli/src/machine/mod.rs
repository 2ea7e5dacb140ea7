//! Facts about a machine, live or from a saved tree. Judging them is the doctor's job.

mod capture;
mod gpu;
pub(crate) mod launchers;
mod nic;
mod pci;
pub(crate) mod probe;
mod reading;
mod settings;
mod tree;

use anyhow::Result;

pub(crate) use gpu::{Cuda, CudaGpu, Gpu, Nvml};
pub(crate) use nic::{Gid, Nic, Port};
pub(crate) use pci::{Acs, PciDevice, PciLink};
pub(crate) use probe::{LoadedLibrary, Probe};
pub(crate) use reading::{Reading, Unread};
pub(crate) use settings::{MAX_CONF_BYTES, Settings};
pub(crate) use tree::Tree;

/// The GPUs and RDMA NICs.
pub(crate) struct Hardware {
    pub nvml: Reading<Nvml>,
    pub gpus: Vec<Gpu>,
    pub nics: Vec<Nic>,
    /// Adapters that could do RDMA, but for which the kernel shows no RDMA device.
    pub driverless_nics: Vec<PciDevice>,
    /// False where not even the PCI bus is shown, so that finding no device proves nothing.
    pub bus_is_visible: bool,
    pub numa_nodes: usize,
}

impl Hardware {
    pub(crate) fn read(tree: &Tree) -> Result<Self> {
        let nvml = Probe::Nvml.read(tree)?;
        let bus = pci::bus(tree);
        let nics = nic::all(tree);
        let has_driver = |address: &str| {
            nics.iter()
                .filter_map(|nic| nic.pci.as_ref())
                .any(|pci| pci.address == address)
        };
        let nodes = tree.list("sys/devices/system/node");
        Ok(Self {
            gpus: gpu::all(tree, nvml.as_ref().ok(), &bus),
            driverless_nics: bus
                .iter()
                .filter(|entry| entry.is_rdma_adapter() && !has_driver(&entry.address))
                .filter_map(|entry| PciDevice::at(tree, &entry.address))
                .collect(),
            bus_is_visible: !bus.is_empty(),
            numa_nodes: nodes.iter().filter(|name| name.starts_with("node")).count(),
            nvml,
            nics,
        })
    }

    /// Every GPU and NIC that is on the PCI bus, with its name.
    pub(crate) fn pci_devices(&self) -> impl Iterator<Item = (&str, &PciDevice)> {
        let gpus = self.gpus.iter().map(|gpu| (&gpu.name, &gpu.pci));
        let nics = self.nics.iter().map(|nic| (&nic.name, &nic.pci));
        gpus.chain(nics)
            .filter_map(|(name, pci)| Some((name.as_str(), pci.as_ref()?)))
    }
}
