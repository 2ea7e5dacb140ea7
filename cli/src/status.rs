//! The exit status of a command.

use std::process::ExitCode;

pub(crate) const HELP: &str = "Exit status: 0 for success or warnings, 1 for a failed check, 2 for wrong usage or unreadable input.";

/// The status of a command that ran to its end.
pub(crate) fn of(passed: bool) -> ExitCode {
    ExitCode::from(u8::from(!passed))
}

/// Prints what went wrong in a command that was used correctly.
pub(crate) fn failure(error: impl std::fmt::Display) -> ExitCode {
    crate::terminal::say(format_args!("gpucomm: {error:#}"));
    ExitCode::FAILURE
}
