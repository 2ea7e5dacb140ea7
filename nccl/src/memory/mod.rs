//! Allocation, registration and windows.

mod alloc;
mod registration;
mod signal;
mod window;

pub use alloc::MemoryStats;
pub use registration::Registration;
pub use signal::Signal;
pub use window::{Window, WindowOptions};
