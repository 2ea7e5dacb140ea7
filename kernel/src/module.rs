//! Loaded device code, and its kernels.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction, CUstream};
use cudarc::driver::{DriverError, LaunchConfig};
use gpucomm_bootstrap::backend::forked;
use gpucomm_buffer::stream::bind;

use crate::backend::{Host, Owner};
use crate::code::DeviceCode;
use crate::driver::Config;
use crate::error::{Error, Result};
use crate::function::{Function, Mode};
use crate::image::Image;
use crate::names::{self, Entry};

/// Device code that is loaded.
///
/// Its clones, its [`Kernel`]s and the graphs that have captured them share it. After the last of
/// those, it is unloaded once the GPU is idle: at the next load, if not before.
pub struct Module<H>(Arc<Loaded>, PhantomData<fn(H)>);

/// A kernel of a [`Module`], which it keeps loaded.
pub struct Kernel<H> {
    pub(crate) function: Arc<Function>,
    pub(crate) module: Arc<Loaded>,
    host: PhantomData<fn(H)>,
}

pub(crate) struct Loaded {
    pub image: Image,
    pub owner: Option<Box<dyn Owner>>,
    /// An old driver cannot list them.
    entries: Option<Vec<Entry>>,
}

impl<H: Host> Module<H> {
    /// Loads `code` on the GPU of `host`, which is a world or a communicator. Code that calls NVSHMEM
    /// needs the world, and is registered with it.
    ///
    /// Local and blocking: it waits for all work on the GPU.
    ///
    /// # Errors
    ///
    /// Returns `Error::DeviceCode` if the code was not compiled, has nothing for this GPU's
    /// architecture, calls NVSHMEM while `host` is a communicator, or was built for an NCCL that the
    /// loaded one cannot stand in for. Returns `Error::Library` if it was linked with another major
    /// version of NVSHMEM than the host library, or with a newer minor one. It also has the common
    /// errors of `host`.
    #[doc(alias = "nvshmemx_cumodule_init", alias = "nvshmemx_cumodule_finalize")]
    pub fn load(host: &H, code: DeviceCode<'_>) -> Result<Self, H::Error> {
        if code.is_empty() {
            let problem = "it was not compiled; install nvcc and the library's headers, then \
                           build again";
            return Err(Box::new(Error::Code(code.name, problem.into())).into());
        }
        let (context, channel) = host.place();
        channel.check().map_err(Box::<Error>::from)?;
        Image::unload_retired(context, || host.drain())?;
        let _guard = channel.uninterruptible("loading device code");
        let mut loaded = Loaded::new(Image::load(context, code)?)?;
        loaded.owner = host.adopt(&loaded.image)?;
        Ok(Self(Arc::new(loaded), PhantomData))
    }

    /// The kernel that has this name in the source, such as `ring` or `dispatch<true, 7168>`.
    ///
    /// Namespaces, template arguments and parameters are needed only to tell kernels apart. The
    /// first search for a kernel may wait for the GPU's work, so find them all before you launch.
    ///
    /// # Errors
    ///
    /// Returns `Error::DeviceCode`, with a list of candidates, unless exactly one kernel fits.
    pub fn kernel(&self, name: &str) -> Result<Kernel<H>, H::Error> {
        Ok(Kernel {
            function: Arc::new(self.0.find(name)?),
            module: self.0.clone(),
            host: PhantomData,
        })
    }

    #[doc(hidden)]
    pub fn image(&self) -> &Image {
        &self.0.image
    }
}

impl<H: Host> Kernel<H> {
    /// The most blocks of this shape that can run at once, and so the largest grid of a cooperative or
    /// collective launch. Ranks that share a GPU under MPS each get their part of it.
    ///
    /// # Errors
    ///
    /// Fails if the kernel cannot have that many threads, or that much dynamic shared memory.
    #[doc(alias = "nvshmemx_collective_launch_query_gridsize")]
    pub fn max_blocks(&self, threads: u32, shared_mem_bytes: u32) -> Result<u32, H::Error> {
        Ok(self.most(threads, shared_mem_bytes, None)?)
    }

    /// As [`max_blocks`](Self::max_blocks), for a launch in [clusters](crate::Launch::cluster).
    ///
    /// # Errors
    ///
    /// Also fails if the GPU cannot run such clusters.
    pub fn max_blocks_in_clusters(
        &self,
        threads: u32,
        shared_mem_bytes: u32,
        cluster: (u32, u32, u32),
    ) -> Result<u32, H::Error> {
        Ok(self.most(threads, shared_mem_bytes, Some(cluster.into()))?)
    }

    fn most(&self, threads: u32, shared_bytes: u32, cluster: Option<[u32; 3]>) -> Result<u32> {
        self.module.bind()?;
        self.function.prepare(threads, shared_bytes, cluster)
    }

    /// Launches a row of `blocks`, for a caller that has checked and tracked all by itself.
    ///
    /// # Safety
    ///
    /// The context is current, `stream` is in it, and the arguments suit the kernel. `self` outlives it.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn launch_raw(
        &self,
        (blocks, threads): (u32, u32),
        is_programmatic: bool,
        stream: CUstream,
        arguments: &mut [*mut c_void],
    ) -> Result<(), DriverError> {
        let (grid_dim, block_dim) = ((blocks, 1, 1), (threads, 1, 1));
        let config = LaunchConfig {
            grid_dim,
            block_dim,
            shared_mem_bytes: 0,
        };
        let mode = Mode {
            is_programmatic,
            ..Mode::default()
        };
        // SAFETY: the caller's promises are the same.
        unsafe {
            self.function
                .launch(&mut Config::new(config, stream), &mode, arguments)
        }
    }

    /// The driver's handle, for setting attributes. It is valid while `self` exists.
    pub fn cu_function(&self) -> CUfunction {
        (self.module.owner.iter()).for_each(|owner| owner.expect_uncounted_work());
        self.function.handle
    }
}

impl Loaded {
    fn new(image: Image) -> Result<Self> {
        let (owner, entries) = (None, None);
        let mut loaded = Self {
            image,
            owner,
            entries,
        };
        loaded.entries = loaded.image.entries()?;
        loaded.image.nccl = (loaded.image.variable(c"gpucomm_nccl_layout_1")?).map(Arc::from);
        Ok(loaded)
    }

    fn find(&self, name: &str) -> Result<Function> {
        self.bind()?;
        let entry = match &self.entries {
            Some(entries) => names::find(entries, name),
            None => Ok(&Entry::new(name.into())),
        };
        let entry = entry.map_err(|problem| Error::Code(self.image.name, problem))?;
        Function::find(
            &self.image,
            entry,
            entry.title(self.entries.iter().flatten()),
        )
    }

    /// Makes the context current.
    #[inline(always)]
    pub fn bind(&self) -> Result<()> {
        if forked() {
            return Err(gpucomm_bootstrap::Error::Forked.into());
        }
        Ok(bind(&self.image.context)?)
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        if forked() {
            std::mem::forget(self.image.clone());
        } else if self.owner.is_none() {
            self.image.retire();
        }
    }
}

impl<H> Clone for Module<H> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<H> Clone for Kernel<H> {
    fn clone(&self) -> Self {
        Self {
            function: self.function.clone(),
            module: self.module.clone(),
            host: PhantomData,
        }
    }
}

impl<H> fmt::Debug for Module<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Module").field(&self.0.image.name).finish()
    }
}

impl<H> fmt::Debug for Kernel<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel")
            .field(&self.function.operation.name)
            .finish()
    }
}
