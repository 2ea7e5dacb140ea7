//! Kernels that use NCCL's device API.

mod communicator;
mod ffi;
mod launch;
mod layout;
mod properties;
mod requirements;
mod window;

pub use communicator::DeviceCommunicator;
pub use ffi::DeviceTeam;
pub use properties::DeviceProperties;
pub use requirements::DeviceRequirements;

use crate::Communicator;

/// Device code that is loaded on a communicator's GPU. It serves every communicator there.
pub type Module = gpucomm_kernel::Module<Communicator>;

/// A kernel of a [`Module`].
pub type Kernel = gpucomm_kernel::Kernel<Communicator>;

/// One launch of a [`Kernel`].
///
/// For a kernel `sum(ncclDevComm comm, ncclWindow_t window, size_t len)`, with a barrier for each block:
///
/// ```no_run
/// # fn example(comm: &nccl::Communicator, code: nccl::DeviceCode) -> nccl::Result<()> {
/// use nccl::cudarc::driver::LaunchConfig;
/// use nccl::{DeviceRequirements, Module, WindowOptions};
///
/// let (module, len) = (Module::load(comm, code)?, 4096usize);
/// let sum = module.kernel("sum")?;
/// let device = comm.device_communicator(&module, &DeviceRequirements::new().lsa_barriers(4))?;
/// let mut values = comm.alloc::<f32>(len)?;
/// let window = comm.window(&mut values, WindowOptions::symmetric())?;
///
/// let config = LaunchConfig { grid_dim: (4, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
/// let launch = sum.launch_builder(comm.stream()).handle(&device).handle(&window).value(&len);
/// // SAFETY: the arguments are those of the kernel, which stays within `len` elements.
/// unsafe { launch.launch_collective(comm, config) }?;
/// comm.synchronize()
/// # }
/// ```
pub type Launch<'a> = gpucomm_kernel::Launch<'a, Communicator>;
