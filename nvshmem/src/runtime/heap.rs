//! The record of the symmetric heap. Apart from the retired marks, it is the same on every PE.
//!
//! When NVSHMEM cannot serve an allocation it exits or unmaps the whole heap, so the record must
//! tell beforehand. Where it cannot know, it assumes the worst.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::{Error, Result};

/// NVSHMEM aligns every block, and rounds every size up, to this.
pub(crate) const MIN_ALIGN: u64 = 512;

/// How far the heap can grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Capacity {
    /// The most that the record's blocks may span.
    pub limit: u64,
    /// What the user would raise.
    pub setting: &'static str,
    /// The steps in which the heap takes GPU memory, unless it took all at the start.
    pub granularity: Option<u64>,
}

/// No method visits every block, so that many allocations take linear time.
#[derive(Debug)]
pub(crate) struct Heap {
    capacity: Capacity,
    origin: u64,
    /// Each block's end, by its start.
    blocks: BTreeMap<u64, u64>,
    /// The length and the start of each space between two blocks.
    gaps: BTreeSet<(u64, u64)>,
    used: u64,
    /// The blocks that this PE has dropped, by their offset from `origin`, which all PEs share.
    retired: BTreeSet<i64>,
    /// The addresses that have been handed out at some time, and so are backed by memory.
    backed: Range<u64>,
}

impl Heap {
    /// A record whose first block will start at `origin`.
    pub fn new(capacity: Capacity, origin: u64) -> Self {
        Self {
            capacity,
            origin,
            blocks: BTreeMap::new(),
            gaps: BTreeSet::new(),
            used: 0,
            retired: BTreeSet::new(),
            backed: origin..origin,
        }
    }

    pub fn insert(&mut self, start: u64, bytes: u64) {
        let end = start + bytes.next_multiple_of(MIN_ALIGN);
        let [whole, before, after] = self.gaps_around(start..end);
        whole.inspect(|gap| _ = self.gaps.remove(gap));
        self.gaps.extend(before.into_iter().chain(after));
        self.blocks.insert(start, end);
        self.used += end - start;
        self.backed = self.backed.start.min(start)..self.backed.end.max(end);
    }

    fn remove(&mut self, start: u64) {
        let Some(end) = self.blocks.remove(&start) else {
            return;
        };
        let [whole, before, after] = self.gaps_around(start..end);
        for gap in before.iter().chain(&after) {
            self.gaps.remove(gap);
        }
        self.gaps.extend(whole);
        self.used -= end - start;
    }

    /// The gap that holds a free `range`, and its parts before and after that.
    fn gaps_around(&self, range: Range<u64>) -> [Option<(u64, u64)>; 3] {
        let from = self.blocks.range(..range.start).next_back().map(|it| *it.1);
        let to = self.blocks.range(range.start..).next().map(|it| *it.0);
        [(from, to), (from, Some(range.start)), (Some(range.end), to)]
            .map(|(from, to)| Some((to?.saturating_sub(from?), from?)))
    }

    /// Notes that this PE has dropped the block at `start`.
    pub fn retire(&mut self, start: u64) {
        if self.blocks.contains_key(&start) {
            self.retired.insert(start.wrapping_sub(self.origin) as i64);
        }
    }

    /// The blocks that this PE has retired, in order.
    pub fn retired(&self) -> Vec<i64> {
        self.retired.iter().copied().collect()
    }

    /// Removes the blocks that are in every PE's list, and returns their addresses.
    pub fn remove_agreed(&mut self, retired: &[&[i64]]) -> Vec<u64> {
        let is_agreed = |offset: &&i64| retired.iter().all(|pe| pe.binary_search(offset).is_ok());
        let candidates = retired.first().copied().unwrap_or_default();
        let remove = |offset: &i64| {
            let start = self.origin.wrapping_add_signed(*offset);
            self.retired.remove(offset);
            self.remove(start);
            start
        };
        candidates.iter().filter(is_agreed).map(remove).collect()
    }

    pub fn contains(&self, range: &Range<u64>) -> bool {
        let block = self.blocks.range(..=range.start).next_back();
        block.is_some_and(|(_, &end)| range.end <= end)
    }

