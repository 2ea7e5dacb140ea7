//! An answer of the driver or of a library, or the reason why there is none.

use std::fmt;

use serde::{Deserialize, Serialize};

pub(crate) type Reading<T> = Result<T, Unread>;

/// Why there is no answer.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Unread {
    /// What would answer is not installed.
    Absent(String),
    Failed(String),
    /// The tree was saved without it.
    NotSaved,
}

impl fmt::Display for Unread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent(reason) | Self::Failed(reason) => f.write_str(reason),
            Self::NotSaved => f.write_str("the saved tree does not say"),
        }
    }
}
