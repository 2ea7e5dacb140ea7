//! A kernel in the driver, and the shapes in which it can be launched.

use std::collections::BTreeSet;
use std::ffi::{CString, c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys::{CUdevice_attribute, CUfunction, CUresult};
use cudarc::driver::{CudaContext, DriverError, LaunchConfig, result};
use gpucomm_bootstrap::backend::{Operation, gpu_sharers};
use parking_lot::Mutex;

use crate::driver::{self, Attribute, Config, DRIVER};
use crate::error::{Error, Result};
use crate::image::Image;
use crate::names::Entry;

const UNSUPPORTED: DriverError = DriverError(CUresult::CUDA_ERROR_NOT_SUPPORTED);

/// Larger clusters must be asked for.
const PORTABLE_CLUSTER: u32 = 8;

// These limits are the same on all GPUs.
const MOST_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const MOST_BLOCK_DEPTH: u32 = 64;

/// The attributes of a launch.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Mode {
    pub cluster: Option<[u32; 3]>,
    pub is_cooperative: bool,
    pub is_programmatic: bool,
}

/// What decides how many blocks fit on the GPU.
#[derive(Clone, Copy)]
struct Shape {
    threads: u32,
    shared_bytes: u32,
    cluster: Option<[u32; 3]>,
    /// The ranks that use the GPU. They matter only under MPS, which takes fewer than 128.
    sharers: u32,
}

impl Shape {
    const KEY_BITS: u32 = 42;

    /// No kernel can have a shape for which a part of this saturates, and none has the key 0.
    #[inline(always)]
    fn key(self) -> u64 {
        let cluster = self.cluster.map_or(0, |it| 1 + volume(it).min(30));
        let (threads, bytes) = (self.threads.min(0x7ff), self.shared_bytes.min(0x7_ffff));
        let others = u64::from(self.sharers.min(0x7f)) << 35 | u64::from(cluster) << 30;
        others | u64::from(bytes) << 11 | u64::from(threads)
    }
}

/// Its methods require that its module is loaded, and its context current.
#[derive(Debug)]
pub(crate) struct Function {
    /// Its name, as the ranks compare it when they launch it together.
    pub operation: Operation,
    pub handle: CUfunction,
    /// The size of each parameter, if the driver tells.
    pub parameters: Option<Box<[usize]>>,
    context: Arc<CudaContext>,
    /// The cluster that the source asks for.
    cluster: Option<[u32; 3]>,
    can_cooperate: bool,
    may_have_mps: bool,
    /// The key of the last shape that it was made ready for, and above that its most blocks.
    ready: AtomicU64,
}

// SAFETY: the driver lets any thread use a function once its context is current.
unsafe impl Send for Function {}
// SAFETY: as above, and its calls are thread-safe.
unsafe impl Sync for Function {}

impl Function {
    pub fn find(image: &Image, entry: &Entry, name: &str) -> Result<Self> {
        let missing = || {
            let problem = format!(
                "it has no symbol {:?}. With a driver older than CUDA 12.4, a kernel must be \
                 extern \"C\", or be given by its mangled name",
                entry.symbol
            );
            Box::new(Error::Code(image.name, problem))
        };
        let symbol = CString::new(&*entry.symbol).map_err(|_| missing())?;
        // SAFETY: the module is loaded.
        let handle = match unsafe { result::module::get_function(image.handle, symbol) } {
            Err(DriverError(CUresult::CUDA_ERROR_NOT_FOUND)) => return Err(missing()),
            found => found?,
        };
        let cooperative = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH;
        let mut function = Self {
            operation: Operation::named(intern(name)),
            handle,
            parameters: parameters(handle)?,
            context: image.context.clone(),
            cluster: None,
            can_cooperate: image.context.attribute(cooperative)? != 0,
            may_have_mps: device_attribute(&image.context, driver::MPS_ENABLED) != Ok(0),
            ready: AtomicU64::new(0),
        };
        // A driver that lacks clusters refuses the question.
        let cluster = driver::REQUIRED_CLUSTER.map(|it| function.attribute(it).unwrap_or(0));
        function.cluster = Some(cluster).filter(|blocks| !blocks.contains(&0));
        Ok(function)
    }

    /// Lets the kernel have this shape. Returns how many such blocks fit in this rank's part of the GPU.
    #[inline(always)]
    pub fn prepare(
        &self,
        threads: u32,
        shared_bytes: u32,
        cluster: Option<[u32; 3]>,
    ) -> Result<u32> {
        let shape = Shape {
            threads,
            shared_bytes,
            cluster,
            sharers: gpu_sharers(&self.context),
        };
        let ready = self.ready.load(Ordering::Acquire);
        match ready % (1 << Shape::KEY_BITS) == shape.key() {
            true => Ok((ready >> Shape::KEY_BITS) as u32),
            // A copy, so that `shape` stays in registers and a constant one has a constant key.
            false => self.prepare_anew(Shape { threads, ..shape }),
        }
    }

