//! Many device copies with one launch.
//!
//! A copy costs the host microseconds, so hundreds of them would outweigh the collective between.
//! The kernel is PTX, which the driver compiles: building this crate needs no nvcc.

use std::ffi::CString;
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction, CUstream};
use cudarc::driver::{CudaContext, DriverError, result};
use parking_lot::Mutex;

const PTX: &str = concat!(include_str!("pack.ptx"), "\0");
/// The entries that fit the kernel's parameter.
const TABLE_LEN: usize = 128;
const THREADS: u32 = 256;
const BYTES_PER_BLOCK: u64 = 16 << 10;
const MOST_BLOCKS: u64 = 256;

/// One entry of the kernel's table.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Transfer {
    pub(crate) src: u64,
    pub(crate) dst: u64,
    pub(crate) bytes: u64,
}

const _: () = assert!(
    size_of::<[Transfer; TABLE_LEN]>() == 3072,
    "must match pack.ptx"
);

/// The copy kernel of one context, or none if the driver cannot compile PTX.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packer(Option<CUfunction>);

// SAFETY: a loaded function may be launched from any thread.
unsafe impl Send for Packer {}
// SAFETY: as above.
unsafe impl Sync for Packer {}

impl Packer {
    /// Loads the kernel once for each context, and keeps both for good: unloading would have to
    /// wait for the GPU.
    pub(crate) fn new(context: &Arc<CudaContext>) -> Self {
        static LOADED: Mutex<Vec<(Arc<CudaContext>, Packer)>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock();
        if let Some((_, packer)) = loaded.iter().find(|(known, _)| known == context) {
            return *packer;
        }
        let kernel = load(context).inspect_err(|error| {
            tracing::warn!(%error, "the packing kernel did not load; copying tensors one by one");
        });
        let packer = Self(kernel.ok());
        loaded.push((context.clone(), packer));
        packer
    }

    /// # Safety
    ///
    /// The context is current, `stream` is in it, and all ranges stay valid until they are copied.
    pub(crate) unsafe fn copy(
        self,
        transfers: impl Iterator<Item = Transfer>,
        stream: CUstream,
    ) -> Result<(), DriverError> {
        let mut transfers = transfers.filter(|transfer| transfer.bytes > 0).peekable();
        let Some(kernel) = self.0 else {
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
            let grid = (
                largest.div_ceil(BYTES_PER_BLOCK).min(MOST_BLOCKS) as u32,
                rows,
                1,
            );
            let mut arguments = [table.as_mut_ptr().cast()];
            // SAFETY: the kernel takes this table by value, and touches only the ranges in it.
            unsafe {
                result::launch_kernel(kernel, grid, (THREADS, 1, 1), 0, stream, &mut arguments)
            }?;
        }
        Ok(())
    }
}

fn load(context: &CudaContext) -> Result<CUfunction, DriverError> {
    context.bind_to_thread()?;
    // SAFETY: the text is terminated, and the module is never unloaded.
    unsafe {
        let module = result::module::load_data(PTX.as_ptr().cast())?;
        result::module::get_function(module, CString::from(c"gpucomm_copy_many"))
    }
}
