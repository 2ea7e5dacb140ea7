//! Allocating and freeing symmetric memory.

use cudarc::driver::result;
use cudarc::driver::sys::CUdeviceptr;
use gpucomm_buffer::Element;

use super::symmetric::Allocation;
use crate::ffi::pointer;
use crate::runtime::{MIN_ALIGN, Runtime, unanimous};
use crate::{Error, Result, Symmetric, World};

/// The PEs' heaps start on such a boundary. A larger alignment could pad them differently.
const MAX_ALIGN: usize = 2 << 20;

impl World {
    /// Allocates `len` zeroed elements of symmetric memory on every PE.
    ///
    /// Collective and blocking: it waits for all work on the GPU, and first frees the buffers that
    /// all PEs have dropped.
    ///
    /// # Errors
    ///
    /// All PEs get the same error, and the heap stays usable, in these cases:
    ///
    /// - [`Error::Mismatch`] if the PEs ask for different sizes.
    /// - [`Error::HeapFull`] if the heap would exceed its limit.
    /// - [`Error::OutOfMemory`] if a PE's GPU lacks the memory for the heap to grow.
    ///
    /// It returns [`Error::Peer`] if another PE cannot do its part. See also the
    /// [common errors](World#common-errors).
    ///
    /// # Examples
    ///
    /// Every PE asks for the same length, so a buffer for uneven data has room for the most that
    /// any PE needs:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let tokens_per_pe = [100, 260];
    ///
    /// let inbox = world.alloc::<u32>(260)?;
    /// let used = inbox.slice(..tokens_per_pe[world.my_pe()])?;
    /// assert!(used.to_vec(&stream)?.iter().all(|&token| token == 0));
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_malloc", alias = "nvshmem_calloc")]
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Symmetric<T>> {
        self.alloc_aligned(len, MIN_ALIGN as usize)
    }

    /// Like [`World::alloc`], at a multiple of `align` bytes: a power of two up to 2 MiB.
    ///
    /// # Errors
    ///
    /// Returns [`Error::InvalidArgument`] for any other alignment, and [`Error::Mismatch`] if the
    /// PEs ask for different ones. It also fails as [`alloc`](World::alloc) does.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// let pages = world.alloc_aligned::<u8>(1 << 20, 64 << 10)?;
    /// assert_eq!(pages.as_ptr() % (64 << 10), 0);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_align")]
    pub fn alloc_aligned<T: Element>(&self, len: usize, align: usize) -> Result<Symmetric<T>> {
        if !align.is_power_of_two() || align > MAX_ALIGN {
            let problem = format!("the alignment {align} is not a power of two up to {MAX_ALIGN}");
            return Err(Error::invalid("alloc", problem));
        }
        let bytes = len.saturating_mul(size_of::<T>()) as u64;
        let address = self.runtime.allocate(bytes, MIN_ALIGN.max(align as u64))?;
        let runtime = self.runtime.clone();
        Ok(Symmetric::new(Allocation { runtime, address }, len))
    }
}

impl Runtime {
    pub(crate) fn allocate(&self, bytes: u64, align: u64) -> Result<CUdeviceptr> {
        gpucomm_bootstrap::backend::let_go_of_graphs();
        self.bind()?;
        let world = self.world();
        // The library's allocator runs a barrier of the world.
        let _order = world.order.lock();

        let request = self.context.mem_get_info().map(|(free, _)| {
            let free = free as u64 / self.gpu_sharers;
            ((bytes, align), free, self.heap.lock().retired())
        });
        let all = world.agree("alloc", request.map_err(Error::from))?;
        let requests = all.iter().map(|&(request, ..)| request);
        unanimous(
            "alloc",
            &world.members,
            requests,
            |&(bytes, align)| match align {
                MIN_ALIGN => format!("{bytes} bytes"),
                _ => format!("{bytes} bytes aligned to {align}"),
            },
        )?;

        let retired: Vec<_> = all.iter().map(|(.., retired)| &retired[..]).collect();
        let unused = self.heap.lock().remove_agreed(&retired);
        self.in_step(|| self.free(&unused))?;
        if bytes == 0 {
            return Ok(0);
        }
        let free: Vec<_> = all.iter().map(|&(_, free, _)| free).collect();
        self.heap.lock().admit(bytes, align, &free)?;
        self.in_step(|| self.allocate_zeroed(bytes, align))
    }

    fn free(&self, unused: &[CUdeviceptr]) -> Result<()> {
        let channel = &self.world().channel;
        if !unused.is_empty() {
            self.drain_other_gpus()?;
        }
        self.drain_all(self.world())?;
        let _guard = channel.uninterruptible("nvshmem_free");
        let _calls = self.calls.lock();
        for &address in unused {
            // SAFETY: no PE has a handle to the block, and all free it now. Each has finished its
            // queued work before it joins the barrier with which this call begins.
            unsafe { self.library.nvshmem_free()?(pointer(address)) };
        }
        Ok(())
    }

    fn allocate_zeroed(&self, bytes: u64, align: u64) -> Result<CUdeviceptr> {
        let world = self.world();
        let guard = world.channel.uninterruptible("nvshmem_malloc");
        let calls = self.calls.lock();
        // SAFETY: all PEs make this same call, and the record has admitted it.
        let block = unsafe {
            match align {
                MIN_ALIGN => self.library.nvshmem_malloc()?(bytes as usize),
                _ => self.library.nvshmem_align()?(align as usize, bytes as usize),
            }
        };
        drop(calls);
        if block.is_null() {
            return Err(Error::NoBlock { bytes });
        }
        let address = block.expose_provenance() as CUdeviceptr;
        self.heap.lock().insert(address, bytes);
        // `nvshmem_calloc` misjudges how far the heap must grow.
        // SAFETY: the block holds `bytes`, and nothing else knows it yet.
        unsafe { result::memset_d8_async(address, 0, bytes as usize, self.stream.cu_stream()) }?;
        // SAFETY: the stream is live. cudarc's own method would trip over an error put aside.
        unsafe { result::stream::synchronize(self.stream.cu_stream()) }?;
        drop(guard);

        // No PE may write to the block before all have zeroed it. And every remote bounds check
        // rests on its lying at the same offset everywhere.
        let offsets = world.agree(
            "alloc offset",
            Ok(address.wrapping_sub(self.scratch.address)),
        )?;
        unanimous("alloc", &world.members, offsets, |at| {
            format!("heap offset {at}")
        })?;
        Ok(address)
    }
}
