//! Collectives that move data without combining it.

use std::ffi::c_int;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpucomm_bootstrap::backend::{Memory, Operation};
use gpucomm_buffer::{Element, Lease};

use super::multicast;
use crate::error::{check, check_disjoint, check_len, check_pe};
use crate::ffi::pointer;
use crate::runtime::{Calls, Target};
use crate::{Error, Result, Symmetric, Team};

/// NVSHMEM's kernels compute their offsets in an `int`.
const MAX_BYTES: usize = i32::MAX as usize;

/// In each of these, all members must pass the same buffers, of less than 2 GiB.
impl Team {
    /// Copies `src` on member `root` to `dst`, of the same length, on every member.
    ///
    /// Collective and stream-ordered.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NoSuchPe`] if there is no member `root`, and [`Error::Length`] if the two
    /// lengths differ. See also the [errors of collectives](Team#errors-of-collectives).
    ///
    /// # Examples
    ///
    /// The root receives the data too:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let (loaded, mut tokens) = (world.alloc::<u32>(3)?, world.alloc::<u32>(3)?);
    /// if world.my_pe() == 0 {
    ///     loaded.copy_from_host(&[17, 4, 256], &stream)?;
    /// }
    ///
    /// world.team().broadcast(&loaded, &mut tokens, 0, &stream)?;
    /// assert_eq!(tokens.to_vec(&stream)?, [17, 4, 256]);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_broadcast", alias = "nvshmemx_broadcastmem_on_stream")]
    pub fn broadcast<T: Element>(
        &self,
        src: &Symmetric<T>,
        dst: &mut Symmetric<T>,
        root: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        self.check_buffers("broadcast", src, dst, src.len())?;
        self.broadcast_checked(src, dst, root, stream)
    }

    /// Copies `buffer` on member `root` to `buffer` on every other member.
    ///
    /// Collective and stream-ordered.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NoSuchPe`] if there is no member `root`. See also the
    /// [errors of collectives](Team#errors-of-collectives).
    ///
    /// # Examples
    ///
    /// Start all replicas from the weights of member 0:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let mut weights = world.alloc::<f32>(2)?;
    /// weights.copy_from_host(&[[0.5, -0.25], [0.75, 0.125]][world.my_pe()], &stream)?;
    ///
    /// world.team().broadcast_in_place(&mut weights, 0, &stream)?;
    /// assert_eq!(weights.to_vec(&stream)?, [0.5, -0.25]);
    /// # Ok(()) }
    /// ```
    pub fn broadcast_in_place<T: Element>(
        &self,
        buffer: &mut Symmetric<T>,
        root: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        self.check_size("broadcast", buffer)?;
        self.broadcast_checked(buffer, buffer, root, stream)
    }

    fn broadcast_checked<T: Element>(
        &self,
        src: &Symmetric<T>,
        dst: &Symmetric<T>,
        root: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        let number = check_pe(root, self.n_pes())?;
        let broadcast = self
            .runtime()
            .library
            .nvshmemx_uint8_broadcast_on_stream()?;
        let (to, from) = (pointer(dst.address), pointer(src.address));
        let target = self.enter(stream)?;
        let (mut operation, _uses) = begin("broadcast", src.len(), src, dst, target)?;
        operation.root = Some(root);
        // SAFETY: both buffers are symmetric and of this size, and the root is a member.
        self.push(operation, target, || unsafe {
            broadcast(
                self.as_raw(),
                to,
                from,
                src.num_bytes(),
                number,
                target.raw(),
            )
        })
    }

