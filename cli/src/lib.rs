//! Runs, checks and measures multi-GPU jobs.

// These panic when the reader has gone; `terminal` does not.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod bench;
mod command;
mod compat;
mod doctor;
mod find;
mod install;
mod job;
mod machine;
mod picture;
mod run;
mod status;
mod terminal;
mod topo;

#[doc(hidden)]
pub use command::{bench_main, main};
#[doc(inline)]
pub use gpucomm_testing as testing;
