//! The CUDA driver's entry points.

mod allocation;
pub mod context;
mod copy;
pub mod device;
pub mod event;
mod graph;
mod host_function;
mod kernel;
pub mod status;
pub mod stream;
mod unsupported;

use crate::ffi::{self, Failure, Result, Status, ensure};

/// Runs the body of an entry point that needs `cuInit`.
fn call(name: &'static str, body: impl FnOnce() -> Result) -> Status {
    ffi::enter(name, || {
        if !device::is_initialized() {
            return Err(Failure::quiet(status::NOT_INITIALIZED));
        }
        ensure!(
            !host_function::is_running_here(),
            status::NOT_PERMITTED,
            "a host function must not call CUDA"
        );
        body()
    })
}
