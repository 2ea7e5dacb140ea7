//! Build-script support for NCCL, NVSHMEM and GDRCopy.
//!
//! ```no_run
//! // build.rs
//! use gpucomm_build::Component;
//!
//! let nccl = gpucomm_build::search(Component::Nccl).find(Component::Nccl).chosen?;
//! println!("cargo::rustc-link-search={}", nccl.lib_dir().display());
//! # Ok::<(), anyhow::Error>(())
//! ```

mod architecture;
mod cargo;
mod kernel;
#[doc(hidden)]
pub mod sys;
mod toolchain;

pub use cargo::{add_nvshmem_rpath, search};
pub use gpucomm_locate::Component;
pub use kernel::Kernel;
pub use toolchain::DeviceToolchain;
