//! All that touches the whole process: its exit, its forks, its environment, its standard error and
//! its children.

mod descriptors;
mod exit;
mod fork;
mod output;
mod variables;

pub(crate) use descriptors::hold_descriptors;
pub use exit::Ending;
pub(crate) use exit::{at_exit, at_exit_with_status, exit_now};
pub use fork::forked;
pub(crate) use fork::{CloseOnFork, refuse_fork, watch_forks};
pub use output::tell_user;
pub(crate) use output::warn_user;
pub use variables::extend_environment;
