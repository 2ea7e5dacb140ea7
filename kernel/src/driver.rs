//! The driver's calls and types that cudarc has only if it is built for certain releases of CUDA.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

use cudarc::driver::LaunchConfig;
use cudarc::driver::sys::{CUdevice, CUfunction, CUmodule, CUresult, CUstream};
use gpucomm_bootstrap::backend::driver_function;

/// `CUlaunchConfig`.
#[repr(C)]
pub(crate) struct Config {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: CUstream,
    pub attributes: *const Attribute,
    pub attribute_count: c_uint,
}

impl Config {
    /// It has no attributes yet.
    #[inline(always)]
    pub fn new(config: LaunchConfig, stream: CUstream) -> Self {
        Self {
            grid: config.grid_dim.into(),
            block: config.block_dim.into(),
            shared_bytes: config.shared_mem_bytes,
            stream,
            attributes: std::ptr::null(),
            attribute_count: 0,
        }
    }
}

/// `CUlaunchAttribute`, for the values that are made of integers.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(crate) struct Attribute {
    id: c_uint,
    padding: c_uint,
    value: [c_uint; 16],
}

impl Attribute {
    pub const COOPERATIVE: Self = Self::new(2, [1, 0, 0]);
    pub const PROGRAMMATIC: Self = Self::new(6, [1, 0, 0]);

    pub const fn cluster(blocks: [c_uint; 3]) -> Self {
        Self::new(4, blocks)
    }

    const fn new(id: c_uint, start: [c_uint; 3]) -> Self {
        let mut value = [0; 16];
        [value[0], value[1], value[2]] = start;
        let padding = 0;
        Self { id, padding, value }
    }
}

// Values of `CUfunction_attribute`.
pub(crate) const MAX_THREADS: c_int = 0;
pub(crate) const STATIC_SHARED_BYTES: c_int = 1;
pub(crate) const MAX_DYNAMIC_SHARED_BYTES: c_int = 8;
pub(crate) const REQUIRED_CLUSTER: [c_int; 3] = [11, 12, 13];
pub(crate) const ALLOWS_LARGE_CLUSTERS: c_int = 14;

/// A value of `CUdevice_attribute`.
pub(crate) const MPS_ENABLED: c_int = 133;

macro_rules! functions {
    ($($field:ident = $name:ident($($parameter:ty),*);)*) => {
        /// An old driver lacks some of them.
        pub(crate) struct Driver {
            $(pub $field: Option<unsafe extern "C" fn($($parameter),*) -> CUresult>,)*
        }

        pub(crate) static DRIVER: LazyLock<Driver> = LazyLock::new(|| Driver {
            // SAFETY: that is the function's type.
            $($field: unsafe { driver_function(stringify!($name)) },)*
        });
    };
}

functions! {
    device_attribute = cuDeviceGetAttribute(*mut c_int, c_int, CUdevice);
    attribute = cuFuncGetAttribute(*mut c_int, c_int, CUfunction);
    set_attribute = cuFuncSetAttribute(CUfunction, c_int, c_int);
    // From CUDA 11.8.
    launch = cuLaunchKernelEx(*const Config, CUfunction, *mut *mut c_void, *mut *mut c_void);
    max_clusters = cuOccupancyMaxActiveClusters(*mut c_int, CUfunction, *const Config);
    // From CUDA 12.4.
    function_count = cuModuleGetFunctionCount(*mut c_uint, CUmodule);
    functions = cuModuleEnumerateFunctions(*mut CUfunction, c_uint, CUmodule);
    name = cuFuncGetName(*mut *const c_char, CUfunction);
    parameter = cuFuncGetParamInfo(CUfunction, usize, *mut usize, *mut usize);
}
