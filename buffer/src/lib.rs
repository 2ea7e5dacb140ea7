//! Device buffers that stay valid while a communication library uses them.
//!
//! The `nccl`, `nvshmem` and `gdrcopy` crates take device memory through [`Buffer`] and
//! [`BufferMut`], and re-export what their users need from here.
//!
//! ```no_run
//! use cudarc::driver::CudaContext;
//! use gpucomm_buffer::{Buffer, DataType, Dynamic, Shared};
//!
//! let stream = CudaContext::new(0)?.default_stream();
//! let weights = Shared::new(stream.alloc_zeros::<f32>(1024)?);
//! let first_layer = weights.slice(..256)?; // another handle to the same memory
//! let as_halves = Dynamic::new(&first_layer, DataType::F16)?;
//! assert_eq!(as_halves.element_count(), 512);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod buffer;
mod dynamic;
mod element;
mod error;
mod events;
mod foreign;
mod lease;
mod lend;
mod parts;
mod range;
mod raw;
mod region;
mod shared;
#[doc(hidden)]
pub mod stream;
mod thread_end;
mod watch;

pub use buffer::{Buffer, BufferMut};
pub use dynamic::{Dynamic, Untyped};
pub use element::{DataType, Element};
pub use error::Error;
#[cfg(feature = "f8")]
pub use float8::{F8E4M3, F8E5M2};
pub use foreign::sweep;
#[cfg(feature = "f16")]
pub use half::{bf16, f16};
pub use lease::Lease;
#[doc(hidden)]
pub use lend::Claims;
pub use lend::{Lend, Lent};
#[doc(hidden)]
pub use parts::Part;
pub use range::check_range;
pub use raw::RawBuffer;
pub use region::Region;
pub use shared::Shared;
#[doc(hidden)]
pub use watch::Watch;
