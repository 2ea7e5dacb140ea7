//! Safe bindings to NCCL, on cudarc's streams and slices.
//!
//! ```no_run
//! use nccl::{Communicator, Job, Sum};
//!
//! let job = Job::from_env()?; // mpirun, nvshmrun, srun, torchrun or none
//! let stream = job.device()?.new_stream()?;
//! let comm = Communicator::connect(&job, &stream)?;
//!
//! let gradients = stream.clone_htod(&[job.rank() as f32; 1024])?;
//! let mut summed = stream.alloc_zeros::<f32>(1024)?;
//! comm.all_reduce(&gradients, &mut summed, Sum)?;
//! comm.synchronize()?; // fails, naming the rank, if a peer has failed
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Start at [`Communicator`]. The API is the same with every supported NCCL: a call that the
//! loaded library lacks returns an error with the version that it needs.

#![warn(clippy::missing_errors_doc)]

#[doc(hidden)]
pub mod backend;
mod buckets;
mod comm;
mod config;
mod device;
mod error;
mod id;
mod kernels;
mod library;
mod memory;
mod ops;
mod parameter;
mod reduction;
mod tuning;

pub use buckets::Buckets;
pub use comm::{Communicator, Completion, Connecting, Work, WorkError};
pub use config::{Config, CtaPolicy, GraphUsage, HostCft, NvlsHost};
pub use cudarc;
pub use device::{
    DeviceCommunicator, DeviceProperties, DeviceRequirements, DeviceTeam, Kernel, Launch, Module,
};
pub use error::{Error, Result};
pub use gpucomm_bootstrap::{Job, process};
pub use gpucomm_buffer::{
    Buffer, BufferMut, DataType, Dynamic, Element, Lend, Lent, RawBuffer, Shared, Untyped,
};
#[cfg(feature = "f8")]
pub use gpucomm_buffer::{F8E4M3, F8E5M2};
#[cfg(feature = "f16")]
pub use gpucomm_buffer::{bf16, f16};
pub use gpucomm_kernel::{DeviceCode, include_device_code};
pub use gpucomm_locate::Version;
pub use id::UniqueId;
#[doc(hidden)]
pub use kernels::{Arithmetic, Kernels, Transfer};
pub use library::{library_path, set_encryption_key, version};
pub use memory::{MemoryStats, Registration, Signal, Window, WindowOptions};
pub use nccl_sys as sys;
pub use ops::{Capture, Graph, Group};
pub use parameter::{Parameter, ParameterValue};
pub use reduction::ReduceOp::{Avg, Max, Min, Prod, Sum};
pub use reduction::{PreMulSum, ReduceOp, Reduction};
pub use tuning::Tuning;
