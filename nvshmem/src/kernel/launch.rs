//! Launching kernels that call NVSHMEM.

use std::ffi::{CString, c_void};
use std::sync::Arc;

use cudarc::driver::sys::{CUdevice_attribute, CUdeviceptr, CUfunction, CUresult};
use cudarc::driver::{CudaStream, DeviceRepr, DriverError, LaunchConfig, result};
use gpucomm_bootstrap::backend::Operation;
use gpucomm_buffer::{Buffer, BufferMut, Lease};

use super::module::refusal;
use crate::runtime::{Runtime, SIGNALS, Target};
use crate::{Error, Module, Result, Team};

/// A kernel of a [`Module`], which it keeps loaded.
#[derive(Clone, Debug)]
pub struct Kernel {
    name: &'static str,
    function: CUfunction,
    module: Module,
}

// SAFETY: the driver lets any thread use a function once its context is current.
unsafe impl Send for Kernel {}
// SAFETY: as above, and its functions are thread-safe.
unsafe impl Sync for Kernel {}

impl Module {
    /// The `extern "C" __global__` function called `name`.
    ///
    /// # Errors
    ///
    /// Returns [`Error::DeviceCode`] if the module has no such function. See also the
    /// [common errors](crate::World#common-errors).
    pub fn kernel(&self, name: &'static str) -> Result<Kernel> {
        self.0.world.runtime.bind()?;
        let missing = || {
            refusal(
                self.0.name,
                format!("it has no extern \"C\" kernel {name:?}"),
            )
        };
        let symbol = CString::new(name).map_err(|_| missing())?;
        // SAFETY: the module is loaded.
        match unsafe { result::module::get_function(self.0.handle, symbol) } {
            Err(DriverError(CUresult::CUDA_ERROR_NOT_FOUND)) => Err(missing()),
            function => Ok(Kernel {
                name,
                function: function?,
                module: self.clone(),
            }),
        }
    }
}

impl Kernel {
    /// Begins a launch on `stream`. Add the arguments in the kernel's order.
    ///
    /// # Examples
    ///
    /// For a kernel `average(const float *src, float *dst, size_t len, nvshmem_team_t team)`:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World, average: &nvshmem::Kernel) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let (len, team) = (4096usize, world.team());
    /// let src = world.alloc::<f32>(len)?;
    /// let mut dst = stream.alloc_zeros::<f32>(len)?;
    ///
    /// let launch = average.launch_builder(&stream);
    /// let launch = launch.buffer(&src).buffer_mut(&mut dst).value(&len).team(&team);
    /// # Ok(()) }
    /// ```
    pub fn launch_builder<'a>(&'a self, stream: &'a Arc<CudaStream>) -> Launch<'a> {
        let target = self.runtime().enter(stream);
        Launch {
            kernel: self,
            target: target.and_then(|it| it.keep(|| self.module.clone()).map(|()| it)),
            arguments: Vec::new(),
        }
    }

    /// The most blocks of this shape that the GPU can run at once, and so the largest grid for
    /// [`Launch::launch_collective`].
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](crate::World#common-errors).
    ///
    /// # Examples
    ///
    /// Size the grid of a kernel that loops over its elements:
    ///
    /// ```no_run
    /// # fn example(kernel: &nvshmem::Kernel) -> nvshmem::Result<()> {
    /// let (len, threads) = (1u32 << 24, 256);
    /// let blocks = len.div_ceil(threads).clamp(1, kernel.max_blocks(threads, 0)?);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmemx_collective_launch_query_gridsize")]
    pub fn max_blocks(&self, threads: u32, shared_mem_bytes: u32) -> Result<u32> {
        self.runtime().bind()?;
        let count = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        let multiprocessors = self.runtime().context.attribute(count)?;
        // SAFETY: the module keeps the function loaded.
        let each = unsafe {
            result::occupancy::max_active_block_per_multiprocessor(
                self.function,
                threads.try_into().unwrap_or(i32::MAX),
                shared_mem_bytes as usize,
            )
        }?;
        Ok((multiprocessors * each) as u32)
    }

    /// The driver's handle, for setting attributes. It is valid while `self` exists.
    pub fn cu_function(&self) -> CUfunction {
        self.runtime().channel.gpu().expect_uncounted_work();
        self.function
    }

    fn runtime(&self) -> &Arc<Runtime> {
        &self.module.0.world.runtime
    }
}

