//! One pass over a data loader.

use burn::data::dataloader::{DataLoaderIterator, Progress};
use burn::train::Interrupter;

pub(super) struct Batch<I> {
    pub(super) input: I,
    /// The number of items in it, which is at least 1.
    pub(super) items: usize,
    pub(super) progress: Progress,
}

/// A rank's batches. It may be asked for more after the last, while other ranks still have some.
pub(super) struct Batches<'a, I> {
    iterator: Option<Box<dyn DataLoaderIterator<I> + 'a>>,
    items_so_far: usize,
}

impl<'a, I> Batches<'a, I> {
    pub(super) fn new(iterator: Option<Box<dyn DataLoaderIterator<I> + 'a>>) -> Self {
        Self {
            iterator,
            items_so_far: 0,
        }
    }

    /// An error of the data set goes to `interrupter`, and ends the batches.
    pub(super) fn next(&mut self, interrupter: &Interrupter) -> Option<Batch<I>> {
        let mut iterator = self.iterator.take()?;
        let input = (iterator.next()?)
            .map_err(|error| interrupter.fail(error))
            .ok()?;
        // A batch has any type, so only the progress tells its size.
        let progress = iterator.progress();
        let items = progress.items_processed.saturating_sub(self.items_so_far);
        self.items_so_far = progress.items_processed;
        self.iterator = Some(iterator);
        Some(Batch {
            input,
            items: items.max(1),
            progress,
        })
    }
}
