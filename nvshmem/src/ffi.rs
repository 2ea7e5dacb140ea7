//! Streams and addresses as NVSHMEM takes them.

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUdeviceptr;
use nvshmem_sys::cudaStream_t;

use crate::Result;

/// A stream as NVSHMEM takes it. The runtime's and the driver's handles are the same thing.
#[inline]
pub(crate) fn raw(stream: &CudaStream) -> cudaStream_t {
    stream.cu_stream().cast()
}

/// A device address as NVSHMEM takes it. The host never dereferences it.
#[inline]
pub(crate) fn pointer<T>(address: CUdeviceptr) -> *mut T {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

/// A graph could be replayed after the heap is gone.
#[inline]
pub(crate) fn refuse_capture(stream: &CudaStream) -> Result<()> {
    // SAFETY: the stream is borrowed.
    Ok(unsafe { gpucomm_buffer::stream::refuse_capture(stream.cu_stream()) }?)
}
