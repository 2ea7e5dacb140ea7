//! Initialization, and what the devices say about themselves.

use std::env;
use std::ffi::{c_int, c_uint};
use std::sync::OnceLock;

use super::call;
use super::status::{INVALID_DEVICE, NO_DEVICE, NOT_SUPPORTED};
use crate::ffi::{self, Failure, Out, Result, Status};
use crate::settings::SETTINGS;

/// The machine's number for each device that this process can see.
static VISIBLE: OnceLock<Vec<usize>> = OnceLock::new();

pub fn is_initialized() -> bool {
    count() > 0
}

pub fn count() -> usize {
    VISIBLE.get().map_or(0, Vec::len)
}

pub fn initialize() -> Result {
    VISIBLE.get_or_init(|| match env::var("CUDA_VISIBLE_DEVICES") {
        // As in CUDA, the list ends at the first entry that names no device.
        Ok(list) => list.split(',').map_while(named).collect(),
        Err(_) => (0..SETTINGS.devices).collect(),
    });
    if is_initialized() {
        Ok(())
    } else {
        Err(Failure::quiet(NO_DEVICE))
    }
}

fn named(entry: &str) -> Option<usize> {
    let hex = entry.strip_prefix("GPU-").map(|uuid| uuid.replace('-', ""));
    (0..SETTINGS.devices).find(|&number| match &hex {
        Some(hex) => format!("{:032x}", u128::from_be_bytes(uuid(number))).starts_with(hex),
        None => entry.trim().parse() == Ok(number),
    })
}

fn uuid(number: usize) -> [u8; 16] {
    let mut uuid = *b"....gpucomm-sim!";
    uuid[..4].copy_from_slice(&(number as u32).to_be_bytes());
    uuid
}

/// The number that every process uses for the device, whatever it can see.
pub fn physical(device: c_int) -> Result<usize> {
    let number = VISIBLE
        .get()
        .and_then(|visible| visible.get(device as usize));
    number.copied().ok_or(Failure::quiet(INVALID_DEVICE))
}

/// The PCI domain and bus.
fn pci_address(number: usize) -> (usize, usize) {
    (number / 128, 0x10 + number % 128)
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: c_uint) -> Status {
    ffi::enter("cuInit", initialize)
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<c_int>) -> Status {
    ffi::enter("cuDriverGetVersion", || {
        version.set(SETTINGS.cuda.0 * 1000 + SETTINGS.cuda.1 * 10)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(out: Out<c_int>) -> Status {
    call("cuDeviceGetCount", || out.set(count() as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) -> Status {
    call("cuDeviceGet", || {
        physical(ordinal).and_then(|_| device.set(ordinal))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetName(name: Out<u8>, capacity: c_int, device: c_int) -> Status {
    call("cuDeviceGetName", || {
        physical(device).and_then(|_| name.set_text("gpucomm simulated GPU", capacity))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(out: Out<[u8; 16]>, device: c_int) -> Status {
    call("cuDeviceGetUuid", || out.set(uuid(physical(device)?)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(out: Out<[u8; 16]>, device: c_int) -> Status {
    cuDeviceGetUuid(out, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetPCIBusId(id: Out<u8>, capacity: c_int, device: c_int) -> Status {
    call("cuDeviceGetPCIBusId", || {
        let (domain, bus) = pci_address(physical(device)?);
        id.set_text(&format!("{domain:04X}:{bus:02X}:00.0"), capacity)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: c_int) -> Status {
    call("cuDeviceTotalMem", || {
        physical(device).and_then(|_| bytes.set(SETTINGS.memory))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceCanAccessPeer(can: Out<c_int>, device: c_int, peer: c_int) -> Status {
    call("cuDeviceCanAccessPeer", || {
        can.set((physical(device)? != physical(peer)?).into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<c_int>, attribute: c_uint, device: c_int) -> Status {
    call("cuDeviceGetAttribute", || {
        let (domain, bus) = pci_address(physical(device)?);
        value.set(match attribute {
            1 => 1024,             // MAX_THREADS_PER_BLOCK
            2 | 3 => 1024,         // MAX_BLOCK_DIM_X and _Y
            4 => 64,               // MAX_BLOCK_DIM_Z
            5 => c_int::MAX,       // MAX_GRID_DIM_X
            6 | 7 => 65535,        // MAX_GRID_DIM_Y and _Z
            97 => 232_448,         // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
            10 => 32,              // WARP_SIZE
            16 => 132,             // MULTIPROCESSOR_COUNT
            18 | 20 => 0,          // INTEGRATED, COMPUTE_MODE
            33 => bus as c_int,    // PCI_BUS_ID
            34 => 0,               // PCI_DEVICE_ID
            41 | 83 | 89 => 1,     // UNIFIED_ADDRESSING, MANAGED_MEMORY, CONCURRENT_MANAGED_ACCESS
            50 => domain as c_int, // PCI_DOMAIN_ID
            75 => 9,               // COMPUTE_CAPABILITY_MAJOR
            76 => 0,               // COMPUTE_CAPABILITY_MINOR
            95 => 0,               // COOPERATIVE_LAUNCH
            102 | 110 => 1,        // VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, and RDMA with it
            115 | 116 | 124 => 1,  // MEMORY_POOLS_, GPU_DIRECT_RDMA_ and DMA_BUF_SUPPORTED
            133 => 0,              // MPS_ENABLED
            _ => {
                return Err(Failure::new(
                    NOT_SUPPORTED,
                    format!("attribute {attribute} is not simulated"),
                ));
            }
        })
    })
}