    #[cold]
    fn prepare_anew(&self, shape: Shape) -> Result<u32> {
        let (threads, most) = (shape.threads, self.attribute(driver::MAX_THREADS)?);
        if !(1..=most).contains(&threads) {
            return Err(self.refusal(format!(
                "a block cannot have {threads} threads; this kernel takes 1 to {most}. If its \
                 registers are the limit, give it `__launch_bounds__`, or build with -maxrregcount"
            )));
        }
        self.allow_shared_memory(shape.shared_bytes)?;
        let (mut blocks, unit) = match shape.cluster.or(self.cluster) {
            None => (self.resident_blocks(shape)?, 1),
            Some(cluster) => (self.resident_in_clusters(shape, cluster)?, volume(cluster)),
        };
        // Under MPS the ranks' shares overlap, and one rank's blocks may wait for those of all others.
        if self.may_have_mps {
            blocks = blocks.min((blocks / (shape.sharers * unit)).max(1) * unit);
        }
        let ready = u64::from(blocks) << Shape::KEY_BITS | shape.key();
        self.ready.store(ready, Ordering::Release);
        Ok(blocks)
    }

    fn allow_shared_memory(&self, bytes: u32) -> Result<()> {
        // Two `Function`s may stand for one kernel, and neither may lower the other's limit.
        static RAISING: Mutex<()> = Mutex::new(());
        let _raising = RAISING.lock();
        if bytes <= self.attribute(driver::MAX_DYNAMIC_SHARED_BYTES)? {
            return Ok(());
        }
        let total = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
        let total = self.context.attribute(total)? as u32;
        let most = total.saturating_sub(self.attribute(driver::STATIC_SHARED_BYTES)?);
        if bytes > most {
            return Err(self.refusal(format!(
                "a block cannot have {bytes} bytes of dynamic shared memory; this GPU leaves {most}"
            )));
        }
        Ok(self.set_attribute(driver::MAX_DYNAMIC_SHARED_BYTES, bytes)?)
    }

    fn resident_blocks(&self, shape: Shape) -> Result<u32, DriverError> {
        let count = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        let (threads, bytes) = (shape.threads as c_int, shape.shared_bytes as usize);
        // SAFETY: the function is loaded.
        let each = unsafe {
            result::occupancy::max_active_block_per_multiprocessor(self.handle, threads, bytes)
        }?;
        Ok((self.context.attribute(count)? * each) as u32)
    }

    fn resident_in_clusters(&self, shape: Shape, cluster: [u32; 3]) -> Result<u32> {
        let query = || {
            if volume(cluster) > PORTABLE_CLUSTER {
                self.set_attribute(driver::ALLOWS_LARGE_CLUSTERS, 1)?;
            }
            let config = Config {
                grid: cluster,
                block: [shape.threads, 1, 1],
                shared_bytes: shape.shared_bytes,
                stream: null_mut(),
                attributes: &Attribute::cluster(cluster),
                attribute_count: 1,
            };
            let (ask, mut clusters) = (DRIVER.max_clusters.ok_or(UNSUPPORTED)?, 0);
            // SAFETY: the function is loaded, and the attribute lives as long as `config`.
            unsafe { ask(&mut clusters, self.handle, &config) }.result()?;
            Ok::<_, DriverError>(clusters as u32)
        };
        match (volume(cluster) > 0).then(query) {
            Some(Ok(clusters @ 1..)) => Ok(clusters * volume(cluster)),
            Some(Err(error)) if gpucomm_bootstrap::backend::is_fault(error) => Err(error.into()),
            _ => Err(self.refusal(format!(
                "it cannot run in clusters of {cluster:?} blocks. They need Hopper or newer, and \
                 have 1 to 16 blocks"
            ))),
        }
    }

    /// Refuses a launch that could not run, or not all at once where it must.
    #[inline(always)]
    pub fn check(&self, config: LaunchConfig, mode: Mode) -> Result<()> {
        let (grid, block): ([u32; 3], [u32; 3]) = (config.grid_dim.into(), config.block_dim.into());
        let (blocks, threads) = (volume(grid), volume(block));
        let most = self.prepare(threads, config.shared_mem_bytes, mode.cluster)?;
        if blocks == 0 || mode.is_cooperative && blocks > most {
            return Err(self.too_many(blocks, threads, most));
        }
        if block[2] > MOST_BLOCK_DEPTH || (0..3).any(|axis| grid[axis] > MOST_GRID[axis]) {
            return Err(self.too_long(grid, block));
        }
        (mode.cluster.or(self.cluster)).map_or(Ok(()), |cluster| self.check_cluster(grid, cluster))
    }

    #[cold]
    fn too_many(&self, blocks: u32, threads: u32, most: u32) -> Box<Error> {
        self.refusal(format!(
            "{blocks} blocks of {threads} threads cannot all run at once; this rank's share of the \
             GPU takes 1 to {most}"
        ))
    }

