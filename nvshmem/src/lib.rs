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

mod agreement;
mod alloc;
mod collective;
mod environment;
mod error;
mod finalize;
mod group;
mod health;
mod heap;
mod init;
mod interop;
mod kernel;
mod lane;
mod module;
mod multicast;
mod operator;
mod options;
mod plugin;
mod process;
mod reduce;
mod registration;
mod release;
mod runtime;
mod settings;
mod signal;
mod split;
mod strided;
mod symmetric;
mod team;
mod transfer;
mod wait;
mod world;

pub use cudarc;
pub use error::{Error, Result};
pub use gpucomm_bootstrap::Job;
pub use gpucomm_buffer::{Buffer, BufferMut, Element, Shared};
#[cfg(feature = "f8")]
pub use gpucomm_buffer::{F8E4M3, F8E5M2};
#[cfg(feature = "f16")]
pub use gpucomm_buffer::{bf16, f16};
pub use gpucomm_locate::Version;
pub use kernel::{Kernel, Launch};
pub use module::{DeviceCode, Module};
pub use operator::{And, Max, Min, Operator, Or, Prod, Sum, Xor};
pub use options::{Bootstrap, Options, Transport};
pub use registration::Registration;
pub use signal::{Signal, SignalOp};
pub use strided::Strides;
pub use symmetric::Symmetric;
pub use team::Team;
pub use wait::{Compare, Waitable};
pub use world::World;
