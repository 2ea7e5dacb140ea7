//! Loading and launching kernels that call NCCL or NVSHMEM.
//!
//! The crates `nccl` and `nvshmem` each offer these types under the same names. The parameter `H` is
//! what the code was loaded with: a `Communicator` or a `World`. It decides the type of the errors.
//!
//! A [`Module`] is loaded [`DeviceCode`]. It has [`Kernel`]s, and each [`Launch`] runs one of those.

mod arguments;
#[doc(hidden)]
pub mod backend;
mod code;
mod driver;
mod error;
mod function;
mod image;
mod launch;
mod module;
mod names;
mod submission;

pub use backend::Handle;
pub use code::DeviceCode;
pub use launch::Launch;
pub use module::{Kernel, Module};
