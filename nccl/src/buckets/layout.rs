//! Where each tensor lies, and how the ranks know that they mean the same bucket.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Weak};

use gpucomm_bootstrap::backend::{Memory, fingerprint};
use parking_lot::Mutex;

/// Tensors start at multiples of this many bytes, which lets kernels use wide loads.
const ALIGNMENT: usize = 16;

#[derive(Debug)]
pub(super) struct Layout {
    /// Each tensor's elements.
    pub tensors: Vec<Range<usize>>,
    /// Each bucket's tensors.
    pub buckets: Vec<Range<usize>>,
    /// A fingerprint of the lengths, and the least number that no other live layout of those has. So
    /// a step that makes its buckets anew still repeats.
    identity: Arc<(u64, u32)>,
}

impl Layout {
    /// Joins the `live` layouts of a communicator, unless the total overflows.
    pub fn new(
        lengths: &[usize],
        element: usize,
        bucket_bytes: usize,
        live: &Mutex<Vec<Weak<(u64, u32)>>>,
    ) -> Option<Self> {
        let [mut tensors, mut buckets]: [Vec<Range<usize>>; 2] = Default::default();
        for (index, &len) in lengths.iter().enumerate() {
            let start = tensors
                .last()
                .map_or(0, |last| last.end)
                .checked_next_multiple_of(ALIGNMENT / element)?;
            let end = start.checked_add(len)?;
            isize::try_from(end.checked_mul(element)?).ok()?;
            match buckets.last_mut() {
                Some(open) if (end - tensors[open.start].start) * element <= bucket_bytes => {
                    open.end += 1
                }
                _ => buckets.push(index..index + 1),
            }
            tensors.push(start..end);
        }
        let print = fingerprint(lengths.iter().map(|&len| len as u64));
        let mut live = live.lock();
        live.retain(|other| other.strong_count() > 0);
        let taken = BTreeSet::from_iter(live.iter().filter_map(Weak::upgrade));
        let identity = Arc::new(
            (0..)
                .map(|set| (print, set))
                .find(|it| !taken.contains(it))?,
        );
        live.push(Arc::downgrade(&identity));
        Some(Self {
            tensors,
            buckets,
            identity,
        })
    }

    pub fn identify(&self, bucket: usize) -> Memory {
        let ((layout, set), index) = (*self.identity, bucket as u32);
        Memory::Bucket { index, set, layout }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensors_are_aligned_and_buckets_close_at_their_size() {
        let layout = Layout::new(&[3, 4, 0, 100, 1], 4, 32, &Mutex::default()).unwrap();
        assert_eq!(layout.tensors, [0..3, 4..8, 8..8, 8..108, 108..109]);
        assert_eq!(layout.buckets, [0..3, 3..4, 4..5]);
    }

    #[test]
    fn lengths_that_overflow_are_refused() {
        assert!(Layout::new(&[usize::MAX, 1], 1, 32, &Mutex::default()).is_none());
        assert!(Layout::new(&[usize::MAX / 2], 4, 32, &Mutex::default()).is_none());
    }

    #[test]
    fn live_layouts_differ_and_a_dropped_one_comes_back() {
        let live = Mutex::default();
        let new = || Layout::new(&[2], 4, 32, &live).unwrap();
        let (first, second) = (new(), new());
        let identity = first.identify(0);
        assert_ne!(identity, second.identify(0));
        drop(first);
        assert_eq!(new().identify(0), identity);
    }
}
