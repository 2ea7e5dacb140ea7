//! Freeing another allocator's memory once its stream has finished with it.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::CudaStream;
use parking_lot::Mutex;

use crate::stream::{Marker, on_any_thread};

/// How long a drop waits. The stream may be waiting for a rank that waits for this one.
const PATIENCE: Duration = Duration::from_millis(500);

/// The same while an earlier drop is still put off, or their waits would add up.
const SHORT_PATIENCE: Duration = Duration::from_millis(2);

type Owner = Box<dyn Any + Send + Sync>;

/// The owners whose streams were still busy when their drop stopped waiting.
static PUT_OFF: Mutex<Vec<(Marker, Owner)>> = Mutex::new(Vec::new());

/// Frees the memory whose drop was put off, if its stream has finished by now. An allocator calls
/// this first. Returns whether any is left.
#[doc(hidden)]
pub fn sweep() -> bool {
    let mut owners = PUT_OFF.lock();
    let is_due = |(marker, _): &mut (Marker, Owner)| marker.is_reached() == Ok(true);
    let due: Vec<_> = owners.extract_if(.., is_due).collect();
    let is_any_left = !owners.is_empty();
    // An owner may hold another, whose drop takes the lock.
    drop(owners);
    drop(due);
    is_any_left
}

/// Drops `owner` once `stream` has finished its work.
pub(crate) struct AfterStream {
    stream: Arc<CudaStream>,
    /// Leaked on any other path, such as a panic in the drop of an earlier owner.
    owner: ManuallyDrop<Option<Owner>>,
}

impl AfterStream {
    pub(crate) fn new(stream: &Arc<CudaStream>, owner: impl Any + Send + Sync) -> Self {
        sweep();
        Self {
            stream: stream.clone(),
            owner: ManuallyDrop::new(Some(Box::new(owner))),
        }
    }
}

impl Drop for AfterStream {
    fn drop(&mut self) {
        let marked = Marker::new(self.stream.context()).and_then(|mut marker| {
            // SAFETY: the stream is live, and this is its context.
            unsafe { marker.set(on_any_thread(self.stream.cu_stream())) }.map(|()| marker)
        });
        let marker = match marked {
            Ok(marker) => marker,
            Err(error) => {
                tracing::warn!(%error, "leaking device memory that may still be in use");
                return;
            }
        };
        let deadline = Instant::now() + if sweep() { SHORT_PATIENCE } else { PATIENCE };
        while marker.is_reached() != Ok(true) {
            if Instant::now() >= deadline {
                return PUT_OFF
                    .lock()
                    .extend(self.owner.take().map(|owner| (marker, owner)));
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        drop(self.owner.take());
    }
}
