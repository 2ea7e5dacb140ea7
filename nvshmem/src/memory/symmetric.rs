//! Symmetric memory: its handle, its parts, and copies to and from the host.

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, DriverError, result};
use gpucomm_bootstrap::backend;
use gpucomm_buffer::{Element, Lease, Part, check_range};

use crate::error::{check_len, check_pe};
use crate::ffi::pointer;
use crate::runtime::{Runtime, Target};
use crate::{Result, World};

/// Device memory that exists on every PE, and that every PE can read and write.
///
/// This is a reference-counted handle: clones and [slices](Symmetric::slice) share the memory, and
/// keep the world alive. Dropping the last one never communicates. The memory is freed by a later
/// [allocation](World::alloc) or [`World::reclaim`], once all PEs have dropped it and finished their
/// queued work.
///
/// This PE's own calls are ordered across its streams, as cudarc orders those on a slice, wherever
/// their handles overlap. Signals, waits and what other PEs do are not: order those with barriers and
/// signals.
///
/// # Why this is safe
///
/// No Rust reference ever points into the memory, and every bit pattern is a valid `T`, so a race
/// gives unspecified numbers and nothing worse. A range that fits here fits on every PE, because
/// all have agreed on the block's size and place, and none frees it while another has a handle.
///
/// A type with invalid values cannot be allocated:
///
/// ```no_run
/// # fn f(world: nvshmem::World) {
/// let flags = world.alloc::<u8>(8);
/// # }
/// ```
///
/// ```compile_fail,E0277
/// # fn f(world: nvshmem::World) {
/// let flags = world.alloc::<bool>(8);
/// # }
/// ```
///
/// And the elements can be copied, but not borrowed:
///
/// ```no_run
/// # fn f(data: nvshmem::Symmetric<u8>, stream: std::sync::Arc<nvshmem::cudarc::driver::CudaStream>) {
/// let first: &u8 = &data.to_vec(&stream).unwrap()[0];
/// # }
/// ```
///
/// ```compile_fail,E0608
/// # fn f(data: nvshmem::Symmetric<u8>) {
/// let first: &u8 = &data[0];
/// # }
/// ```
pub struct Symmetric<T> {
    pub(crate) address: CUdeviceptr,
    len: usize,
    /// Dropped by hand, since that calls CUDA.
    pub(crate) part: ManuallyDrop<Part>,
    pub(crate) allocation: Arc<Allocation>,
    element: PhantomData<T>,
}

impl<T> Symmetric<T> {
    pub(crate) fn new(allocation: Allocation, len: usize) -> Self {
        let (address, stream) = (allocation.address, &allocation.runtime.stream);
        // SAFETY: a block is freed only after its last handle has gone and the GPU has drained.
        let part = unsafe { Part::whole(stream, address..address + (len * size_of::<T>()) as u64) };
        Self {
            address,
            len,
            part: ManuallyDrop::new(part),
            allocation: Arc::new(allocation),
            element: PhantomData,
        }
    }

    /// Another handle, to elements that lie within this one's.
    #[inline]
    fn within(&self, Range { start, end }: Range<usize>) -> Self {
        let [from, to] = [start, end].map(|index| self.address + (index * size_of::<T>()) as u64);
        Self {
            address: from,
            len: end - start,
            // SAFETY: the elements lie within the block.
            part: ManuallyDrop::new(unsafe { self.part.part(from..to) }),
            allocation: self.allocation.clone(),
            element: PhantomData,
        }
    }

    /// The number of elements on each PE.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The size in bytes.
    #[inline]
    pub fn num_bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    /// The world that the memory belongs to.
    pub fn world(&self) -> World {
        World {
            runtime: self.allocation.runtime.clone(),
        }
    }

