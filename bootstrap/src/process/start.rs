//! The first use of these crates in a process.

use super::{Effect, effects, fork};
use crate::{Result, environment::Environment};

/// Reads the switches and starts to watch for forks. Fails in a forked child.
pub(crate) fn start() -> Result<()> {
    fork::refuse_fork()?;
    effects::read_variables(&Environment::current())?;
    if Effect::ForkHandler.is_enabled() {
        fork::watch_forks();
    }
    Ok(())
}
