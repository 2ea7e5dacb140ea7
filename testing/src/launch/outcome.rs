//! How a job ended.

use std::time::Duration;
use std::{fmt, io};

/// What became of a job that started.
#[derive(Debug, Default)]
pub struct Outcome {
    /// The first thing that went wrong.
    pub failure: Option<Failure>,
    /// What else the user should know.
    pub notes: Vec<String>,
    /// Both output streams of all ranks, if they were captured.
    pub output: String,
}

#[derive(Debug)]
pub enum Failure {
    /// `who` is "rank 3", or the name of a command that ran once.
    Process {
        who: String,
        exit: Exit,
    },
    Interrupted {
        signal: i32,
    },
    TimedOut {
        after: Duration,
    },
    /// Some of the job's output is lost.
    Output {
        stream: &'static str,
        error: io::Error,
    },
}

impl Failure {
    /// Whether a process failed by itself, and was not ended by a signal or the timeout.
    pub(crate) fn is_of_a_process(&self) -> bool {
        matches!(self, Self::Process { .. })
    }

    /// The status that a shell, or `timeout`, would report.
    pub fn exit_code(&self) -> u8 {
        let code = match *self {
            Self::Process {
                exit: Exit::Code(code),
                ..
            } => code,
            Self::Process {
                exit: Exit::Signal(signal),
                ..
            }
            | Self::Interrupted { signal } => 128 + signal,
            Self::TimedOut { .. } => 124,
            Self::Output { ref error, .. } if error.kind() == io::ErrorKind::BrokenPipe => {
                128 + libc::SIGPIPE
            }
            Self::Output { .. } => 1,
        };
        u8::try_from(code).unwrap_or(1)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Process { who, exit } => write!(f, "{who} {exit}"),
            Self::Interrupted { signal } => write!(f, "interrupted by {}", signal_name(*signal)),
            Self::TimedOut { after } => write!(f, "the command did not finish within {after:?}"),
            Self::Output { stream, error } => write!(f, "cannot write to {stream}: {error}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

impl Exit {
    pub(super) const SUCCESS: Self = Self::Code(0);
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "exited with status {code}"),
            Self::Signal(signal) => write!(f, "was killed by {}", signal_name(signal)),
        }
    }
}

fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal)
        .map_or_else(|| format!("signal {signal}"), str::to_owned)
}
