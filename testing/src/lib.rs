//! Multi-rank `#[test]`s that need no GPU.
//!
//! ```no_run
//! #[test]
//! fn every_rank_hears_from_rank_0() {
//!     gpucomm_testing::simulate(3, |job| {
//!         let greeting = job.broadcast(0, b"hello")?;
//!         assert_eq!(greeting, b"hello");
//!         Ok(())
//!     });
//! }
//! # fn main() {}
//! ```
//!
//! Each rank is a new process that runs the same test again on the simulator, as far as the same
//! call. There it runs the closure and ends. So:
//!
//! - Code before the call runs in the test and in every rank, and must make the same calls in each.
//! - Code after the call runs once the ranks have ended. What the closure changes is not seen there.
//! - Use CUDA only inside the closure. The test's own process is not simulated.
//!
//! The `gpucomm` crate offers the same items as `gpucomm::testing`.
#![allow(
    clippy::test_attr_in_doctest,
    reason = "the examples show how to write tests"
)]

#[doc(hidden)]
pub mod launch;
#[doc(hidden)]
pub mod ptx;
mod simulation;

pub use gpucomm_bootstrap::Job;
pub use simulation::{Simulation, simulate};
