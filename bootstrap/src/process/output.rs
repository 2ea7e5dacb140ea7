//! Messages on standard error.

use std::io::Write;

/// Writes a line to standard error in one piece, so that ranks do not interleave.
pub fn tell_user(rank: usize, message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("gpucomm[{rank}]: {message}\n").as_bytes());
}

/// Logs a warning, or prints it if no subscriber would.
pub(crate) fn warn_user(rank: usize, message: &str) {
    if !tracing::enabled!(tracing::Level::WARN) {
        tell_user(rank, message);
    }
    tracing::warn!(rank, "{message}");
}
