//! CPU stand-ins for the CUDA driver, NCCL, NVSHMEM and GDRCopy.
//!
//! The stand-ins are shared libraries, so a program runs on them unchanged. They check a program's
//! logic; they run no kernels and say nothing about speed. Most people reach them through
//! `gpucomm run --simulate` or the `gpucomm-testing` crate.
//!
//! ```
//! use std::process::Command;
//!
//! let simulator = gpucomm_simulator::Simulator::install()?;
//! let found = Command::new("sh")
//!     .args(["-c", r#"test -f "$NCCL_LIB_DIR/libnccl.so.2""#])
//!     .envs(simulator.env())
//!     .status()?;
//! assert!(found.success());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Processes that are given the same [`Simulator::env`] can communicate. The `GPUCOMM_SIM_*`
//! variables in their environment choose versions, devices and faults; the project's testing page
//! lists them.

mod install;

pub use install::{Error, Simulator, temp_dir};

/// What to tell the user, on standard error, before running anything on the simulator.
pub const NOTICE: &str = "running on the SIMULATOR: CUDA, NCCL, NVSHMEM and GDRCopy are CPU \
                          stand-ins, no GPU is used, and timings mean nothing";
