//! Lets the ranks of a GPU job find each other under any launcher.
//!
//! A [`Job`] reads its rank from Hydra, Open MPI, Slurm, torchrun, `gpucomm run` or plain
//! variables, and learns rank 0's address through that launcher's own channel. It links no MPI.
//! The ranks then keep a small control connection for ids, agreement and news of failure; tensor
//! data never travels on it.
//!
//! ```
//! use gpucomm_bootstrap::Job;
//!
//! let job = Job::from_env()?; // with no launcher, a job of one rank
//! let greetings = job.all_gather(format!("hello from {}", job.rank()).as_bytes())?;
//! assert_eq!(greetings[0], b"hello from 0");
//! # Ok::<(), gpucomm_bootstrap::Error>(())
//! ```

#[doc(hidden)]
pub mod backend;
mod builder;
mod clock;
mod control;
mod device;
mod environment;
mod error;
mod fingerprint;
mod gpu;
mod job;
mod launch;
mod net;
mod operation;
pub mod process;
mod ranks;
mod recovery;

pub use backend::{Work, WorkError};
pub use builder::JobBuilder;
pub use error::{Error, Result};
pub use job::Job;
pub use launch::Launcher;
#[doc(hidden)]
pub use launch::{LocalLaunch, Placement};
