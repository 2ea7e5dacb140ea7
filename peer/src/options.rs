//! The settings of a [`Peer`](crate::Peer).

use crate::route::Route;

/// The settings of a [`Peer`](crate::Peer). They must be the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Options {
    pub(crate) workspace: usize,
    pub(crate) max_blocks: u32,
    pub(crate) pinned: Option<Route>,
    pub(crate) has_exact_sums: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            workspace: 64 << 20,
            max_blocks: u32::MAX,
            pinned: None,
            has_exact_sums: false,
        }
    }

    /// The most GPU memory that each rank keeps, from 2 MiB to 2 GiB. The default is 64 MiB. A larger
    /// call takes several launches.
    pub fn workspace(mut self, bytes: usize) -> Self {
        self.workspace = bytes;
        self
    }

    /// The most thread blocks of a kernel, to leave room for computing. The default is one for each
    /// multiprocessor, up to 128.
    pub fn max_blocks(mut self, blocks: u32) -> Self {
        self.max_blocks = blocks;
        self
    }

    /// Keeps sums on this crate's kernels even where NCCL is faster, so that their bits are the same in
    /// every run. A sum still goes to NCCL in a group of several calls, on a tuned handle, and where the
    /// kernels cannot run at all.
    pub fn exact_sums(mut self, are_exact: bool) -> Self {
        self.has_exact_sums = are_exact;
        self
    }

    /// Takes `route` without measuring. A call that it does not suit is [staged](Route::Staged).
    pub fn pin(mut self, route: Route) -> Self {
        self.pinned = Some(route);
        self
    }
}
