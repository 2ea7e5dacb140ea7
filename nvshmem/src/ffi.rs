//! Streams and addresses as NVSHMEM takes them.

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUdeviceptr;
use nvshmem_sys::cudaStream_t;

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
