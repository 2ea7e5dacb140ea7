//! The local memory that is registered with NVSHMEM's transports.

use std::ops::Range;

/// The registered address ranges.
#[derive(Debug, Default)]
pub(crate) struct Registry(pub Vec<Range<u64>>);

impl Registry {
    pub fn contains(&self, range: &Range<u64>) -> bool {
        self.0
            .iter()
            .any(|known| known.start <= range.start && range.end <= known.end)
    }

    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        self.0
            .iter()
            .any(|known| known.start < range.end && range.start < known.end)
    }
}
