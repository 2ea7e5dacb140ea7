//! Descriptions of operations, for checked mode and for reports.

use serde::{Deserialize, Serialize};

/// The arguments of an operation that must be the same on all ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Operation<Text = &'static str> {
    /// The method that the user called.
    pub name: Text,
    /// The number of elements.
    pub count: usize,
    /// The element type, or empty.
    pub dtype: Text,
    /// The reduction operator, or empty.
    pub op: Text,
    /// The root, as a rank of the channel.
    pub root: Option<usize>,
}

impl Operation {
    /// An operation without arguments.
    pub const fn named(name: &'static str) -> Self {
        Self {
            name,
            count: 0,
            dtype: "",
            op: "",
            root: None,
        }
    }
}

/// This rank's side of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Direction {
    /// To the peer.
    Send,
    /// From the peer.
    Receive,
}
