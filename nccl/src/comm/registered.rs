//! The memory that a communicator has registered with NCCL.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Arc;

use gpucomm_buffer::Region;
use nccl_sys::{ncclComm_t, ncclResult_t, ncclWindow_t};
use parking_lot::Mutex;

/// How many entries, of all communicators, hold each allocation.
static ENTRIES: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// Memory that NCCL knows of. It stays allocated until NCCL has let go of it.
pub(crate) struct Registered {
    pub(crate) entry: Entry,
    pub(crate) region: Region,
    /// Whether it is a window that all ranks must use at the same offsets.
    pub(crate) is_symmetric: bool,
    /// Shared with the user's handle, for as long as that exists.
    pub(crate) user: Arc<()>,
}

#[derive(Clone, Copy)]
pub(crate) enum Entry {
    Buffer(*mut c_void),
    Window(ncclWindow_t),
}

// SAFETY: the pointers are only ever passed back to NCCL, under the communicator's lock.
unsafe impl Send for Entry {}
// SAFETY: as above.
unsafe impl Sync for Entry {}

/// An `ncclDevComm`, whose size depends on the release. It has a window inside, so it goes as those do.
pub(crate) struct RawDevice {
    pub(crate) words: Box<[u128]>,
    pub(crate) destroy: unsafe extern "C" fn(ncclComm_t, *const c_void) -> ncclResult_t,
}

impl Registered {
    pub(crate) fn new(entry: Entry, region: Region, user: &Arc<()>) -> Self {
        *ENTRIES.lock().entry(region.allocation().0).or_default() += 1;
        Self {
            entry,
            region,
            is_symmetric: false,
            user: user.clone(),
        }
    }

    pub(crate) fn is_retired(&self) -> bool {
        Arc::strong_count(&self.user) == 1
    }

    /// Whether no later operation can name the memory, because only such entries still hold it.
    pub(crate) fn is_unused(&self) -> bool {
        let (allocation, references) = self.region.allocation();
        self.is_retired() && ENTRIES.lock().get(&allocation) == Some(&references)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let (mut entries, (allocation, _)) = (ENTRIES.lock(), self.region.allocation());
        match entries.get_mut(&allocation) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = entries.remove(&allocation),
        }
    }
}
