//! Collectives that combine data.

use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, DevicePtrMut, result};
use gpucomm_bootstrap::backend::Operation;
use gpucomm_buffer::Element;

use super::collective::begin;
use super::multicast;
use super::operator::Functions;
use crate::error::check;
use crate::ffi::pointer;
use crate::runtime::{Calls, Target};
use crate::{Operator, Result, Symmetric, Team};

/// In each of these, all members must pass the same buffers, of less than 2 GiB. The buffers must
/// not overlap: in place, NVSHMEM counts some members twice.
impl Team {
    /// Combines every member's `src` element by element into `dst`, of the same length, on every
    /// member.
    ///
    /// Collective and stream-ordered. With NVLink multicast and NVSHMEM 3.4 or older, a team's
    /// first reduction of 256 KiB or more waits for all work on the GPU.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Length`](crate::Error::Length) if the two lengths differ. See also the
    /// [errors of collectives](Team#errors-of-collectives).
    ///
    /// # Examples
    ///
    /// Every member gets the result, as in NCCL's all-reduce:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let (gradients, mut summed) = (world.alloc::<f32>(2)?, world.alloc::<f32>(2)?);
    /// gradients.copy_from_host(&[[1.0, 2.0], [10.0, 20.0]][world.my_pe()], &stream)?;
    ///
    /// world.team().reduce(&gradients, &mut summed, nvshmem::Sum, &stream)?;
    /// assert_eq!(summed.to_vec(&stream)?, [11.0, 22.0]);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_reduce", alias = "all_reduce")]
    pub fn reduce<T: Element, Op: Operator<T>>(
        &self,
        src: &Symmetric<T>,
        dst: &mut Symmetric<T>,
        _: Op,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        self.check_buffers("reduce", src, dst, src.len())?;
        let functions = Op::functions(self.runtime().library)?;
        let target = self.enter(stream)?;
        let (mut operation, _uses) = begin("reduce", src.len(), src, dst, target)?;
        operation.op = Op::NAME;
        let blocks = self.blocks_for(dst, target)?;
        self.state.submit(operation, target, |calls| {
            // SAFETY: `src` is symmetric, apart from `dst` and as long.
            unsafe { self.enqueue_reduce(calls, functions, blocks, src.address, dst, target) }
        })
    }

    /// Combines every member's `src`, which holds one equal block for each member, and leaves
    /// block `i` of the result in `dst` on member `i`.
    ///
    /// Collective and stream-ordered. A source above half of `NVSHMEM_REDUCE_SCRATCH_SIZE`
    /// (256 KiB by default) costs as much as reducing all of it.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Length`](crate::Error::Length) unless `src` is [`n_pes`](Team::n_pes) times
    /// as long as `dst`. See also the [errors of collectives](Team#errors-of-collectives).
    ///
    /// # Examples
    ///
    /// In sharded training, each member keeps the summed gradients of its own parameters:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let team = world.team();
    /// let gradients = world.alloc::<f32>(4)?;
    /// let mut shard = world.alloc::<f32>(gradients.len() / team.n_pes())?;
    /// gradients.copy_from_host(&[1.0, 2.0, 3.0, 4.0], &stream)?;
    ///
    /// team.reduce_scatter(&gradients, &mut shard, nvshmem::Sum, &stream)?;
    /// assert_eq!(shard.to_vec(&stream)?, [[2.0, 4.0], [6.0, 8.0]][team.my_pe()]);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_reducescatter")]
    pub fn reduce_scatter<T: Element, Op: Operator<T>>(
        &self,
        src: &Symmetric<T>,
        dst: &mut Symmetric<T>,
        _: Op,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        let (runtime, count) = (self.runtime(), self.block_len("reduce_scatter", src)?);
        self.check_buffers("reduce_scatter", src, dst, count)?;
        let functions = Op::functions(runtime.library)?;
        let target = self.enter(stream)?;
        let (mut operation, _uses) = begin("reduce_scatter", count, src, dst, target)?;
        operation.op = Op::NAME;
        let is_misread = self.state.has_multicast
            && !multicast::can_reduce_scatter(T::TYPE, src.address, dst.address, src.num_bytes());
        let fits = src.num_bytes() as u64 <= runtime.limits.reduce_scatter_bytes;
        let Some(reduce_scatter) = functions.reduce_scatter.filter(|_| fits && !is_misread) else {
            return self.reduce_by_blocks(operation, functions, src, dst, target);
        };
        self.state.submit(operation, target, |calls| {
            if count == 0 {
                return Ok(());
            }
            self.await_sources(calls, target)?;
            let (to, from) = (pointer(dst.address), pointer(src.address));
            // SAFETY: both buffers are symmetric and of the function's type. `src` holds a block
            // for every member, and fits NVSHMEM's scratch space.
            let status = unsafe { reduce_scatter(self.as_raw(), to, from, count, target.raw()) };
            check(operation.name, status)
        })
    }