    #[cold]
    fn too_long(&self, grid: [u32; 3], block: [u32; 3]) -> Box<Error> {
        self.refusal(format!(
            "a grid of {grid:?} blocks of {block:?} threads is too long on one axis; a grid has at \
             most {MOST_GRID:?} blocks, and a block is at most {MOST_BLOCK_DEPTH} threads deep"
        ))
    }

    fn check_cluster(&self, grid: [u32; 3], cluster: [u32; 3]) -> Result<()> {
        Err(self.refusal(match self.cluster {
            Some(own) if own != cluster => {
                format!("its source asks for clusters of {own:?} blocks")
            }
            _ if (0..3).all(|axis| grid[axis].is_multiple_of(cluster[axis])) => return Ok(()),
            _ => format!("a grid of {grid:?} blocks is not made of whole clusters of {cluster:?}"),
        }))
    }

    /// # Safety
    ///
    /// The stream is live, and `arguments` point to values that suit the kernel.
    #[inline(always)]
    pub unsafe fn launch(
        &self,
        config: &mut Config,
        mode: &Mode,
        arguments: &mut [*mut c_void],
    ) -> Result<(), DriverError> {
        static FLAGS: [Attribute; 2] = [Attribute::COOPERATIVE, Attribute::PROGRAMMATIC];
        let is_cooperative = mode.is_cooperative && self.can_cooperate;
        let Some(launch) = DRIVER.launch else {
            // Such a driver has no clusters, and a launch that starts late is always right.
            let launch = match is_cooperative {
                true => result::launch_cooperative_kernel,
                false => result::launch_kernel,
            };
            let (grid, block, bytes) =
                (config.grid.into(), config.block.into(), config.shared_bytes);
            // SAFETY: the caller vouches for the stream and the arguments.
            return unsafe { launch(self.handle, grid, block, bytes, config.stream, arguments) };
        };
        let mut attributes = match (is_cooperative, mode.is_programmatic) {
            (false, false) => &[],
            (true, false) => &FLAGS[..1],
            (false, true) => &FLAGS[1..],
            (true, true) => &FLAGS[..],
        };
        let with_cluster;
        if let Some(blocks) = mode.cluster {
            let mut all = [Attribute::cluster(blocks); 3];
            all[1..][..attributes.len()].copy_from_slice(attributes);
            with_cluster = all;
            attributes = &with_cluster[..=attributes.len()];
        }
        (config.attributes, config.attribute_count) =
            (attributes.as_ptr(), attributes.len() as u32);
        // SAFETY: as above. The driver reads the attributes and the arguments only during this call.
        unsafe { launch(config, self.handle, arguments.as_mut_ptr(), null_mut()) }.result()
    }

    #[cold]
    pub fn refusal(&self, problem: String) -> Box<Error> {
        Error::Launch(self.operation.name, problem).into()
    }

    fn attribute(&self, attribute: c_int) -> Result<u32, DriverError> {
        let (get, mut value) = (DRIVER.attribute.ok_or(UNSUPPORTED)?, 0);
        // SAFETY: the function is loaded, and `value` is writable.
        unsafe { get(&mut value, attribute, self.handle) }.result()?;
        Ok(value as u32)
    }

    fn set_attribute(&self, attribute: c_int, value: u32) -> Result<(), DriverError> {
        // SAFETY: the function is loaded.
        unsafe { DRIVER.set_attribute.ok_or(UNSUPPORTED)?(self.handle, attribute, value as c_int) }
            .result()
    }
}

fn device_attribute(context: &CudaContext, attribute: c_int) -> Result<c_int, DriverError> {
    let (get, mut value) = (DRIVER.device_attribute.ok_or(UNSUPPORTED)?, 0);
    // SAFETY: the device exists, and `value` is writable.
    unsafe { get(&mut value, attribute, context.cu_device()) }.result()?;
    Ok(value)
}

#[inline]
fn volume([x, y, z]: [u32; 3]) -> u32 {
    x.saturating_mul(y).saturating_mul(z)
}

fn parameters(function: CUfunction) -> Result<Option<Box<[usize]>>, DriverError> {
    let Some(ask) = DRIVER.parameter else {
        return Ok(None);
    };
    let size = |index| {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: the function is loaded, and both outputs are writable.
        match unsafe { ask(function, index, &mut offset, &mut size) } {
            CUresult::CUDA_ERROR_INVALID_VALUE => None,
            status => Some(status.result().map(|()| size)),
        }
    };
    (0..).map_while(size).collect::<Result<_, _>>().map(Some)
}

/// The job keeps the names of operations for good. There is one for each kernel that was ever found.
fn intern(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock();
    let name = (names.get(name).copied()).unwrap_or_else(|| Box::leak(name.into()));
    names.insert(name);
    name
}
