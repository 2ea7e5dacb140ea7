//! Device code that calls NVSHMEM, and its launches.

mod launch;
mod module;

pub use launch::{Kernel, Launch};
pub use module::{DeviceCode, Module};