    /// Another handle, to the elements in `range`.
    ///
    /// # Errors
    ///
    /// Returns [`Error::OutOfRange`](crate::Error::OutOfRange) unless `range` lies within this
    /// handle's elements.
    ///
    /// # Examples
    ///
    /// A transfer covers a whole handle, so a slice chooses the part. Here each PE has a slot of
    /// its own in the inbox of PE 0:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let me = world.my_pe();
    /// let (outbox, inbox) = (world.alloc::<u32>(2)?, world.alloc::<u32>(2 * world.n_pes())?);
    /// outbox.copy_from_host(&[me as u32 + 1; 2], &stream)?;
    ///
    /// inbox.slice(2 * me..2 * (me + 1))?.put(&outbox, 0, &stream)?;
    /// world.barrier_all(&stream)?;
    /// assert_eq!(inbox.to_vec(&stream)?, [[1, 1, 2, 2], [0, 0, 0, 0]][me]);
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(self.within(check_range(range, self.len)?))
    }

    /// The device address of this PE's first element, which kernels can also give to NVSHMEM to
    /// name another PE's. It is valid while a handle exists.
    #[inline]
    pub fn as_ptr(&self) -> CUdeviceptr {
        self.address
    }

    /// The address at which kernels on this GPU can load and store the first element of `pe`.
    /// `None` if that PE's memory is not mapped, or the buffer is empty.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NoSuchPe`](crate::Error::NoSuchPe) if there is no PE `pe`. See also the
    /// [common errors](World#common-errors).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// let gradients = world.alloc::<f32>(1024)?;
    ///
    /// let pointers: Option<Vec<u64>> =
    ///     (0..world.n_pes()).map(|pe| gradients.peer_ptr(pe)).collect::<Result<_, _>>()?;
    /// match pointers {
    ///     Some(pointers) => { /* launch a kernel that loads from all of them */ }
    ///     None => { /* a PE is behind a network, so use `Team::reduce` */ }
    /// }
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_ptr")]
    pub fn peer_ptr(&self, pe: usize) -> Result<Option<CUdeviceptr>> {
        let runtime = self.runtime();
        let pe = check_pe(pe, runtime.n_pes)?;
        runtime.bind()?;
        if self.is_empty() {
            return Ok(None);
        }
        let _calls = runtime.calls.lock();
        // SAFETY: the address lies in the heap, and the PE exists.
        let peer = unsafe { runtime.library.nvshmem_ptr()?(pointer(self.address), pe) };
        Ok((!peer.is_null()).then(|| peer.expose_provenance() as CUdeviceptr))
    }

    #[inline]
    pub(crate) fn runtime(&self) -> &Arc<Runtime> {
        &self.allocation.runtime
    }

    #[inline]
    pub(crate) fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.num_bytes() as u64
    }
}

impl<T: Element> Symmetric<T> {
    /// Copies `src`, of the same length, to this PE's elements after the work on `stream`.
    ///
    /// Blocking, as [`World::synchronize`] is.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Length`](crate::Error::Length) if the two lengths differ. See also the
    /// [common errors](World#common-errors).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let weights = world.alloc::<f32>(3)?;
    ///
    /// weights.copy_from_host(&[0.5, -1.0, 2.0], &stream)?;
    /// world.barrier_all(&stream)?; // after this, other PEs may read them
    /// # Ok(()) }
    /// ```
    pub fn copy_from_host(&self, src: &[T], stream: &Arc<CudaStream>) -> Result<()> {
        check_len("copy_from_host", "source", self.len, src.len())?;
        let _order = self.use_on(self.runtime().enter_blocking(stream)?, true)?;
        self.copy("copy_from_host", stream, || {
            // SAFETY: the lengths are equal, and `copy` waits until `src` has been read.
            unsafe { result::memcpy_htod_async(self.address, src, stream.cu_stream()) }
        })
    }

    /// Copies this PE's elements to `dst`, of the same length, after the work on `stream`.
    ///
    /// Blocking, as [`World::synchronize`] is.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Length`](crate::Error::Length) if the two lengths differ. See also the
    /// [common errors](World#common-errors).
    ///
    /// # Examples
    ///
    /// Read the first two elements without allocating:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let statistics = world.alloc::<f32>(16)?;
    /// # statistics.slice(..2)?.copy_from_host(&[2.5, 0.75], &stream)?;
    /// // ... a kernel on `stream` writes the loss and the gradients' norm ...
    ///
    /// let mut loss_and_norm = [0.0; 2];
    /// statistics.slice(..2)?.copy_to_host(&mut loss_and_norm, &stream)?;
    /// # assert_eq!(loss_and_norm, [2.5, 0.75]);
    /// # Ok(()) }
    /// ```
    pub fn copy_to_host(&self, dst: &mut [T], stream: &Arc<CudaStream>) -> Result<()> {
        check_len("copy_to_host", "destination", self.len, dst.len())?;
        let _order = self.use_on(self.runtime().enter_blocking(stream)?, false)?;
        self.read_unordered(dst, stream)
    }

