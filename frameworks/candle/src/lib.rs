//! Data, sharded and tensor parallelism for [candle](https://docs.rs/candle-core), with one process
//! for each GPU.
//!
//! ```no_run
//! use candle_nn::{AdamW, Optimizer};
//! use gpucomm_candle::{Comm, DataParallel, Job, Sampler};
//! # use candle_core::{Device, Result, Tensor};
//! # let variables = candle_nn::VarMap::new();
//! # let loss_of = |_: &[usize]| -> Result<Tensor> { unimplemented!() };
//!
//! let job = Job::from_env()?;
//! let device = Device::new_cuda(job.device()?.ordinal())?;
//! let comm = Comm::connect(&job, &device)?;
//! // ... build the model on `device`, from `variables` ...
//! let mut parallel = DataParallel::new(&comm, &variables)?;
//! let mut optimizer = AdamW::new_lr(variables.all_vars(), 1e-3)?;
//! for rows in Sampler::new(&comm, 60_000, 64)?.shuffled(0) {
//!     optimizer.step(&parallel.backward(&loss_of(&rows)?)?)?;
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(clippy::missing_errors_doc)]

mod bucket;
mod checkpoint;
mod collective;
mod comm;
mod data_parallel;
mod error;
mod layers;
mod parameters;
mod replica;
mod sampler;
mod sharded;
mod split;
mod tensor_parallel;
mod weights;

pub use comm::Comm;
pub use data_parallel::DataParallel;
pub use error::{Error, Result};
pub use gpucomm_mesh::Mesh;
pub use layers::{ColumnLinear, RowLinear, ShardedEmbedding};
pub use nccl::{self, Job};
pub use parameters::Parameters;
pub use sampler::Sampler;
pub use sharded::ShardedAdamW;
pub use split::Split;
pub use tensor_parallel::TensorParallel;
pub use weights::Weights;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
struct Manual;
