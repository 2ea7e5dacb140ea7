//! What the views of a bucket's tensor share with the bucket.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::Error;

/// Lets a bucket see the writes through a tensor's views, and keep them out while it reduces.
#[derive(Debug, Default)]
pub struct Watch {
    /// Is set whenever a view is borrowed for writing.
    pub written: AtomicBool,
    /// Whether the tensor holds neither the rank's own values for certain, nor the result yet.
    pub is_reducing: AtomicBool,
}

impl Watch {
    /// Admits one use of a view.
    #[inline]
    pub fn admit(&self, writes: bool) -> Result<(), Error> {
        if self.is_reducing.load(Relaxed) {
            return Err(Error::Reducing);
        }
        if writes {
            self.written.store(true, Relaxed);
        }
        Ok(())
    }
}
