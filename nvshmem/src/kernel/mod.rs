//! Device code that calls NVSHMEM.

mod host;
mod party;

use crate::World;

/// Device code that is loaded, and registered with NVSHMEM.
///
/// Here `code` is what [`include_device_code!`](crate::include_device_code) gives:
///
/// ```no_run
/// # fn example(world: &nvshmem::World, code: nvshmem::DeviceCode) -> nvshmem::Result<()> {
/// let module = nvshmem::Module::load(&world, code)?;
/// let (dispatch, combine) = (module.kernel("dispatch<true>")?, module.kernel("combine")?);
/// # Ok(()) }
/// ```
pub type Module = gpucomm_kernel::Module<World>;

/// A kernel of a [`Module`].
///
/// Size the grid of one that loops over its elements:
///
/// ```no_run
/// # fn example(kernel: &nvshmem::Kernel) -> nvshmem::Result<()> {
/// let (len, threads) = (1u32 << 24, 256);
/// let blocks = len.div_ceil(threads).clamp(1, kernel.max_blocks(threads, 0)?);
/// # Ok(()) }
/// ```
pub type Kernel = gpucomm_kernel::Kernel<World>;

/// One launch of a [`Kernel`].
///
/// For a kernel `ring(int *blocks, size_t len, uint64_t *arrived)`, which passes a block of `len`
/// elements from each PE round a ring:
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
///
/// A launch that is passed on can still take shorter borrows:
///
/// ```no_run
/// # use nvshmem::{Launch, cudarc::driver::LaunchConfig};
/// unsafe fn finish(launch: Launch<'_>, len: u32) -> nvshmem::Result<()> {
///     unsafe { launch.value(&len).launch(LaunchConfig::for_num_elems(len)) }
/// }
/// ```
///
/// Launching is `unsafe`, as in cudarc, because nothing can check what a kernel does:
///
/// ```compile_fail,E0133
/// # use nvshmem::{Kernel, Symmetric, cudarc::driver::*};
/// # fn f(fill: Kernel, data: Symmetric<f32>, stream: std::sync::Arc<CudaStream>) -> nvshmem::Result<()> {
/// let launch = fill.launch_builder(&stream).buffer(&data).value(&1.5f32);
/// launch.launch(LaunchConfig::for_num_elems(1024))
/// # }
/// ```
pub type Launch<'a> = gpucomm_kernel::Launch<'a, World>;
