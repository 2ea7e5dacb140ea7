//! Where each tensor lies, and how the ranks know that they mean the same bucket.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Weak};

use gpucomm_bootstrap::backend::{Memory, fingerprint};
use gpucomm_buffer::DataType;
use parking_lot::Mutex;

/// In memory of our own, tensors start at multiples of this many bytes, which allows wide loads.
pub(super) const ALIGNMENT: usize = 16;

/// A tensor, or a bucket of them.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Extent {
    pub bytes: Range<usize>,
    pub data_type: DataType,
}

impl Extent {
    pub fn len(&self) -> usize {
        self.bytes.len() / self.data_type.size()
    }
}

#[derive(Debug)]
pub(super) struct Layout {
    pub tensors: Vec<Extent>,
    /// In the order in which they start, each with the number of leading tensors that must be ready.
    pub buckets: Vec<(Extent, usize)>,
    pub bytes: usize,
    /// A fingerprint of the tensors, and the least number that no other live layout of those has. So
    /// a step that makes its buckets anew still repeats.
    identity: Arc<(u64, u32)>,
}

impl Layout {
    /// Joins the `live` layouts of a communicator, unless the total overflows.
    pub fn new(
        tensors: impl Iterator<Item = (DataType, usize)>,
        alignment: usize,
        bucket_bytes: usize,
        live: &Mutex<Vec<Weak<(u64, u32)>>>,
    ) -> Option<Self> {
        let after = |end: usize, bytes: usize| {
            let start = end.checked_next_multiple_of(alignment)?;
            let end = start
                .checked_add(bytes)
                .filter(|&end| end <= isize::MAX as usize)?;
            Some(start..end)
        };
        // Each type fills buckets of its own. At first every bucket starts at 0.
        let (mut buckets, mut places): (Vec<(Extent, usize)>, _) = (Vec::new(), Vec::new());
        for (index, (data_type, len)) in tensors.enumerate() {
            let size = len.checked_mul(data_type.size())?;
            let open = buckets.iter().rposition(|it| it.0.data_type == data_type);
            let joined = open.and_then(|at| Some((at, after(buckets[at].0.bytes.end, size)?)));
            let (at, bytes) = match joined.filter(|(_, bytes)| bytes.end <= bucket_bytes) {
                Some(joined) => joined,
                None => (buckets.len(), after(0, size)?),
            };
            let bucket = (
                Extent {
                    bytes: 0..bytes.end,
                    data_type,
                },
                index + 1,
            );
            match buckets.get_mut(at) {
                Some(open) => *open = bucket,
                None => buckets.push(bucket),
            }
            places.push((at, Extent { bytes, data_type }));
        }
        let mut total = 0;
        for (bucket, _) in &mut buckets {
            bucket.bytes = after(total, bucket.bytes.end)?;
            total = bucket.bytes.end;
        }
        let tensors = Vec::from_iter(places.into_iter().map(|(at, mut tensor)| {
            let start = buckets[at].0.bytes.start;
            tensor.bytes = start + tensor.bytes.start..start + tensor.bytes.end;
            tensor
        }));
        buckets.sort_by_key(|&(_, due)| due);

        let words = |it: &Extent| [it.bytes.start, it.bytes.end, it.data_type as usize];
        let print = fingerprint(tensors.iter().flat_map(words).map(|word| word as u64));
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
            bytes: total,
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
    use DataType::{F16, F32, U8};

    use super::*;

    fn layout(tensors: &[(DataType, usize)], alignment: usize) -> Option<Layout> {
        Layout::new(tensors.iter().copied(), alignment, 32, &Mutex::default())
    }

    type Bytes = Range<usize>;

    fn ranges(layout: &Layout) -> (Vec<Bytes>, Vec<(Bytes, usize)>) {
        let tensors = layout.tensors.iter().map(|it| it.bytes.clone());
        let buckets = layout.buckets.iter().map(|it| (it.0.bytes.clone(), it.1));
        (tensors.collect(), buckets.collect())
    }

    #[test]
    fn tensors_are_aligned_and_buckets_close_at_their_size() {
        let (tensors, buckets) =
            ranges(&layout(&[3, 4, 0, 100, 1].map(|it| (F32, it)), 16).unwrap());
        assert_eq!(tensors, [0..12, 16..32, 32..32, 32..432, 432..436]);
        assert_eq!(buckets, [(0..32, 3), (32..432, 4), (432..436, 5)]);
    }

    #[test]
    fn without_alignment_tensors_lie_back_to_back() {
        let (tensors, _) = ranges(&layout(&[3, 4, 3, 1].map(|it| (F32, it)), 1).unwrap());
        assert_eq!(tensors, [0..12, 12..28, 28..40, 40..44]);
    }

    #[test]
    fn types_that_take_turns_still_share_buckets_which_start_once_they_are_full() {
        let (tensors, buckets) =
            ranges(&layout(&[(F32, 1), (F16, 1), (F16, 2), (F32, 2)], 16).unwrap());
        assert_eq!(tensors, [0..4, 32..34, 48..52, 16..24]);
        assert_eq!(buckets, [(32..52, 3), (0..24, 4)]);
    }

    #[test]
    fn lengths_that_overflow_are_refused() {
        assert!(layout(&[(U8, usize::MAX / 2), (U8, 1)], 16).is_none());
        assert!(layout(&[(F32, usize::MAX / 2)], 16).is_none());
    }

    #[test]
    fn live_layouts_differ_and_a_dropped_one_comes_back() {
        let live = Mutex::default();
        let new = || Layout::new([(F32, 2)].into_iter(), 16, 32, &live).unwrap();
        let (first, second) = (new(), new());
        let identity = first.identify(0);
        assert_ne!(identity, second.identify(0));
        drop(first);
        assert_eq!(new().identify(0), identity);
    }
}
