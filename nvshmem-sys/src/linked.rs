//! Initialization through NVSHMEM's device archive, which the `link` feature links in.
//!
//! [`Library::init`](crate::Library::init) and [`Library::finalize`](crate::Library::finalize)
//! return these functions when the feature is on.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use crate::nvshmemx_init_attr_t;

unsafe extern "C" {
    fn gpucomm_nvshmem_init(flags: c_uint, attr: *mut c_void, mpi_comm: *mut c_void) -> c_int;
    pub(crate) fn gpucomm_nvshmem_init_status() -> c_int;
    fn gpucomm_nvshmem_finalize();
}

/// Calls `nvshmem_init` if `flags` is 0, and otherwise `nvshmemx_init_attr`. Collective. Where the
/// headers' code would end the process, this returns a status other than 0.
///
/// # Safety
///
/// `attr` is null, or valid and filled in for `flags`. No other NVSHMEM call runs at the same time.
#[doc(alias("nvshmem_init", "nvshmemx_init_attr"))]
pub unsafe extern "C" fn init(flags: c_uint, attr: *mut nvshmemx_init_attr_t) -> c_int {
    // SAFETY: the caller vouches for `attr`, and the shim lets no exception out.
    unsafe {
        let mpi_comm = attr.as_ref().map_or(ptr::null_mut(), |attr| attr.mpi_comm);
        gpucomm_nvshmem_init(flags, attr.cast(), mpi_comm)
    }
}

/// Calls `nvshmem_finalize`. Collective.
///
/// # Safety
///
/// [`init`] has succeeded, and symmetric memory is not used afterwards.
#[doc(alias = "nvshmem_finalize")]
pub unsafe extern "C" fn finalize() {
    // SAFETY: the caller vouches for the library's state.
    unsafe { gpucomm_nvshmem_finalize() }
}