#[derive(Debug)]
enum Argument<'a> {
    /// Points to a value that is borrowed for `'a`.
    Value(*const c_void),
    Buffer(CUdeviceptr, Lease<'a>),
}

/// The arguments of one launch. A refused argument is reported by the launch.
///
/// Launching is `unsafe`, as in cudarc, because nothing can check what a kernel does:
///
/// ```no_run
/// # use nvshmem::{Kernel, Symmetric, cudarc::driver::*};
/// # fn f(fill: Kernel, data: Symmetric<f32>, stream: std::sync::Arc<CudaStream>) -> nvshmem::Result<()> {
/// let launch = fill.launch_builder(&stream).buffer(&data).value(&1.5f32);
/// unsafe { launch.launch(LaunchConfig::for_num_elems(1024)) }
/// # }
/// ```
///
/// ```compile_fail,E0133
/// # use nvshmem::{Kernel, Symmetric, cudarc::driver::*};
/// # fn f(fill: Kernel, data: Symmetric<f32>, stream: std::sync::Arc<CudaStream>) -> nvshmem::Result<()> {
/// let launch = fill.launch_builder(&stream).buffer(&data).value(&1.5f32);
/// launch.launch(LaunchConfig::for_num_elems(1024))
/// # }
/// ```
#[derive(Debug)]
#[must_use = "nothing runs until it is launched"]
pub struct Launch<'a> {
    kernel: &'a Kernel,
    target: Result<Target<'a>>,
    arguments: Vec<Argument<'a>>,
}

impl<'a> Launch<'a> {
    /// Adds an argument that is passed by value.
    pub fn value<T: DeviceRepr>(mut self, value: &'a T) -> Self {
        self.arguments
            .push(Argument::Value(std::ptr::from_ref(value).cast()));
        self
    }

    /// Adds a pointer to symmetric memory, or to other memory that the kernel only reads. Across
    /// streams it is ordered as a read, so two kernels that signal each other there can run at once.
    pub fn buffer(self, buffer: &'a impl Buffer) -> Self {
        self.lease(|target| target.read(buffer))
    }

    /// Adds a pointer to memory that the kernel writes.
    pub fn buffer_mut(self, buffer: &'a mut impl BufferMut) -> Self {
        self.lease(|target| target.write(buffer))
    }

    /// Adds a team, as an `nvshmem_team_t`.
    pub fn team(mut self, team: &'a Team) -> Self {
        self.target = (self.target).and_then(|it| it.keep(|| team.clone()).map(|()| it));
        self.value(&team.state.handle)
    }

