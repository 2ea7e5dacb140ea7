//! The few kernels that buckets and shards need beside NCCL's.
//!
//! They are shipped as PTX, which the driver compiles, so building this crate needs no nvcc.

use std::ffi::CStr;
use std::sync::Arc;

use cudarc::driver::sys::{CUdeviceptr, CUfunction, CUstream};
use cudarc::driver::{CudaContext, DriverError, result};
use gpucomm_buffer::DataType;
use gpucomm_buffer::stream::bind;
use parking_lot::Mutex;

use crate::comm::Background;
use crate::{Communicator, Error, Result};

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
/// The rows that fit the copy kernel's parameter.
const TABLE_LEN: usize = 128;
const THREADS: u32 = 256;
const BYTES_PER_BLOCK: u64 = 16 << 10;
const MOST_BLOCKS: u64 = 256;
const MOST_BLOCKS_FOR_ONE: u64 = 2048;

/// One row of the copy kernel's table.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Transfer {
    /// The address to read.
    pub src: u64,
    /// The address to write.
    pub dst: u64,
    /// How much.
    pub bytes: u64,
}

/// What a kernel does with each element of its source.
#[derive(Clone, Copy, Debug)]
pub enum Arithmetic {
    /// Adds it to the destination's element of the same type, which is no FP8.
    Add,
    /// Stores a float of 16 or 32 bits as an `f32`.
    Widen,
    /// Adds the square of a float of at least 16 bits to the single `f64` at the destination.
    AddSquares,
}

#[derive(Clone, Copy, Debug)]
struct Functions {
    copy_many: CUfunction,
    arithmetic: [CUfunction; 3],
}

/// The kernels of one context, or why the driver could not compile them.
#[derive(Clone, Copy, Debug)]
pub struct Kernels(Result<Functions, DriverError>);

// SAFETY: a loaded function may be launched from any thread.
unsafe impl Send for Kernels {}
// SAFETY: as above.
unsafe impl Sync for Kernels {}

/// Kept for good, with their contexts: unloading would have to wait for the GPU.
static LOADED: Mutex<Vec<(Arc<CudaContext>, Kernels)>> = Mutex::new(Vec::new());

impl Communicator {
    /// The kernels of this GPU. Loading them waits for all its work, the first time.
    #[doc(hidden)]
    pub fn kernels(&self) -> Result<Kernels> {
        self.core.check()?;
        let context = self.core.context.clone();
        if let Some((_, kernels)) = LOADED.lock().iter().find(|(known, _)| *known == context) {
            return Ok(*kernels);
        }
        // A failure may hold that work.
        let loading = Background::start(move || {
            let kernels = Kernels(load(&context).inspect_err(|error| {
                tracing::warn!(%error, "the driver cannot compile PTX; copying tensors one by one");
            }));
            LOADED.lock().push((context, kernels));
            Ok(kernels)
        })?;
        (self.core.channel).wait("loading kernels", None, || loading.poll())
    }
}

impl Kernels {
    /// Makes many copies with one launch, since each would cost the host microseconds.
    ///
    /// # Safety
    ///
    /// The context is current, `stream` is in it, and all ranges stay valid until they are copied.
    ///
    /// # Errors
    ///
    /// Fails if the driver refuses a launch or a copy.
    pub unsafe fn copy(
        self,
        transfers: impl Iterator<Item = Transfer>,
        stream: CUstream,
    ) -> Result<(), DriverError> {
        let mut transfers = transfers.filter(|transfer| transfer.bytes > 0).peekable();
        let Ok(Functions { copy_many, .. }) = self.0 else {
            return transfers.try_for_each(|Transfer { src, dst, bytes }| {
                // SAFETY: the caller vouches for the ranges.
                unsafe { result::memcpy_dtod_async(dst, src, bytes as usize, stream) }
            });
        };
        while transfers.peek().is_some() {
            let (mut table, mut rows, mut largest) = ([Transfer::default(); TABLE_LEN], 0, 0);
            for (entry, transfer) in table.iter_mut().zip(&mut transfers) {
                *entry = transfer;
                rows += 1;
                largest = transfer.bytes.max(largest);
            }
            let blocks = largest.div_ceil(BYTES_PER_BLOCK).min(MOST_BLOCKS);
            let (grid, mut arguments) = ((blocks as u32, rows, 1), [table.as_mut_ptr().cast()]);
            // SAFETY: the kernel takes this table by value, and touches only the ranges in it.
            unsafe {
                result::launch_kernel(copy_many, grid, (THREADS, 1, 1), 0, stream, &mut arguments)
            }?;
        }
        Ok(())
    }

    /// Applies `arithmetic` to the `len` elements at `src`.
    ///
    /// # Safety
    ///
    /// The context is current, and `stream` is in it. Both buffers have the types and the lengths
    /// that `arithmetic` needs, and stay valid until it has run.
    ///
    /// # Errors
    ///
    /// Fails if the driver cannot compile PTX, or refuses the launch.
    pub unsafe fn apply(
        self,
        arithmetic: Arithmetic,
        (mut src, mut dst): (CUdeviceptr, CUdeviceptr),
        len: usize,
        data_type: DataType,
        stream: CUstream,
    ) -> Result<()> {
        let functions = self.0.map_err(|error| {
            let problem = format!(
                "the driver cannot compile PTX ({error}); install its libnvidia-ptxjitcompiler"
            );
            Error::usage("a kernel launch", problem)
        })?;
        let (mut len, mut data_type) = (len as u64, data_type as u32);
        let blocks = len.div_ceil(THREADS.into()).clamp(1, MOST_BLOCKS_FOR_ONE);
        let (kernel, grid) = (
            functions.arithmetic[arithmetic as usize],
            (blocks as u32, 1, 1),
        );
        let mut arguments = [
            (&raw mut src).cast(),
            (&raw mut dst).cast(),
            (&raw mut len).cast(),
            (&raw mut data_type).cast(),
        ];
        // SAFETY: those are the parameters of each kernel, and the caller vouches for their values.
        Ok(unsafe {
            result::launch_kernel(kernel, grid, (THREADS, 1, 1), 0, stream, &mut arguments)
        }?)
    }
}

fn load(context: &CudaContext) -> Result<Functions, DriverError> {
    bind(context)?;
    // SAFETY: the text is terminated.
    let module = unsafe { result::module::load_data(PTX.as_ptr().cast()) }?;
    // SAFETY: the module is never unloaded.
    let find = |name: &CStr| unsafe { result::module::get_function(module, name.into()) };
    Ok(Functions {
        copy_many: find(c"gpucomm_copy_many")?,
        arithmetic: [
            find(c"gpucomm_add")?,
            find(c"gpucomm_widen")?,
            find(c"gpucomm_add_squares")?,
        ],
    })
}
