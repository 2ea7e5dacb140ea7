//! The operations of a communicator, each launched at once.

use gpucomm_buffer::{Buffer, BufferMut, Shared};

use crate::{Communicator, Max, Reduction, Result};

impl Communicator {
    /// Combines every rank's `src` into every rank's `dst`, of the same length. Collective,
    /// stream-ordered.
    ///
    /// ```no_run
    /// # use nccl::cudarc::driver::CudaSlice;
    /// fn sum(comm: &nccl::Communicator, src: &CudaSlice<f32>, dst: &mut CudaSlice<f32>) {
    ///     comm.all_reduce(src, dst, nccl::Sum).unwrap();
    /// }
    /// ```
    ///
    /// Both hold one type:
    ///
    /// ```compile_fail,E0271
    /// # use nccl::cudarc::driver::CudaSlice;
    /// fn sum(comm: &nccl::Communicator, src: &CudaSlice<f32>, dst: &mut CudaSlice<i32>) {
    ///     comm.all_reduce(src, dst, nccl::Sum).unwrap();
    /// }
    /// ```
    ///
    /// A view for reading cannot be written:
    ///
    /// ```compile_fail,E0277
    /// # use nccl::cudarc::driver::CudaSlice;
    /// fn sum(comm: &nccl::Communicator, src: &CudaSlice<f32>, dst: &mut CudaSlice<f32>) {
    ///     comm.all_reduce(src, &mut dst.as_view(), nccl::Sum).unwrap();
    /// }
    /// ```
    ///
    /// And a peer must not be able to make the elements invalid:
    ///
    /// ```compile_fail,E0277
    /// # use nccl::cudarc::driver::CudaSlice;
    /// fn sum(comm: &nccl::Communicator, src: &CudaSlice<bool>, dst: &mut CudaSlice<bool>) {
    ///     comm.all_reduce(src, dst, nccl::Sum).unwrap();
    /// }
    /// ```
    #[doc(alias = "ncclAllReduce")]
    #[inline]
    pub fn all_reduce<T>(
        &self,
        src: &impl Buffer<Element = T>,
        dst: &mut impl BufferMut<Element = T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        self.at_once().all_reduce(src, dst, op)
    }

    /// [`all_reduce`](Self::all_reduce) with one buffer as source and destination.
    #[inline]
    pub fn all_reduce_in_place<T>(
        &self,
        buffer: &mut impl BufferMut<Element = T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        self.at_once().all_reduce_in_place(buffer, op)
    }

    /// Combines every rank's `src` into the root's `dst`, of the same length. Other ranks' `dst`
    /// is ignored. Collective, stream-ordered.
    #[doc(alias = "ncclReduce")]
    pub fn reduce<T>(
        &self,
        src: &impl Buffer<Element = T>,
        dst: Option<&mut impl BufferMut<Element = T>>,
        op: impl Reduction<T>,
        root: usize,
    ) -> Result<()> {
        self.at_once().reduce(src, dst, op, root)
    }

    /// [`reduce`](Self::reduce) with one buffer, which changes only on the root.
    pub fn reduce_in_place<T>(
        &self,
        buffer: &mut impl BufferMut<Element = T>,
        op: impl Reduction<T>,
        root: usize,
    ) -> Result<()> {
        self.at_once().reduce_in_place(buffer, op, root)
    }

    /// Combines every rank's `src`, which holds one part for each rank, and leaves part `r` in
    /// rank `r`'s `dst`. Collective, stream-ordered.
    #[doc(alias = "ncclReduceScatter")]
    pub fn reduce_scatter<T>(
        &self,
        src: &impl Buffer<Element = T>,
        dst: &mut impl BufferMut<Element = T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        self.at_once().reduce_scatter(src, dst, op)
    }

    /// [`reduce_scatter`](Self::reduce_scatter) into this rank's own part of `buffer`.
    pub fn reduce_scatter_in_place<T>(
        &self,
        buffer: &mut impl BufferMut<Element = T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        self.at_once().reduce_scatter_in_place(buffer, op)
    }

    /// Copies the root's `src` to every rank's `dst`, of the same length. Other ranks' `src` is
    /// ignored. Collective, stream-ordered.
    #[doc(alias = "ncclBroadcast")]
    pub fn broadcast<T>(
        &self,
        src: Option<&impl Buffer<Element = T>>,
        dst: &mut impl BufferMut<Element = T>,
        root: usize,
    ) -> Result<()> {
        self.at_once().broadcast(src, dst, root)
    }