    /// `dst` has the same length.
    pub(crate) fn read_unordered(&self, dst: &mut [T], stream: &Arc<CudaStream>) -> Result<()> {
        assert_eq!(dst.len(), self.len);
        self.copy("copy_to_host", stream, || {
            // SAFETY: the lengths are equal, any bits are a valid `T`, and `copy` waits until
            // `dst` has been written.
            unsafe { result::memcpy_dtoh_async(dst, self.address, stream.cu_stream()) }
        })
    }

    /// This PE's elements after the work on `stream`.
    ///
    /// Blocking, as [`World::synchronize`] is.
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](World#common-errors).
    ///
    /// # Examples
    ///
    /// Each PE reads its own elements, which may differ from those of the others:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let counts = world.alloc::<u32>(3)?;
    /// counts.put_value(world.my_pe(), 7, world.my_pe(), &stream)?;
    /// world.quiet(&stream)?;
    ///
    /// assert_eq!(counts.to_vec(&stream)?, [[7, 0, 0], [0, 7, 0]][world.my_pe()]);
    /// # Ok(()) }
    /// ```
    pub fn to_vec(&self, stream: &Arc<CudaStream>) -> Result<Vec<T>> {
        let mut values = vec![T::default(); self.len];
        self.copy_to_host(&mut values, stream)?;
        Ok(values)
    }

    /// Checks that an operation may be enqueued on `stream`, and orders its use of this PE's elements.
    #[inline]
    pub(crate) fn use_on<'a>(&'a self, target: Target<'a>, writes: bool) -> Result<Lease<'a>> {
        if target.capture.is_some() {
            return Ok(target.lend_to_graph(self, writes)?.lease());
        }
        // SAFETY: the part holds `T`s.
        Ok(unsafe { self.part.lease(target.stream, writes, T::TYPE) }?)
    }

    /// As [`enter`](Self::enter) for a transfer with `pe`, which orders nothing unless it is this PE.
    #[inline]
    pub(crate) fn use_at<'a>(
        &'a self,
        pe: usize,
        target: Target<'a>,
        writes: bool,
    ) -> Result<Option<Lease<'a>>> {
        match pe == self.runtime().my_pe {
            true => self.use_on(target, writes).map(Some),
            false => self.name_on(target).map(|()| None),
        }
    }

    /// For a use that is not ordered against this PE's others. A graph must still keep the memory.
    #[inline]
    pub(crate) fn name_on(&self, target: Target<'_>) -> Result<()> {
        target.keep(|| self.allocation.clone())
    }

    pub(crate) fn copy(
        &self,
        what: &'static str,
        stream: &Arc<CudaStream>,
        copy: impl FnOnce() -> Result<(), DriverError>,
    ) -> Result<()> {
        // A copy that borrows host memory cannot be abandoned, so wait for the peers before it.
        self.runtime().synchronize(what, stream)?;
        if !self.is_empty() {
            let _guard = self.runtime().world().channel.uninterruptible(what);
            copy()?;
            // SAFETY: the stream is live. cudarc's own method could return early, with an error
            // that it had put aside.
            unsafe { result::stream::synchronize(stream.cu_stream()) }?;
        }
        Ok(self.runtime().channel.check_own()?)
    }
}

impl<T> Clone for Symmetric<T> {
    /// Another handle to the same memory.
    #[inline]
    fn clone(&self) -> Self {
        self.within(0..self.len)
    }
}

impl<T> Drop for Symmetric<T> {
    #[inline]
    fn drop(&mut self) {
        if !backend::forked() {
            // SAFETY: the part is not used again.
            unsafe { ManuallyDrop::drop(&mut self.part) };
        }
    }
}

impl<T> fmt::Debug for Symmetric<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Symmetric")
            .field("address", &format_args!("{:#x}", self.address))
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}

/// One block of the heap, which all handles to its parts share.
#[derive(Debug)]
pub(crate) struct Allocation {
    pub runtime: Arc<Runtime>,
    /// Zero for an empty block.
    pub address: CUdeviceptr,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // `nvshmem_free` holds a barrier, and a drop may happen on one PE only.
        if !backend::forked() {
            self.runtime.heap.lock().retire(self.address);
        }
    }
}
