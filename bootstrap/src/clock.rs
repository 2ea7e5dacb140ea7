//! The clock that leases and the ages of processes are measured on.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The time since the machine started. Unlike an `Instant`, it counts time in which it slept.
pub(crate) fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}