    /// Copies the root's `buffer` to every other rank's. Collective, stream-ordered.
    #[doc(alias = "ncclBcast")]
    pub fn broadcast_in_place(&self, buffer: &mut impl BufferMut, root: usize) -> Result<()> {
        self.at_once().broadcast_in_place(buffer, root)
    }

    /// Copies rank `r`'s `src` to part `r` of every rank's `dst`. Collective, stream-ordered.
    #[doc(alias = "ncclAllGather")]
    pub fn all_gather<T>(
        &self,
        src: &impl Buffer<Element = T>,
        dst: &mut impl BufferMut<Element = T>,
    ) -> Result<()> {
        self.at_once().all_gather(src, dst)
    }

    /// [`all_gather`](Self::all_gather) from this rank's own part of `buffer`.
    pub fn all_gather_in_place(&self, buffer: &mut impl BufferMut) -> Result<()> {
        self.at_once().all_gather_in_place(buffer)
    }

    /// [`all_gather`](Self::all_gather) in which rank `r` gives `counts[r]` elements.
    pub fn all_gather_uneven<T>(
        &self,
        src: &impl Buffer<Element = T>,
        dst: &mut impl BufferMut<Element = T>,
        counts: &[usize],
    ) -> Result<()> {
        self.at_once().all_gather_uneven(src, dst, counts)
    }

    /// Copies part `j` of rank `i`'s `src` to part `i` of rank `j`'s `dst`. Collective,
    /// stream-ordered.
    #[doc(alias = "ncclAlltoAll")]
    pub fn all_to_all<T>(
        &self,
        src: &impl Buffer<Element = T>,
        dst: &mut impl BufferMut<Element = T>,
    ) -> Result<()> {
        self.at_once().all_to_all(src, dst)
    }

    /// [`all_to_all`](Self::all_to_all) that sends `send_counts[r]` elements to rank `r` and
    /// receives `recv_counts[r]` from it. The parts follow each other with no gaps.
    pub fn all_to_all_uneven<T>(
        &self,
        src: &impl Buffer<Element = T>,
        send_counts: &[usize],
        dst: &mut impl BufferMut<Element = T>,
        recv_counts: &[usize],
    ) -> Result<()> {
        self.at_once()
            .all_to_all_uneven(src, send_counts, dst, recv_counts)
    }

    /// Copies rank `r`'s `src` to part `r` of the root's `dst`. Other ranks' `dst` is ignored.
    /// Collective, stream-ordered.
    #[doc(alias = "ncclGather")]
    pub fn gather<T>(
        &self,
        src: &impl Buffer<Element = T>,
        dst: Option<&mut impl BufferMut<Element = T>>,
        root: usize,
    ) -> Result<()> {
        self.at_once().gather(src, dst, root)
    }

    /// Copies part `r` of the root's `src` to rank `r`'s `dst`. Other ranks' `src` is ignored.
    /// Collective, stream-ordered.
    #[doc(alias = "ncclScatter")]
    pub fn scatter<T>(
        &self,
        src: Option<&impl Buffer<Element = T>>,
        dst: &mut impl BufferMut<Element = T>,
        root: usize,
    ) -> Result<()> {
        self.at_once().scatter(src, dst, root)
    }

    /// Sends `src` to `peer`, which receives the same length and type. Stream-ordered.
    ///
    /// The stream waits for the peer, so two ranks that send to each other need a
    /// [`group`](Self::group).
    #[doc(alias = "ncclSend")]
    pub fn send(&self, src: &impl Buffer, peer: usize) -> Result<()> {
        self.at_once().send(src, peer)
    }

    /// Receives what `peer` [sends](Self::send). Stream-ordered.
    #[doc(alias = "ncclRecv")]
    pub fn recv(&self, dst: &mut impl BufferMut, peer: usize) -> Result<()> {
        self.at_once().recv(dst, peer)
    }

    /// Returns once every rank has called it and its stream has caught up. Collective, blocking.
    pub fn barrier(&self) -> Result<()> {
        self.core.check()?;
        let kept = self.core.scratch.lock().take();
        let mut byte = match kept {
            Some(byte) => byte,
            None => Shared::new(self.stream().alloc_zeros(1)?),
        };
        self.at_once().all_reduce_as("barrier", &mut byte, Max)?;
        *self.core.scratch.lock() = Some(byte);
        self.synchronize()
    }
}
