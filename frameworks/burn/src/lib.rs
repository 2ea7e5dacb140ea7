//! Collectives on [burn](https://burn.dev)'s tensors, and data-parallel training with one process for
//! each GPU.
//!
//! ```no_run
//! use burn::nn::LinearConfig;
//! use burn::optim::{GradientsParams, SgdConfig};
//! use burn::tensor::{Device, Distribution, Tensor};
//!
//! let job = nccl::Job::from_env()?; // mpirun, srun, torchrun or none
//! let comm = nccl::Communicator::connect(&job, &job.device()?.new_stream()?)?;
//! let device = Device::flex().autodiff();
//!
//! let model = LinearConfig::new(8, 1).init(&device);
//! let mut model = gpucomm_burn::broadcast_module(&comm, model, 0)?;
//! let mut optimizer = SgdConfig::new().init();
//! for _ in 0..100 {
//!     let batch = Tensor::<2>::random([16, 8], Distribution::Default, &device);
//!     let loss = model.forward(batch).square().mean();
//!     let gradients = GradientsParams::from_grads(loss.backward(), &model);
//!     let gradients = gpucomm_burn::average_gradients(&comm, &model, gradients)?;
//!     model = optimizer.step(0.1, model, gradients);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Every function returns when its result is complete, so burn never sees unfinished data.
//!
//! | Feature | What it adds |
//! |---|---|
//! | `cuda` | Tensors of burn's CUDA back end stay on the GPU. All others go through the host |
//! | `train` | `fit`, for burn-train's learner |

#![warn(clippy::missing_errors_doc)]

mod call;
mod collectives;
#[cfg(feature = "cuda")]
mod cuda;
mod error;
mod gradients;
#[cfg(feature = "train")]
mod learner;
mod parameters;
mod route;
mod weights;

pub use collectives::{all_gather, all_reduce, all_to_all, broadcast, reduce_scatter};
pub use error::{Error, Result};
pub use gradients::average_gradients;
#[cfg(feature = "train")]
pub use learner::fit;
pub use weights::broadcast_module;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}

#[cfg(all(doctest, feature = "train"))]
#[doc = include_str!("../../../docs/burn.md")]
mod manual {}
