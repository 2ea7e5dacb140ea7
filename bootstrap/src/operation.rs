//! Descriptions of operations, to compare them across ranks and to report them.

use serde::{Deserialize, Serialize};

/// The arguments of an operation that must be the same on all ranks.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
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
    /// How many other collectives of the channel are in its group.
    pub others_in_group: usize,
    /// What it works on, where that must agree too.
    pub memory: Memory,
}

/// Memory that all ranks must name alike.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub enum Memory {
    /// Each rank's buffers are its own business.
    #[default]
    Any,
    /// The offsets of the source and the destination in the symmetric heap.
    Heap([i64; 2]),
    /// The source and the destination, each as a symmetric window from 1 on and an offset, or zeros.
    Windows([(u32, u64); 2]),
    /// The route of kernels that stand in for the library's, and the buffers that they reach on peers.
    Route(u64),
    /// One bucket of a `Buckets`.
    Bucket {
        /// Its place among the buckets.
        index: u32,
        /// Tells apart the `Buckets` of one layout.
        set: u32,
        /// A fingerprint of the tensors' lengths.
        layout: u64,
    },
}

impl Operation {
    /// Stands for a call that is forgotten, or whose rank can no longer be asked.
    pub(crate) const UNKNOWN: Self = Self::named("another operation");

    /// One of the transfers that a collective is made of. It has a count if the parts are uneven.
    pub(crate) const PART: Self = Self::named("a part of a collective");

    #[inline(always)]
    pub(crate) fn is_uneven_part(&self) -> bool {
        self.count > 0 && self.name == Self::PART.name
    }

    /// `==` for the path of every call. Being inlined, it lets `self` stay in registers.
    #[inline(always)]
    pub(crate) fn repeats(&self, earlier: &Self) -> bool {
        let is_same = |a: &str, b: &str| std::ptr::eq(a, b) || a == b;
        let Self {
            name,
            count,
            dtype,
            op,
            root,
            others_in_group,
            memory,
        } = *self;
        (count, root, others_in_group) == (earlier.count, earlier.root, earlier.others_in_group)
            && is_same(name, earlier.name)
            && is_same(dtype, earlier.dtype)
            && is_same(op, earlier.op)
            && match memory {
                Memory::Any => matches!(earlier.memory, Memory::Any),
                named => named == earlier.memory,
            }
    }

    /// A copy for a function that is not inlined. For a plain copy the compiler passes the original's
    /// address, and the path of every call must then build it in memory too.
    #[inline(always)]
    pub fn spill(&self) -> Self {
        let name = self.name;
        Self { name, ..*self }
    }

    /// An operation without arguments.
    pub const fn named(name: &'static str) -> Self {
        Self {
            name,
            count: 0,
            dtype: "",
            op: "",
            root: None,
            others_in_group: 0,
            memory: Memory::Any,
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