    /// A reduce-scatter where NVSHMEM's own is missing, fails an assertion or gives wrong numbers.
    /// Each block is reduced into `dst` in turn, and its owner puts the result aside meanwhile.
    fn reduce_by_blocks<T: Element>(
        &self,
        operation: Operation,
        functions: Functions,
        src: &Symmetric<T>,
        dst: &Symmetric<T>,
        target: Target<'_>,
    ) -> Result<()> {
        let stream = target.stream;
        if dst.is_empty() {
            return self.state.submit(operation, target, |_| Ok(()));
        }
        let blocks = self.blocks_for(dst, target)?;
        // SAFETY: it is written before it is read, and freed in the order of `stream`.
        let mut aside = unsafe { stream.alloc::<T>(dst.len()) }?;
        let (aside, _tracking) = aside.device_ptr_mut(stream);
        let (bytes, queue) = (dst.num_bytes(), stream.cu_stream());
        // SAFETY: each block lies within `src`, and is as long as `dst` and `aside`.
        self.state.submit(operation, target, |calls| unsafe {
            for member in 0..self.n_pes() {
                let block = src.address + (member * bytes) as u64;
                self.enqueue_reduce(calls, functions, blocks, block, dst, target)?;
                if member == self.my_pe() {
                    result::memcpy_dtod_async(aside, dst.address, bytes, queue)?;
                }
            }
            Ok(result::memcpy_dtod_async(dst.address, aside, bytes, queue)?)
        })
    }

    /// How many blocks of threads may share a multicast reduction into `dst`, if it is large.
    fn blocks_for<T>(&self, dst: &Symmetric<T>, target: Target<'_>) -> Result<Option<usize>> {
        if !self.state.has_multicast || dst.num_bytes() < multicast::LARGE_REDUCTION {
            return Ok(None);
        }
        let runtime = self.runtime();
        let blocks = runtime.limits.multicast_blocks as usize;
        Ok(runtime
            .admit_duplicates(&self.state, target.capture.is_some())?
            .then_some(blocks))
    }

    /// # Safety
    ///
    /// `functions` are those for `T`, and `src` is symmetric, apart from `dst` and as long.
    unsafe fn enqueue_reduce<T: Element>(
        &self,
        calls: &Calls,
        functions: Functions,
        blocks: Option<usize>,
        src: CUdeviceptr,
        dst: &Symmetric<T>,
        target: Target<'_>,
    ) -> Result<()> {
        if dst.is_empty() {
            return Ok(());
        }
        self.await_sources(calls, target)?;
        let (mut to, mut from, mut rest) = (dst.address, src, dst.len());
        while rest > 0 {
            let len = match self.state.has_multicast {
                true => multicast::reducible(T::TYPE, to | from, rest, self.n_pes(), blocks),
                false => rest,
            };
            // SAFETY: the caller vouches for the buffers and holds the lock. The part lies in them.
            check("reduce", unsafe {
                (functions.reduce)(self.as_raw(), pointer(to), pointer(from), len, target.raw())
            })?;
            let bytes = (len * size_of::<T>()) as u64;
            (to, from, rest) = (to + bytes, from + bytes, rest - len);
        }
        Ok(())
    }

    /// With multicast, a reduction reads the other members' sources without waiting for them.
    /// Without it, each member sends its own.
    fn await_sources(&self, calls: &Calls, target: Target<'_>) -> Result<()> {
        if self.state.has_multicast {
            self.state.enqueue_sync(calls, target)?;
        }
        Ok(())
    }
}
