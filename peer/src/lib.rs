//! Fast collectives inside one node, through kernels that reach the other GPUs' memory directly.
//!
//! ```no_run
//! use gpucomm_peer::Peer;
//! use nccl::{Communicator, Job, Sum};
//!
//! let job = Job::from_env()?;
//! let comm = Communicator::connect(&job, &job.device()?.new_stream()?)?;
//! let peer = Peer::new(&comm)?;
//!
//! let mut activations = peer.stream().alloc_zeros::<f32>(4096)?;
//! peer.all_reduce_in_place(&mut activations, Sum)?;
//! peer.synchronize()?;
//! # Ok::<(), nccl::Error>(())
//! ```

#![warn(clippy::missing_errors_doc)]

mod agree;
mod board;
mod engine;
mod kernels;
mod mailbox;
mod mapping;
mod measure;
mod options;
mod peer;
mod plan;
mod route;
mod setup;
mod uneven;

pub use options::Options;
pub use peer::Peer;
pub use route::{Choice, Operation, Route};
