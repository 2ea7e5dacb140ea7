//! A module in the driver.

use std::ffi::CStr;
use std::ptr::{null, null_mut};
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUmodule, CUresult};
use cudarc::driver::{CudaContext, DriverError, result};
use parking_lot::Mutex;

use crate::code::DeviceCode;
use crate::driver::DRIVER;
use crate::error::{Error, Result};
use crate::names::Entry;

/// Device code that is loaded into a context. Dropping this does not unload it.
#[derive(Clone, Debug)]
pub struct Image {
    /// For messages.
    pub name: &'static str,
    /// The driver's handle.
    pub handle: CUmodule,
    /// Where it is loaded.
    pub context: Arc<CudaContext>,
    /// What the build recorded of NCCL's headers, if it was built for NCCL.
    pub nccl: Option<Arc<[u8]>>,
    /// The number of that release, once the loaded NCCL is known to serve it.
    pub served_nccl: OnceLock<u32>,
}

// SAFETY: the driver lets any thread use a module once its context is current.
unsafe impl Send for Image {}
// SAFETY: as above, and its functions are thread-safe.
unsafe impl Sync for Image {}

/// Modules whose last handle has gone, and whose kernels may still run.
static RETIRED: Mutex<Vec<Image>> = Mutex::new(Vec::new());

impl Image {
    /// `context` is current.
    pub(crate) fn load(context: &Arc<CudaContext>, code: DeviceCode<'_>) -> Result<Self> {
        let DeviceCode { name, image } = code;
        // The driver needs the image aligned, which `include_bytes!` does not promise.
        let mut aligned = vec![0u64; image.len().div_ceil(8)];
        // SAFETY: `aligned` has room for the copy, which the maker of `code` vouches for.
        let loaded = unsafe {
            let start = aligned.as_mut_ptr().cast::<u8>();
            start.copy_from(image.as_ptr(), image.len());
            result::module::load_data(start.cast())
        };
        let problem = match loaded {
            Err(DriverError(CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU)) => {
                let (major, minor) = context.compute_capability()?;
                format!("it has no code for this GPU; build it for architecture {major}{minor}")
            }
            Err(DriverError(CUresult::CUDA_ERROR_NOT_SUPPORTED)) => {
                "this driver cannot run it. The simulator runs no kernels; use a real GPU".into()
            }
            handle => {
                return Ok(Self {
                    name,
                    handle: handle?,
                    context: context.clone(),
                    nccl: None,
                    served_nccl: OnceLock::new(),
                });
            }
        };
        Err(Error::Code(name, problem).into())
    }

    /// The bytes of a variable, if it has one of that name. The context is current and idle.
    pub fn variable(&self, name: &CStr) -> Result<Option<Vec<u8>>, DriverError> {
        let (mut address, mut len) = (0, 0);
        // SAFETY: the module is loaded, and the copy has the variable's length.
        unsafe {
            match sys::cuModuleGetGlobal_v2(&mut address, &mut len, self.handle, name.as_ptr()) {
                CUresult::CUDA_ERROR_NOT_FOUND => return Ok(None),
                found => found.result()?,
            }
            let mut bytes = vec![0u8; len];
            result::memcpy_dtoh_sync(&mut bytes, address)?;
            Ok(Some(bytes))
        }
    }

    /// The release of NVSHMEM's device library, if that is linked in. As for [`Image::variable`].
    pub fn nvshmem_release(&self) -> Result<Option<[u32; 3]>, DriverError> {
        let bytes = self.variable(c"nvshmemi_device_lib_version_d")?;
        Ok(bytes.and_then(|bytes| {
            let parts: [[u8; 4]; 3] = *bytes.as_chunks().0.first_chunk()?;
            Some(parts.map(u32::from_ne_bytes))
        }))
    }

    /// Its kernels, if the driver can list them. The context is current.
    pub(crate) fn entries(&self) -> Result<Option<Vec<Entry>>, DriverError> {
        let (Some(count), Some(list), Some(name)) =
            (DRIVER.function_count, DRIVER.functions, DRIVER.name)
        else {
            return Ok(None);
        };
        let mut len = 0;
        // SAFETY: the module is loaded, and `len` is writable.
        unsafe { count(&mut len, self.handle) }.result()?;
        let mut functions = vec![null_mut(); len as usize];
        if len > 0 {
            // SAFETY: there is room for `len` functions.
            unsafe { list(functions.as_mut_ptr(), len, self.handle) }.result()?;
        }
        let entry = |function| {
            let mut symbol = null();
            // SAFETY: the function is the module's, which keeps its terminated name.
            let symbol = unsafe {
                name(&mut symbol, function).result()?;
                CStr::from_ptr(symbol)
            };
            Ok(Entry::new(symbol.to_string_lossy().into_owned()))
        };
        let entries: Result<_, DriverError> = functions.into_iter().map(entry).collect();
        entries.map(Some)
    }

    /// Leaves the unloading to the next load, since it may have to wait for all that is running.
    pub(crate) fn retire(&self) {
        RETIRED.lock().push(self.clone());
    }

    /// Runs `drain`, which waits for all work in `context` and leaves it current. Then unloads the
    /// modules that were retired before.
    pub(crate) fn unload_retired<E>(
        context: &CudaContext,
        drain: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let due = Vec::from_iter(RETIRED.lock().extract_if(.., |it| *it.context == *context));
        drain().inspect_err(|_| RETIRED.lock().extend_from_slice(&due))?;
        for image in due {
            // SAFETY: it has no handle, and its kernels have run. A failure only leaks it.
            let _ = unsafe { result::module::unload(image.handle) };
        }
        Ok(())
    }
}