    /// Checks that NVSHMEM can serve an allocation. `free` is each rank's free GPU memory.
    pub fn admit(&self, bytes: u64, align: u64, free: &[u64]) -> Result<()> {
        let Capacity {
            limit,
            setting,
            granularity,
        } = self.capacity;
        let slack = if align > MIN_ALIGN { align } else { 0 };
        let needed = bytes.min(u64::MAX / 4).next_multiple_of(MIN_ALIGN) + slack;
        let used = self.used;
        let must_grow = !self.has_gap(needed, self.backed.end);
        let has_room = !must_grow || self.has_gap(needed, self.backed.start.saturating_add(limit));
        if used + needed > limit || !has_room {
            return Err(Error::HeapFull {
                bytes,
                used,
                limit,
                setting,
            });
        }
        let growth = granularity
            .filter(|_| must_grow)
            .map(|step| needed.next_multiple_of(step));
        match growth.zip(free.iter().enumerate().min_by_key(|&(_, free)| free)) {
            Some((growth, (rank, &free))) if growth > free => Err(Error::OutOfMemory {
                rank,
                bytes,
                growth,
                free,
            }),
            _ => Ok(()),
        }
    }

    /// Whether `needed` bytes in a row are free below `end`.
    fn has_gap(&self, needed: u64, end: u64) -> bool {
        let first = self.blocks.first_key_value().map_or(end, |it| *it.0);
        let last = self.blocks.last_key_value().map_or(end, |it| *it.1);
        let widest = self.gaps.last().map_or(0, |gap| gap.0);
        let outer = [
            first.saturating_sub(self.backed.start),
            end.saturating_sub(last),
        ];
        outer.into_iter().fold(widest, u64::max) >= needed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const BASE: u64 = 1 << 40;

    /// A heap of at most 8 MiB with three blocks of 1 MiB.
    fn heap(granularity: Option<u64>) -> Heap {
        let capacity = Capacity {
            limit: 8 * MIB,
            setting: "it",
            granularity,
        };
        let mut heap = Heap::new(capacity, BASE);
        (0..3).for_each(|index| heap.insert(BASE + index * MIB, MIB));
        heap
    }

    #[test]
    fn a_block_is_freed_only_when_every_pe_has_retired_it() {
        let (mut first, mut second) = (heap(None), heap(None));
        first.retire(BASE);
        first.retire(BASE + MIB);
        second.retire(BASE + MIB);
        let marks = [first.retired(), second.retired()];
        assert_eq!(first.remove_agreed(&[&marks[0], &marks[1]]), [BASE + MIB]);
        assert_eq!(first.retired(), [0]);
    }

    #[test]
    fn the_limit_counts_alignment_and_fragmentation() {
        let mut heap = heap(None);
        heap.remove_agreed(&[&[MIB as i64]]);
        assert!(heap.admit(5 * MIB, 1, &[0]).is_ok());
        for (bytes, align) in [(5 * MIB + 1, 1), (5 * MIB, 4096), (u64::MAX, 2 * MIB)] {
            let refusal = heap.admit(bytes, align, &[0]);
            assert!(matches!(refusal, Err(Error::HeapFull { used, .. }) if used == 2 * MIB));
        }
    }

    #[test]
    fn gaps_join_and_part_as_blocks_go_and_come() {
        let mut heap = heap(Some(4 * MIB));
        (3..6).for_each(|index| heap.insert(BASE + index * MIB, MIB));
        let widest = |heap: &Heap| (0..8).rfind(|&it| heap.admit(it * MIB, 1, &[0]).is_ok());
        for (index, expected) in [(1, 1), (3, 1), (2, 3), (0, 4)] {
            heap.remove_agreed(&[&[index * MIB as i64]]);
            assert_eq!(widest(&heap), Some(expected));
        }
        for (index, expected) in [(0, 3), (2, 1), (1, 1), (3, 0)] {
            heap.insert(BASE + index * MIB, MIB);
            assert_eq!(widest(&heap), Some(expected));
        }
    }

    #[test]
    fn growth_needs_a_whole_step_on_the_poorest_rank() {
        let heap = heap(Some(4 * MIB));
        assert!(heap.admit(8, 1, &[4 * MIB, 4 * MIB]).is_ok());
        let refusal = heap.admit(8, 1, &[9 * MIB, 3 * MIB]).unwrap_err();
        assert_eq!(refusal.culprit(), Some(1));
    }

    #[test]
    fn a_freed_block_is_reused_on_a_full_gpu() {
        let mut heap = heap(Some(4 * MIB));
        heap.remove_agreed(&[&[MIB as i64]]);
        assert!(heap.admit(MIB, 1, &[0]).is_ok());
        assert!(heap.admit(MIB + 1, 1, &[0]).is_err());
    }
}