    fn lease(mut self, lease: impl FnOnce(Target<'a>) -> Result<Lease<'a>>) -> Self {
        self.target = self.target.and_then(|target| {
            let lease = lease(target)?;
            self.arguments.push(Argument::Buffer(lease.ptr(), lease));
            Ok(target)
        });
        self
    }

    /// Launches a kernel that does not wait for other PEs. Stream-ordered.
    ///
    /// # Safety
    ///
    /// The arguments match the kernel's parameters, and the kernel stays within its buffers.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Buffer`] if a buffer among the arguments belongs to another CUDA context,
    /// and [`Error::Cuda`] if the driver refuses `config`. See also the
    /// [common errors](crate::World#common-errors).
    ///
    /// # Examples
    ///
    /// For a kernel `put_to(int *inbox, size_t len, int pe)`, which writes to another PE and does
    /// not wait for it:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World, put_to: &nvshmem::Kernel) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// use nvshmem::cudarc::driver::LaunchConfig;
    ///
    /// let (len, peer) = (1024usize, 1 - world.my_pe() as i32);
    /// let inbox = world.alloc::<i32>(len)?;
    ///
    /// let launch = put_to.launch_builder(&stream).buffer(&inbox).value(&len).value(&peer);
    /// // SAFETY: the arguments are those of the kernel, which stays within `len` elements.
    /// unsafe { launch.launch(LaunchConfig::for_num_elems(len as u32)) }?;
    /// world.barrier_all(&stream)?;
    /// # Ok(()) }
    /// ```
    pub unsafe fn launch(mut self, config: LaunchConfig) -> Result<()> {
        let target = self.target.clone()?;
        target.confirm()?;
        // SAFETY: the caller vouches for the kernel and its arguments.
        target.enqueue(SIGNALS, |_| unsafe { self.enqueue(target, config, false) })
    }

    /// Launches a kernel that waits for other members of `team`, or runs the team's collectives.
    ///
    /// Collective and stream-ordered. The launch is cooperative where the GPU supports that, so all
    /// blocks run at once; a grid above [`Kernel::max_blocks`] is refused.
    ///
    /// # Safety
    ///
    /// As for [`Launch::launch`].
    ///
    /// # Errors
    ///
    /// Returns [`Error::InvalidArgument`] if the grid is empty or has more blocks than that. It
    /// also fails as [`launch`](Launch::launch) does.
    ///
    /// # Examples
    ///
    /// For a kernel `ring(int *blocks, size_t len, uint64_t *arrived)`, which passes a block of
    /// `len` elements from each PE round a ring:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World, ring: &nvshmem::Kernel) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// use nvshmem::cudarc::driver::LaunchConfig;
    ///
    /// let len = 1000usize;
    /// let (blocks, arrived) = (world.alloc::<i32>(len * world.n_pes())?, world.alloc::<u64>(1)?);
    /// let (grid_dim, block_dim) = ((1, 1, 1), (256, 1, 1));
    /// let config = LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 };
    ///
    /// let launch = ring.launch_builder(&stream).buffer(&blocks).value(&len).buffer(&arrived);
    /// // SAFETY: the arguments are those of the kernel, and `blocks` has a block for each PE.
    /// unsafe { launch.launch_collective(&world.team(), config) }?;
    /// world.synchronize(&stream)?;
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmemx_collective_launch")]
    pub unsafe fn launch_collective(mut self, team: &Team, config: LaunchConfig) -> Result<()> {
        let target = self.target.clone()?;
        target
            .confirm()
            .and_then(|()| target.keep(|| team.clone()))?;
        let (kernel, runtime) = (self.kernel, self.kernel.runtime());
        let volume = |(x, y, z): (u32, u32, u32)| x.saturating_mul(y).saturating_mul(z);
        let (blocks, threads) = (volume(config.grid_dim), volume(config.block_dim));
        let most = kernel.max_blocks(threads, config.shared_mem_bytes)?;
        if !(1..=most).contains(&blocks) {
            let problem = format!(
                "{blocks} blocks of {threads} threads cannot all run at once; this GPU takes 1 to {most}"
            );
            return Err(Error::invalid(kernel.name, problem));
        }
        let cooperative = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH;
        let is_cooperative = runtime.context.attribute(cooperative)? != 0;
        let operation = Operation::named(kernel.name);
        // SAFETY: the caller vouches for the kernel and its arguments.
        team.state.submit_broadcast(operation, target, |_| unsafe {
            self.enqueue(target, config, is_cooperative)
        })
    }

    /// # Safety
    ///
    /// As for [`Launch::launch`].
    unsafe fn enqueue(
        &mut self,
        target: Target<'_>,
        config: LaunchConfig,
        is_cooperative: bool,
    ) -> Result<()> {
        let pointers = self.arguments.iter_mut().map(|argument| match argument {
            Argument::Value(value) => value.cast_mut(),
            Argument::Buffer(address, lease) => {
                lease.confirm();
                std::ptr::from_mut(address).cast()
            }
        });
        let mut pointers: Vec<*mut c_void> = pointers.collect();
        let launch = if is_cooperative {
            result::launch_cooperative_kernel
        } else {
            result::launch_kernel
        };
        let LaunchConfig {
            grid_dim,
            block_dim,
            shared_mem_bytes,
        } = config;
        let (function, stream) = (self.kernel.function, target.stream.cu_stream());
        // SAFETY: the driver only reads the arguments, during this call. The leases keep the
        // buffers, and the module is unloaded only after the GPU has drained.
        Ok(unsafe {
            launch(
                function,
                grid_dim,
                block_dim,
                shared_mem_bytes,
                stream,
                &mut pointers,
            )
        }?)
    }
}
