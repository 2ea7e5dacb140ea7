//! Safe bindings to NVSHMEM: memory that exists on every GPU of a job, which each can read and write.
//!
//! ```no_run
//! let job = nvshmem::Job::from_env()?; // mpirun, nvshmrun, srun, torchrun or none
//! let stream = job.device()?.new_stream()?;
//!
//! let world = nvshmem::World::init(&job)?; // finalized when the last handle goes
//! let inbox = world.alloc::<i32>(1)?; // symmetric, zeroed, sizes agreed by all PEs
//! inbox.put_value(0, 42, (world.my_pe() + 1) % world.n_pes(), &stream)?;
//! world.barrier_all(&stream)?;
//! assert_eq!(inbox.to_vec(&stream)?, [42]);
//! # Ok::<(), nvshmem::Error>(())
//! ```
//!
//! Each rank of the job is a *PE* of the [`World`]. [`Symmetric`] memory has the one-sided
//! operations, a [`Team`] the collectives, and a [`Module`] your own kernels.
//!
//! A *stream-ordered* operation returns once it is enqueued. A *collective* one must be called by
//! every member, in the same order. A *blocking* one returns when it is done, when another PE
//! fails, or at the job's deadline.
//!
//! The handles have no lifetimes, and any thread may use them:
//!
//! ```
//! fn shareable<T: Send + Sync + 'static>() {}
//! shareable::<(nvshmem::World, nvshmem::Symmetric<f32>, nvshmem::Team, nvshmem::Kernel)>();
//! ```

#![warn(clippy::missing_errors_doc)]

mod error;
mod ffi;
mod kernel;
mod memory;
mod options;
mod rma;
mod runtime;
mod team;

pub use cudarc;
pub use error::{Error, Result};
pub use gpucomm_bootstrap::{Job, process};
pub use gpucomm_buffer::{Buffer, BufferMut, Element, Lend, Lent, Shared};
#[cfg(feature = "f8")]
pub use gpucomm_buffer::{F8E4M3, F8E5M2};
#[cfg(feature = "f16")]
pub use gpucomm_buffer::{bf16, f16};
pub use gpucomm_kernel::{DeviceCode, include_device_code};
pub use gpucomm_locate::Version;
pub use kernel::{Kernel, Launch, Module};
pub use memory::{Registration, Symmetric};
pub use options::{Bootstrap, Options, Transport};
pub use rma::{Compare, Signal, SignalOp, Strides, Waitable};
pub use runtime::{Work, WorkError, World};
pub use team::{And, Max, Min, Operator, Or, Prod, Sum, Team, Xor};
