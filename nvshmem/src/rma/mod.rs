//! One-sided operations: put, get, signals and waits.

mod signal;
mod strided;
mod transfer;
mod wait;

pub use signal::{Signal, SignalOp};
pub use strided::Strides;
pub use wait::{Compare, Waitable};
