//! The ways that a call can take, and the table that chooses among them.

use std::fmt;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

pub use nccl::backend::Operation;

/// How a call is carried out. All routes but NCCL's give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// Each rank stores its data on its peers together with flags, so there is no barrier.
    Flagged,
    /// The data goes through the workspace, between barriers.
    Staged,
    /// The kernel reads and writes the peers' own buffers, which come from
    /// [`Peer::alloc`](crate::Peer::alloc).
    Direct,
    /// NCCL carries it out.
    Nccl,
}

/// The route of a call, and why it takes that one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Choice {
    /// The route.
    pub route: Route,
    /// The reason, as a clause.
    pub reason: String,
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}, since {}", self.route, self.reason)
    }
}

pub(crate) const ROUTES: [Route; 4] = [Route::Flagged, Route::Staged, Route::Direct, Route::Nccl];

pub(crate) const OPERATIONS: [Operation; 5] = [
    Operation::AllReduce,
    Operation::ReduceScatter,
    Operation::AllGather,
    Operation::Broadcast,
    Operation::AllToAll,
];

/// The largest size of each class, in bytes of a call's larger buffer. The last class has no end.
pub(crate) const SIZES: [usize; 6] = [16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20];

/// The routes of each operation and class of sizes, for ordinary buffers and for the peer's own. It
/// changes only during the set-up.
#[derive(Debug, Default)]
pub(crate) struct Table([[[AtomicU8; 2]; SIZES.len()]; OPERATIONS.len()]);

impl Table {
    #[inline]
    fn entry(&self, operation: Operation, bytes: usize) -> &[AtomicU8; 2] {
        let class = SIZES.iter().position(|&most| bytes <= most);
        &self.0[operation as usize][class.unwrap_or(SIZES.len() - 1)]
    }

    #[inline]
    pub fn get(&self, operation: Operation, bytes: usize) -> [Route; 2] {
        (self.entry(operation, bytes).each_ref()).map(|it| ROUTES[usize::from(it.load(Relaxed))])
    }

    pub fn set(&self, operation: Operation, bytes: usize, routes: [Route; 2]) {
        for (entry, route) in self.entry(operation, bytes).iter().zip(routes) {
            entry.store(route as u8, Relaxed);
        }
    }

    pub fn fill(&self, routes: impl Fn(usize) -> [Route; 2]) {
        for operation in OPERATIONS {
            (SIZES.into_iter()).for_each(|bytes| self.set(operation, bytes, routes(bytes)));
        }
    }
}

#[inline]
pub(crate) fn sums(operation: Operation) -> bool {
    matches!(operation, Operation::AllReduce | Operation::ReduceScatter)
}

/// How many parts the larger buffer has.
#[inline]
pub(crate) fn parts(operation: Operation, ranks: usize) -> usize {
    match operation {
        Operation::AllReduce | Operation::Broadcast => 1,
        _ => ranks,
    }
}
