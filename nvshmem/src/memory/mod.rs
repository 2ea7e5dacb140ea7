//! Symmetric memory, and registered local memory.

mod alloc;
mod interop;
mod registration;
mod symmetric;

pub use registration::Registration;
pub use symmetric::Symmetric;
