//! The memory that a communicator has registered with NCCL.

use std::ffi::c_void;
use std::sync::Arc;

use gpucomm_buffer::Region;
use nccl_sys::ncclWindow_t;

/// Memory that NCCL knows of. It stays allocated until NCCL has let go of it.
pub(crate) struct Registered {
    pub(crate) entry: Entry,
    pub(crate) region: Region,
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

impl Registered {
    pub(crate) fn is_retired(&self) -> bool {
        Arc::strong_count(&self.user) == 1
    }
}
