//! Memory from NCCL's allocator, and NCCL's own use of memory.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::CudaContext;
use gpucomm_buffer::{Element, Shared};
use nccl_sys::{Library, ncclCommMemStat_t};

use crate::comm::State;
use crate::library::check;
use crate::{Communicator, Error, Result};

/// The GPU memory that a communicator holds, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// All of it.
    pub total: u64,
    /// What [`Communicator::suspend`] gives back.
    pub suspendable: u64,
    /// What stays even then.
    pub persistent: u64,
    /// Whether it is suspended now.
    pub is_suspended: bool,
}

impl Communicator {
    /// Allocates zeroed memory that suits [`register`](Self::register) and
    /// [`window`](Self::window). Local. Needs NCCL 2.19.
    ///
    /// NCCL rounds the size up, typically to 2 MiB. The memory may outlive the communicator. If its
    /// stream stays busy for half a second after the last handle is dropped, a later `alloc` frees it.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`] before NCCL 2.19, and [`Error::Usage`] if the GPU has less memory
    /// free than is asked for. See also the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Allocate once, and give each layer a part:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let gradients = comm.alloc::<f32>(4096 + 64)?;
    /// let (weights, mut biases) = (gradients.slice(..4096)?, gradients.slice(4096..)?);
    ///
    /// comm.all_reduce_in_place(&mut biases, nccl::Sum)?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&biases)?, [0.0; 64]);
    /// # Ok(()) }
    /// ```
    #[doc(alias("ncclMemAlloc", "ncclMemFree"))]
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Shared<T>> {
        let (library, context) = (self.core.raw.library, &self.core.context);
        self.core.check_process()?;
        let alloc = library.ncclMemAlloc()?;
        gpucomm_bootstrap::backend::let_go_of_graphs();
        self.core.free_unused_buffers();
        gpucomm_buffer::sweep();
        let (free, _) = context.mem_get_info()?;
        let bytes = len
            .checked_mul(size_of::<T>())
            .filter(|&bytes| bytes <= free)
            .ok_or_else(|| {
                let problem = format!(
                    "{len} {} elements exceed the {free} free bytes; ask for fewer",
                    T::TYPE
                );
                Error::usage("alloc", problem)
            })?;
        let mut ptr = std::ptr::null_mut();
        // SAFETY: `ptr` is writable, and `mem_get_info` made the context current.
        check(library, "ncclMemAlloc", unsafe {
            alloc(&mut ptr, bytes.max(1))
        })?;
        let owner = Allocation {
            library,
            context: context.clone(),
            ptr: ptr as u64,
        };
        // SAFETY: the allocation is large enough and aligned to a page, and `owner` frees it.
        let mut shared = unsafe { Shared::from_raw(self.stream(), owner.ptr, len, owner) };
        self.stream().memset_zeros(&mut shared)?;
        Ok(shared)
    }

    /// The GPU memory that NCCL holds for this communicator. Needs NCCL 2.29.7.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`] before NCCL 2.29.7. See also the
    /// [common errors](Communicator#common-errors), though this call works on a suspended
    /// communicator.
    #[doc(alias = "ncclCommMemStats")]
    pub fn memory_stats(&self) -> Result<MemoryStats> {
        let get = self.core.raw.library.ncclCommMemStats()?;
        let read = |stat| {
            let (mut value, states) = (0, &[State::Active, State::Suspended]);
            // SAFETY: `raw` is locked, and `value` is writable.
            self.core.call("ncclCommMemStats", states, |raw| unsafe {
                get(raw, stat, &mut value)
            })?;
            Ok::<_, Error>(value)
        };
        Ok(MemoryStats {
            total: read(ncclCommMemStat_t::ncclStatGpuMemTotal)?,
            suspendable: read(ncclCommMemStat_t::ncclStatGpuMemSuspend)?,
            persistent: read(ncclCommMemStat_t::ncclStatGpuMemPersist)?,
            is_suspended: read(ncclCommMemStat_t::ncclStatGpuMemSuspended)? != 0,
        })
    }
}

struct Allocation {
    library: &'static Library,
    context: Arc<CudaContext>,
    ptr: u64,
}

impl Allocation {
    fn free(&self) -> Result<()> {
        gpucomm_buffer::stream::bind(&self.context)?;
        // SAFETY: the pointer is `ncclMemAlloc`'s, and `Shared` drops its owner after the last use.
        check(self.library, "ncclMemFree", unsafe {
            self.library.ncclMemFree()?(self.ptr as *mut c_void)
        })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if !gpucomm_bootstrap::backend::forked()
            && let Err(error) = self.free()
        {
            tracing::warn!(%error, "NCCL's memory was not freed");
        }
    }
}
