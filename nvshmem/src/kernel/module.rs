//! Device code that calls NVSHMEM.

use std::ffi::c_int;
use std::fmt;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUmodule, CUresult};
use cudarc::driver::{DriverError, result};
use gpucomm_locate::Version;

use crate::error::check;
use crate::runtime::Release;
use crate::{Error, Result, World};

/// Embeds the [`DeviceCode`] that `gpucomm_build::Kernel` compiled from the `.cu` file of this
/// name.
#[macro_export]
macro_rules! include_device_code {
    ($name:literal) => {{
        const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".fatbin"));
        // SAFETY: the build script wrote this file, which is nvcc's output or empty.
        unsafe { $crate::DeviceCode::new($name, IMAGE) }
    }};
}

/// Compiled kernels, device-linked with NVSHMEM. [`include_device_code!`] makes one.
#[derive(Clone, Copy)]
pub struct DeviceCode<'a> {
    name: &'static str,
    image: &'a [u8],
}

impl<'a> DeviceCode<'a> {
    /// Wraps device code from another source, such as NVRTC. `name` is for messages.
    ///
    /// # Safety
    ///
    /// `image` is empty, or a whole cubin or fatbin: the driver trusts the sizes inside it.
    pub const unsafe fn new(name: &'static str, image: &'a [u8]) -> Self {
        Self { name, image }
    }

    /// Whether there is no code, because the program was built without nvcc or NVSHMEM.
    pub const fn is_empty(&self) -> bool {
        self.image.is_empty()
    }
}

impl fmt::Debug for DeviceCode<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceCode({}, {} bytes)", self.name, self.image.len())
    }
}

/// Device code that is loaded, and registered with NVSHMEM.
///
/// Clones and [`Kernel`](crate::Kernel)s share it. Dropping the last unloads it once the GPU is idle. If that takes
/// over 1.5 s, the world's next allocation or its end does so.
#[derive(Clone, Debug)]
pub struct Module(pub(crate) Arc<Loaded>);

#[derive(Debug)]
pub(crate) struct Loaded {
    pub name: &'static str,
    pub handle: CUmodule,
    is_registered: bool,
    pub world: World,
}

// SAFETY: the driver lets any thread use a module once its context is current.
unsafe impl Send for Loaded {}
// SAFETY: as above, and its functions are thread-safe.
unsafe impl Sync for Loaded {}

impl Module {
    /// Loads `code`, checks that the host library can serve it, and registers it.
    ///
    /// Local and blocking: it waits for all work on the GPU.
    ///
    /// # Errors
    ///
    /// Returns [`Error::DeviceCode`] if the code was not compiled, has nothing for this GPU's
    /// architecture, or is not linked with NVSHMEM. Returns [`Error::Library`] if it was linked
    /// with another major version of NVSHMEM than the host library, or with a newer minor one. See
    /// also the [common errors](World#common-errors).
    ///
    /// # Examples
    ///
    /// Here `code` is what [`include_device_code!`] gives:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World, code: nvshmem::DeviceCode) -> nvshmem::Result<()> {
    /// let module = nvshmem::Module::load(&world, code)?;
    /// let (dispatch, combine) = (module.kernel("dispatch")?, module.kernel("combine")?);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmemx_cumodule_init", alias = "nvshmemx_cumodule_finalize")]
    pub fn load(world: &World, code: DeviceCode<'_>) -> Result<Self> {
        let (runtime, name) = (&world.runtime, code.name);
        if code.is_empty() {
            let problem = "it was not compiled; install nvcc and NVSHMEM, then build again";
            return Err(refusal(name, problem));
        }
        runtime.bind()?;
        runtime.drain(&runtime.world().channel)?;
        let _guard = runtime
            .world()
            .channel
            .uninterruptible("nvshmemx_cumodule_init");

        // The driver needs the image aligned, which `include_bytes!` does not promise.
        let mut image = vec![0u64; code.image.len().div_ceil(8)];
        // SAFETY: `image` has room for the copy, which the maker of `code` vouches for.
        let handle = unsafe {
            image
                .as_mut_ptr()
                .cast::<u8>()
                .copy_from(code.image.as_ptr(), code.image.len());
            result::module::load_data(image.as_ptr().cast())
        };
        let handle = match handle {
            Err(DriverError(CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU)) => {
                let (major, minor) = runtime.context.compute_capability()?;
                let problem = format!(
                    "it has no code for this GPU; build it for architecture {major}{minor}"
                );
                return Err(refusal(name, problem));
            }
            handle => handle?,
        };
        let mut loaded = Loaded {
            name,
            handle,
            is_registered: false,
            world: world.clone(),
        };
        gpucomm_locate::check_device_code(loaded.device_version()?, world.version())?;

        let calls = runtime.calls.lock();
        // SAFETY: the module is loaded in the current context, and holds NVSHMEM's device state.
        let status = unsafe { runtime.library.nvshmemx_cumodule_init()?(handle.cast()) };
        drop(calls);
        check("nvshmemx_cumodule_init", status)?;
        loaded.is_registered = true;
        runtime.world().channel.expect_signals();
        Ok(Self(Arc::new(loaded)))
    }
}

impl Loaded {
    /// The release of the device library that was linked in, as the module itself records it.
    fn device_version(&self) -> Result<Version> {
        let mut version: [c_int; 3] = [0; 3];
        let (mut address, mut bytes) = (0, 0);
        let symbol = c"nvshmemi_device_lib_version_d".as_ptr();
        // SAFETY: the module is loaded, and the copy stays within the variable.
        unsafe {
            let found = sys::cuModuleGetGlobal_v2(&mut address, &mut bytes, self.handle, symbol);
            if found == CUresult::CUDA_ERROR_NOT_FOUND
                || found.result().map(|()| bytes)? < size_of_val(&version)
            {
                let problem =
                    "it is not linked with NVSHMEM; call NVSHMEM in it, or load it with cudarc";
                return Err(refusal(self.name, problem));
            }
            result::memcpy_dtoh_sync(&mut version, address)?;
        }
        let [major, minor, patch] = version.map(|part| part as u32);
        Ok(Version::new(major, minor, patch))
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        self.world.runtime.release(Release::Module {
            handle: self.handle,
            is_registered: self.is_registered,
        });
    }
}

pub(super) fn refusal(name: &'static str, problem: impl Into<String>) -> Error {
    Error::DeviceCode {
        name,
        problem: problem.into(),
    }
}
