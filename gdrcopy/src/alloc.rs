//! GPU memory that GDRCopy can pin.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUdeviceptr, CUpointer_attribute};
use cudarc::driver::{CudaContext, CudaStream, result};
use gdrcopy_sys::GPU_PAGE_SIZE;

use crate::{Element, Error, Result, Shared};

/// Allocates `len` zeroed elements that can be mapped, on GPU pages of their own.
///
/// cudarc's streams allocate from a pool whose memory cannot be pinned. This memory can be, and
/// works in cudarc's copies and launches just the same. `stream` becomes its home stream.
///
/// Blocks until `stream` has run the zeroing, because the CPU's accesses would not wait for it.
pub fn alloc<T: Element>(len: usize, stream: &Arc<CudaStream>) -> Result<Shared<T>> {
    if len == 0 {
        return Err(Error::Empty);
    }
    // CUDA promises no alignment to a page, so there is a spare one to align within.
    let bytes = len
        .checked_mul(size_of::<T>())
        .and_then(|bytes| bytes.checked_next_multiple_of(GPU_PAGE_SIZE))
        .and_then(|bytes| bytes.checked_add(GPU_PAGE_SIZE))
        .ok_or(Error::TooLarge { len })?;
    gpucomm_buffer::sweep();
    let allocation = Allocation::new(stream.context(), bytes)?;
    let start = allocation.ptr.next_multiple_of(GPU_PAGE_SIZE as u64);
    // SAFETY: the allocation has room for `len` elements from `start`, and is freed only on drop.
    let mut buffer = unsafe { Shared::from_raw(stream, start, len, allocation) };
    stream.memset_zeros(&mut buffer)?;
    stream.synchronize()?;
    Ok(buffer)
}

struct Allocation {
    context: Arc<CudaContext>,
    ptr: CUdeviceptr,
}

impl Allocation {
    fn new(context: &Arc<CudaContext>, bytes: usize) -> Result<Self> {
        context.bind_to_thread()?;
        // SAFETY: the memory is zeroed before anyone can read it.
        let ptr = unsafe { result::malloc_sync(bytes) }?;
        let this = Self {
            context: context.clone(),
            ptr,
        };
        // Without this, a blocking CUDA copy may return before a mapping can see its data.
        let (attribute, on) = (CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, 1_u32);
        // SAFETY: the attribute takes a 32-bit value, and `ptr` is a live allocation.
        unsafe { sys::cuPointerSetAttribute((&raw const on).cast(), attribute, ptr) }.result()?;
        Ok(this)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // `bind_to_thread` would fail on an error that cudarc has put aside.
        // SAFETY: the context is live. `Shared` drops this once, after all work on the memory.
        let freed = unsafe {
            result::ctx::set_current(self.context.cu_ctx())
                .and_then(|()| result::free_sync(self.ptr))
        };
        self.context.record_err(freed);
    }
}
