//! The static libraries that `gpucomm_build::Kernel` has made.
//!
//! Each has its own copy of NVSHMEM's device state, which stays that of PE 0 of 0 until the library
//! is initialized. So each adds itself here as the program starts, and a world initializes them all.

use std::ffi::{CStr, c_char, c_int};

use parking_lot::Mutex;

use crate::{Error, Result};

/// What the library's `init` returns if the NVSHMEM that it is linked to is not running.
const OTHER_COPY: c_int = -2;

struct StaticLibrary {
    name: &'static str,
    init: unsafe extern "C" fn() -> c_int,
    finalize: unsafe extern "C" fn(),
    is_running: bool,
}

static LIBRARIES: Mutex<Vec<StaticLibrary>> = Mutex::new(Vec::new());

/// # Safety
///
/// `name` is a terminated string that lives for good, and the functions are those of the shim.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpucomm_nvshmem_add_library_1(
    name: *const c_char,
    init: unsafe extern "C" fn() -> c_int,
    finalize: unsafe extern "C" fn(),
) {
    // SAFETY: the caller vouches for it.
    let name = unsafe { CStr::from_ptr(name) }.to_str().unwrap_or_default();
    LIBRARIES.lock().push(StaticLibrary {
        name,
        init,
        finalize,
        is_running: false,
    });
}

/// Returns whether there are any. It does not communicate.
///
/// # Safety
///
/// NVSHMEM is running, its context is current, and no other thread calls it.
pub(super) unsafe fn init_all() -> Result<bool> {
    let mut libraries = LIBRARIES.lock();
    for library in libraries.iter_mut() {
        // SAFETY: the caller's promises are what it needs.
        let problem = match unsafe { (library.init)() } {
            0 => {
                library.is_running = true;
                continue;
            }
            OTHER_COPY => {
                "it is linked to another copy of NVSHMEM than the one that NVSHMEM_HOME or \
                 NVSHMEM_LIB_DIR names; unset that, or put its folder in LD_LIBRARY_PATH"
            }
            _ => {
                "NVSHMEM cannot initialize it; build it for this GPU's architecture, and against \
                 the release of NVSHMEM that is loaded"
            }
        };
        let (name, problem) = (library.name, problem.into());
        return Err(Error::DeviceCode { name, problem });
    }
    Ok(!libraries.is_empty())
}

/// NVSHMEM counts its users, and stops only with the last.
///
/// # Safety
///
/// As for [`init_all`], and the GPU is idle.
pub(super) unsafe fn finalize_all() {
    for library in LIBRARIES.lock().iter_mut() {
        if std::mem::take(&mut library.is_running) {
            // SAFETY: it was initialized, and the caller vouches for the rest.
            unsafe { (library.finalize)() };
        }
    }
}
