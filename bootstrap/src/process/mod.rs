//! Switches for all that these crates do to the whole process.
//!
//! A program that is a guest in another, such as a Python extension, can forbid each [`Effect`]:
//!
//! ```
//! use gpucomm_bootstrap::process::{self, Effect};
//!
//! process::disable(Effect::Exit);
//! process::on_stuck(|error| eprintln!("GPU work is stuck for good: {error}"));
//! ```

mod descriptors;
mod effects;
mod exit;
mod fork;
mod limit;
mod mark;
mod output;
mod start;
mod variables;

pub(crate) use descriptors::hold_descriptors;
pub(crate) use effects::grace;
pub(crate) use effects::listed_effects;
pub use effects::{Effect, disable, on_stuck, set_grace};
pub use exit::finish;
pub(crate) use exit::{at_exit, at_exit_with_status, give_up_on_process};
pub(crate) use fork::{CloseOnFork, refuse_fork};
pub(crate) use limit::allow_descriptors;
pub(crate) use mark::RankMark;
pub(crate) use output::{flush_messages, report, warn_user};
pub(crate) use start::start;
#[doc(hidden)]
pub use {exit::Ending, fork::forked, output::tell_user, variables::extend_environment};
