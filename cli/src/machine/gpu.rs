//! GPUs, from NVML, the CUDA driver and sysfs.

use cudarc::driver::result::{self as driver, device};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use gpucomm_locate::Version;
use nvml_wrapper::enum_wrappers::device::PerformanceState;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::PciInfo;
use serde::{Deserialize, Serialize};

use super::pci::BusEntry;
use super::{PciDevice, PciLink, Reading, Tree, Unread};

/// More links than any GPU has; NVML rejects the numbers past its own.
const MAX_NVLINKS: u32 = 64;

pub(crate) struct Gpu {
    /// `GPU0`, numbered as by `nvidia-smi`.
    pub name: String,
    pub address: String,
    pub model: Option<String>,
    pub pci: Option<PciDevice>,
    pub nvml: Option<NvmlGpu>,
}

/// NVML's GPUs, since sysfs in a container also shows those of others. Failing that, the bus's.
pub(super) fn all(tree: &Tree, nvml: Option<&Nvml>, bus: &[BusEntry]) -> Vec<Gpu> {
    let gpu = |index, address: &String, nvml: Option<NvmlGpu>| {
        let from_proc = || {
            let lines = tree.lines(format!("proc/driver/nvidia/gpus/{address}/information"))?;
            lines
                .iter()
                .find_map(|line| Some(line.strip_prefix("Model:")?.trim().to_owned()))
        };
        Gpu {
            name: format!("GPU{index}"),
            address: crate::terminal::plain(address),
            model: nvml
                .as_ref()
                .and_then(|gpu| gpu.model.clone())
                .or_else(from_proc),
            pci: PciDevice::at(tree, address),
            nvml,
        }
    };
    match nvml {
        Some(nvml) => nvml
            .gpus
            .iter()
            .map(|known| gpu(known.index, &known.address, Some(known.clone())))
            .collect(),
        None => {
            let on_bus = bus.iter().filter(|entry| entry.is_nvidia_gpu());
            (0..)
                .zip(on_bus)
                .map(|(index, entry)| gpu(index, &entry.address, None))
                .collect()
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Nvml {
    pub driver: String,
    /// The newest CUDA that the driver supports, as 1000 × major + 10 × minor.
    pub cuda: Option<u32>,
    pub gpus: Vec<NvmlGpu>,
    /// One line for each GPU that is counted but does not answer.
    pub lost: Vec<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct NvmlGpu {
    pub index: u32,
    pub address: String,
    pub uuid: Option<String>,
    pub model: Option<String>,
    pub brand: Option<String>,
    pub compute_capability: Option<(u32, u32)>,
    pub memory_bytes: Option<u64>,
    pub bar1_bytes: Option<u64>,
    /// The link now, and the best that GPU and machine can do.
    pub link: Option<(PciLink, PciLink)>,
    /// In a power-saving state, where the link drops to a lower generation.
    pub is_idle: bool,
    pub nvlinks: Vec<NvLink>,
    /// Why `nvlinks` may be incomplete.
    pub nvlink_error: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct NvLink {
    pub number: u32,
    pub active: bool,
    /// The PCI address of the GPU or switch at its other end.
    pub remote: Option<String>,
}

impl Nvml {
    /// The lowest compute capability.
    pub(crate) fn oldest_gpu(&self) -> Option<Version> {
        let capabilities = self.gpus.iter().filter_map(|gpu| gpu.compute_capability);
        let (major, minor) = capabilities.min()?;
        Some(Version::new(major, minor, 0))
    }

    pub(crate) fn ask() -> Reading<Self> {
        let unread = |error| match error {
            NvmlError::LibloadingError(_) => {
                Unread::Absent("libnvidia-ml.so.1 is not installed".into())
            }
            error => Unread::Failed(error.to_string()),
        };
        let nvml = nvml_wrapper::Nvml::init().map_err(unread)?;
        let mut facts = Self {
            driver: nvml.sys_driver_version().map_err(unread)?,
            cuda: nvml
                .sys_cuda_driver_version()
                .ok()
                .and_then(|code| code.try_into().ok()),
            ..Self::default()
        };
        for index in 0..nvml.device_count().map_err(unread)? {
            match nvml
                .device_by_index(index)
                .and_then(|device| NvmlGpu::ask(index, &device))
            {
                Ok(gpu) => facts.gpus.push(gpu),
                // Another job's, in a cgroup that hides it.
                Err(NvmlError::NoPermission) => {}
                Err(error) => facts.lost.push(format!("GPU{index}: {error}")),
            }
        }
        Ok(facts)
    }
}

impl NvmlGpu {
    fn ask(index: u32, device: &nvml_wrapper::Device) -> Result<Self, NvmlError> {
        let link = |generation: Result<u32, _>, width: Result<u32, _>| {
            Some(PciLink {
                generation: generation.ok()?,
                width: width.ok()?,
            })
        };
        let now = link(
            device.current_pcie_link_gen(),
            device.current_pcie_link_width(),
        );
        let capability = device.cuda_compute_capability().ok();
        let mut gpu = Self {
            index,
            address: address(&device.pci_info()?),
            uuid: device.uuid().ok(),
            model: device.name().ok(),
            brand: device.brand().ok().map(|brand| format!("{brand:?}")),
            compute_capability: capability
                .map(|c| (c.major.unsigned_abs(), c.minor.unsigned_abs())),
            memory_bytes: device.memory_info().ok().map(|memory| memory.total),
            bar1_bytes: device.bar1_memory_info().ok().map(|bar1| bar1.total),
            link: now.zip(link(
                device.max_pcie_link_gen(),
                device.max_pcie_link_width(),
            )),
            is_idle: device
                .performance_state()
                .is_ok_and(|state| state != PerformanceState::Zero),
            ..Self::default()
        };
        for number in 0..MAX_NVLINKS {
            let link = device.link_wrapper_for(number);
            match link.is_active() {
                Ok(active) => {
                    let remote = link.remote_pci_info().ok().map(|pci| address(&pci));
                    gpu.nvlinks.push(NvLink {
                        number,
                        active,
                        remote,
                    });
                }
                Err(NvmlError::NotSupported | NvmlError::InvalidArg) => {}
                Err(error) => gpu.nvlink_error = Some(error.to_string()),
            }
        }
        Ok(gpu)
    }
}

/// As sysfs spells it; NVML's own text has eight digits of domain, in upper case.
fn address(pci: &PciInfo) -> String {
    let function = pci
        .bus_id
        .rsplit_once('.')
        .map_or("0", |(_, function)| function);
    format!(
        "{:04x}:{:02x}:{:02x}.{function}",
        pci.domain, pci.bus, pci.device
    )
}

/// The GPUs as a CUDA program sees them.
#[derive(Serialize, Deserialize)]
pub(crate) struct Cuda {
    pub gpus: Vec<CudaGpu>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct CudaGpu {
    pub address: Option<String>,
    pub unified_addressing: Option<bool>,
    pub gpudirect_rdma: Option<bool>,
    pub dma_buf: Option<bool>,
}

impl Cuda {
    pub(super) fn ask() -> Reading<Self> {
        gpucomm_bootstrap::backend::require_driver()
            .map_err(|error| Unread::Absent(error.to_string()))?;
        let failed = |error: driver::DriverError| Unread::Failed(format!("{:?}", error.0));
        match driver::init() {
            Err(driver::DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE)) => {
                return Ok(Self { gpus: Vec::new() });
            }
            result => result.map_err(failed)?,
        }
        let gpu = |ordinal| {
            let device = device::get(ordinal)?;
            // SAFETY: `device` came from the driver.
            let number = |attribute| unsafe { device::get_attribute(device, attribute) }.ok();
            let flag = |attribute| number(attribute).map(|value| value != 0);
            let address = || {
                let domain = number(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?;
                let bus = number(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?;
                let slot = number(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?;
                Some(format!("{domain:04x}:{bus:02x}:{slot:02x}.0"))
            };
            Ok(CudaGpu {
                address: address(),
                unified_addressing: flag(Attribute::CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING),
                gpudirect_rdma: flag(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED),
                dma_buf: flag(Attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED),
            })
        };
        let gpus = (0..device::get_count().map_err(failed)?).map(gpu);
        Ok(Self {
            gpus: gpus.collect::<Result<_, _>>().map_err(failed)?,
        })
    }
}
