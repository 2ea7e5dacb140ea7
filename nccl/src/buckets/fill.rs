//! Whether a tensor has been filled in this round, or still holds the sum of the last.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use gpucomm_buffer::Watch;

/// What is known of how the program fills one tensor.
#[derive(Debug, Default)]
pub(super) struct Fill {
    /// Shared with the tensor's views.
    pub watch: Arc<Watch>,
    /// Whether it holds what has been accumulated in this round.
    pub has_sum: bool,
    /// Whether it lies in the caller's memory, which is as good as a view.
    pub is_callers: bool,
    /// Whether the program shows each time that it fills the tensor. It may instead have taken the
    /// address once, as for a graph.
    is_shown: bool,
}

pub(super) enum Contents {
    /// This round's values, or else nothing tells.
    Fresh,
    /// The last sum, which nobody can have written over.
    Unused,
    /// The last sum, unless the program has written through an address that it kept.
    Doubtful,
}

impl Fill {
    pub fn is_ready(&self) -> bool {
        self.watch.is_reducing.load(Relaxed)
    }

    pub fn contents(&self) -> Contents {
        let has_view = self.is_callers || Arc::strong_count(&self.watch) > 1;
        match (
            self.is_ready() || self.has_sum || self.watch.written.load(Relaxed),
            has_view,
            self.is_shown,
        ) {
            (false, false, _) => Contents::Unused,
            (false, true, true) => Contents::Doubtful,
            _ => Contents::Fresh,
        }
    }

    pub fn end_round(&mut self, is_first: bool) {
        let was_written = self.watch.written.swap(false, Relaxed);
        self.is_shown |= std::mem::take(&mut self.has_sum);
        self.is_shown |= self.watch.is_reducing.swap(false, Relaxed) || was_written && !is_first;
    }
}