    /// Joins every member's `src`, in their order, into `dst` on every member. `dst` must be as
    /// long as all of them together.
    ///
    /// Collective and stream-ordered.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Length`] if `dst` has any other length. See also the
    /// [errors of collectives](Team#errors-of-collectives).
    ///
    /// # Examples
    ///
    /// Put a layer together from its shards before the forward pass:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let team = world.team();
    /// let (shard, mut layer) = (world.alloc::<f32>(2)?, world.alloc::<f32>(2 * team.n_pes())?);
    /// shard.copy_from_host(&[[1.0, 2.0], [3.0, 4.0]][team.my_pe()], &stream)?;
    ///
    /// team.collect(&shard, &mut layer, &stream)?;
    /// assert_eq!(layer.to_vec(&stream)?, [1.0, 2.0, 3.0, 4.0]);
    /// # Ok(()) }
    /// ```
    #[doc(
        alias = "nvshmem_fcollect",
        alias = "nvshmemx_fcollectmem_on_stream",
        alias = "all_gather"
    )]
    pub fn collect<T: Element>(
        &self,
        src: &Symmetric<T>,
        dst: &mut Symmetric<T>,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        self.check_buffers("collect", src, dst, src.len().saturating_mul(self.n_pes()))?;
        let target = self.enter(stream)?;
        let (operation, _uses) = begin("collect", src.len(), src, dst, target)?;
        if self.state.has_multicast
            && !multicast::can_collect(src.address, dst.address, src.num_bytes(), self.n_pes())
        {
            return self.collect_by_puts(operation, src, dst, target);
        }
        let collect = self.runtime().library.nvshmemx_uint8_fcollect_on_stream()?;
        let (to, from) = (pointer(dst.address), pointer(src.address));
        // SAFETY: both buffers are symmetric, and `dst` has room for every member's block.
        self.push(operation, target, || unsafe {
            collect(self.as_raw(), to, from, src.num_bytes(), target.raw())
        })
    }

    fn collect_by_puts<T: Element>(
        &self,
        operation: Operation,
        src: &Symmetric<T>,
        dst: &Symmetric<T>,
        target: Target<'_>,
    ) -> Result<()> {
        let (runtime, bytes) = (self.runtime(), src.num_bytes());
        let put = runtime.library.nvshmemx_putmem_on_stream()?;
        let to = pointer(dst.address + (self.my_pe() * bytes) as u64);
        self.state.submit(operation, target, |calls| {
            if bytes == 0 {
                return Ok(());
            }
            self.state.enqueue_sync(calls, target)?;
            // Each member begins with another peer, so that none receives from all at once.
            let (earlier, later) = self.members().split_at(self.my_pe());
            for &pe in later.iter().chain(earlier) {
                // SAFETY: both buffers are symmetric, and `dst` has room for this member's block.
                unsafe { put(to, pointer(src.address), bytes, pe as c_int, target.raw()) };
            }
            self.state.enqueue_barrier(calls, target)
        })
    }

    /// Sends block `j` of `src` on member `i` to block `i` of `dst` on member `j`. Both buffers
    /// have the same length, and hold one equal block for each member.
    ///
    /// Collective and stream-ordered.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Length`] if the two lengths differ, or are no multiple of the number of
    /// members. See also the [errors of collectives](Team#errors-of-collectives).
    ///
    /// # Examples
    ///
    /// Each member has two tokens for each expert, its own included:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let team = world.team();
    /// let (tokens, mut routed) = (world.alloc::<u32>(4)?, world.alloc::<u32>(4)?);
    /// tokens.copy_from_host(&[[1, 2, 3, 4], [5, 6, 7, 8]][team.my_pe()], &stream)?;
    ///
    /// team.all_to_all(&tokens, &mut routed, &stream)?;
    /// assert_eq!(routed.to_vec(&stream)?, [[1, 2, 5, 6], [3, 4, 7, 8]][team.my_pe()]);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_alltoall", alias = "nvshmemx_alltoallmem_on_stream")]
    pub fn all_to_all<T: Element>(
        &self,
        src: &Symmetric<T>,
        dst: &mut Symmetric<T>,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        let count = self.block_len("all_to_all", src)?;
        self.check_buffers("all_to_all", src, dst, src.len())?;
        let all_to_all = self.runtime().library.nvshmemx_alltoallmem_on_stream()?;
        let (to, from) = (pointer(dst.address), pointer(src.address));
        let target = self.enter(stream)?;
        let (operation, _uses) = begin("all_to_all", count, src, dst, target)?;
        // SAFETY: both buffers are symmetric, and hold a block of this size for every member.
        self.push(operation, target, || unsafe {
            all_to_all(
                self.as_raw(),
                to,
                from,
                count * size_of::<T>(),
                target.raw(),
            )
        })
    }

    /// Submits a collective that writes straight into the other members' destinations.
    fn push(
        &self,
        operation: Operation,
        target: Target<'_>,
        call: impl FnOnce() -> i32,
    ) -> Result<()> {
        let submit = |calls: &mut Calls| {
            if operation.count == 0 {
                return Ok(());
            }
            // NVSHMEM does not wait for a member that is still using its destination.
            self.state.enqueue_sync(calls, target)?;
            check(operation.name, call())
        };
        match operation.root {
            Some(_) => self.state.submit_broadcast(&operation, target, submit),
            None => self.state.submit(operation, target, submit),
        }
    }

    /// The length of each member's block of `src`.
    pub(crate) fn block_len<T>(
        &self,
        operation: &'static str,
        src: &Symmetric<T>,
    ) -> Result<usize> {
        check_len(
            operation,
            "source",
            src.len().next_multiple_of(self.n_pes()),
            src.len(),
        )?;
        Ok(src.len() / self.n_pes())
    }

    pub(crate) fn check_buffers<T>(
        &self,
        operation: &'static str,
        src: &Symmetric<T>,
        dst: &Symmetric<T>,
        dst_len: usize,
    ) -> Result<()> {
        check_len(operation, "destination", dst_len, dst.len())?;
        check_disjoint(operation, &src.addresses(), &dst.addresses())?;
        self.check_size(operation, src)?;
        self.check_size(operation, dst)
    }

    fn check_size<T>(&self, operation: &'static str, buffer: &Symmetric<T>) -> Result<()> {
        self.runtime().require_mps(operation)?;
        if buffer.num_bytes() > MAX_BYTES {
            let problem =
                "NVSHMEM's collectives take less than 2 GiB; work on slices of the buffer";
            return Err(Error::invalid(operation, problem));
        }
        Ok(())
    }
}

/// Describes a collective on two buffers, and orders its use of them while the leases are held.
pub(crate) fn begin<'a, T: Element>(
    name: &'static str,
    count: usize,
    src: &'a Symmetric<T>,
    dst: &'a Symmetric<T>,
    target: Target<'a>,
) -> Result<(Operation, [Lease<'a>; 2])> {
    let origin = src.runtime().scratch.address;
    let offset = |buffer: &Symmetric<T>| buffer.address.wrapping_sub(origin) as i64;
    let operation = Operation {
        name,
        count,
        dtype: T::TYPE.name(),
        memory: match count {
            0 => Memory::Any,
            _ => Memory::Heap([offset(src), offset(dst)]),
        },
        ..Operation::default()
    };
    Ok((
        operation,
        [src.use_on(target, false)?, dst.use_on(target, true)?],
    ))
}
