//! What a trainer builds on NCCL: meshes of communicators, sharded parameters, and the small
//! exchanges of every step.
//!
//! ```no_run
//! use gpucomm_mesh::Mesh;
//! use nccl::{Communicator, Job};
//!
//! let job = Job::from_env()?;
//! let world = Communicator::connect(&job, &job.device()?.new_stream()?)?;
//! let mesh = Mesh::new(&world, &[("data", None), ("tensor", Some(2))])?;
//!
//! let tokens = gpucomm_mesh::sum(mesh.comm("data")?, 4096u64)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! All device work runs on the stream of the communicator that is given. None of it can be captured in
//! a graph.

#![warn(clippy::missing_errors_doc)]

#[doc(hidden)]
pub mod device;
mod error;
#[doc(hidden)]
pub mod host;
mod mesh;
mod numbers;
mod shape;
mod sharded;
mod tensor;
mod values;

pub use error::{Error, Result};
pub use mesh::Mesh;
pub use numbers::{global_norm, max, sum};
pub use sharded::{Float, Sharded};
pub use tensor::{recv_tensor, send_tensor};
pub use values::{broadcast_value, gather_values};
