//! The record of the symmetric heap. Apart from the retired marks, it is the same on every PE.
//!
//! When NVSHMEM cannot serve an allocation it exits or unmaps the whole heap, so the record must
//! tell beforehand. Where it cannot know, it assumes the worst.

use std::collections::BTreeMap;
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

#[derive(Debug)]
struct Block {
    end: u64,
    is_retired: bool,
}

#[derive(Debug)]
pub(crate) struct Heap {
    capacity: Capacity,
    blocks: BTreeMap<u64, Block>,
    /// The addresses that have been handed out at some time, and so are backed by memory.
    backed: Range<u64>,
}

impl Heap {
    /// A record whose first block will start at `origin`.
    pub fn new(capacity: Capacity, origin: u64) -> Self {
        Self {
            capacity,
            blocks: BTreeMap::new(),
            backed: origin..origin,
        }
    }

    pub fn insert(&mut self, start: u64, bytes: u64) {
        let end = start + bytes.next_multiple_of(MIN_ALIGN);
        self.blocks.insert(
            start,
            Block {
                end,
                is_retired: false,
            },
        );
        self.backed = self.backed.start.min(start)..self.backed.end.max(end);
    }

    /// Notes that this PE has dropped the block at `start`.
    pub fn retire(&mut self, start: u64) {
        if let Some(block) = self.blocks.get_mut(&start) {
            block.is_retired = true;
        }
    }

    /// One bit for each block, set if this PE has retired it.
    pub fn retired(&self) -> Vec<u64> {
        let mut words = vec![0; self.blocks.len().div_ceil(64)];
        for (index, block) in self.blocks.values().enumerate() {
            words[index / 64] |= u64::from(block.is_retired) << (index % 64);
        }
        words
    }

    /// Removes the blocks that every one of `retired` marks, and returns their addresses.
    pub fn remove_agreed(&mut self, retired: &[&[u64]]) -> Vec<u64> {
        let is_agreed = |index: usize| {
            retired.iter().all(|pe| {
                pe.get(index / 64)
                    .is_some_and(|word| word >> (index % 64) & 1 == 1)
            })
        };
        let blocks = self.blocks.keys().enumerate();
        let agreed: Vec<u64> = blocks
            .filter(|&(i, _)| is_agreed(i))
            .map(|(_, &at)| at)
            .collect();
        for start in &agreed {
            self.blocks.remove(start);
        }
        agreed
    }

    pub fn contains(&self, range: &Range<u64>) -> bool {
        let block = self.blocks.range(..=range.start).next_back();
        block.is_some_and(|(_, block)| range.end <= block.end)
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
        let used: u64 = self
            .blocks
            .iter()
            .map(|(start, block)| block.end - start)
            .sum();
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
        let ends = self.blocks.values().map(|block| block.end);
        let gap_starts = [self.backed.start].into_iter().chain(ends);
        let gap_ends = self.blocks.keys().copied().chain([end]);
        gap_starts
            .zip(gap_ends)
            .any(|(from, to)| to.saturating_sub(from) >= needed)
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
        assert_eq!(first.retired(), [0b01]);
    }

    #[test]
    fn the_limit_counts_alignment_and_fragmentation() {
        let mut heap = heap(None);
        heap.remove_agreed(&[&[0b010]]);
        assert!(heap.admit(5 * MIB, 1, &[0]).is_ok());
        for (bytes, align) in [(5 * MIB + 1, 1), (5 * MIB, 4096), (u64::MAX, 2 * MIB)] {
            let refusal = heap.admit(bytes, align, &[0]);
            assert!(matches!(refusal, Err(Error::HeapFull { used, .. }) if used == 2 * MIB));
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
        heap.remove_agreed(&[&[0b010]]);
        assert!(heap.admit(MIB, 1, &[0]).is_ok());
        assert!(heap.admit(MIB + 1, 1, &[0]).is_err());
    }
}
