//! The operations of a communicator, each launched at once.

use std::sync::Arc;

use gpucomm_buffer::{Buffer, BufferMut};

use crate::{Communicator, Max, Reduction, Result};

impl Communicator {
    /// Combines every rank's `src` into every rank's `dst`, of the same length. Collective,
    /// stream-ordered.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Length`](crate::Error::Length) if the two lengths differ. See also the
    /// [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let gradients = stream.clone_htod(&[[1.0f32, 2.0], [10.0, 20.0]][comm.rank()])?;
    /// let mut summed = stream.alloc_zeros::<f32>(2)?;
    ///
    /// comm.all_reduce(&gradients, &mut summed, nccl::Sum)?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&summed)?, [11.0, 22.0]);
    /// # Ok(()) }
    /// ```
    ///
    /// The compiler checks the types of the buffers. This call is accepted:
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
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Skip the optimizer's step on all ranks if the gradients have overflowed on any:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// # let has_overflowed = comm.rank() == 1;
    /// let mut skip = stream.clone_htod(&[u8::from(has_overflowed)])?; // true on rank 1 only
    ///
    /// comm.all_reduce_in_place(&mut skip, nccl::Max)?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&skip)?, [1]);
    /// # Ok(()) }
    /// ```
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
    ///
    /// # Errors
    ///
    /// Returns [`Error::Rank`](crate::Error::Rank) if there is no rank `root`. On the root, it
    /// returns [`Error::Usage`](crate::Error::Usage) if `dst` is `None`, and
    /// [`Error::Length`](crate::Error::Length) if the two lengths differ. See also the
    /// [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Only rank 0 logs the mean loss, so only rank 0 needs a destination:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let loss = stream.clone_htod(&[[0.5f32], [1.5]][comm.rank()])?;
    /// let mut mean = (comm.rank() == 0).then(|| stream.alloc_zeros::<f32>(1)).transpose()?;
    ///
    /// comm.reduce(&loss, mean.as_mut(), nccl::Avg, 0)?;
    /// comm.synchronize()?;
    /// if let Some(mean) = mean {
    ///     assert_eq!(stream.clone_dtoh(&mean)?, [1.0]);
    /// }
    /// # Ok(()) }
    /// ```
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
    ///
    /// # Errors
    ///
    /// Returns [`Error::Rank`](crate::Error::Rank) if there is no rank `root`. See also the
    /// [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Add up the numbers of right answers and of samples on rank 0:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let mut counts = stream.clone_htod(&[90u32, 100])?;
    ///
    /// comm.reduce_in_place(&mut counts, nccl::Sum, 0)?;
    /// comm.synchronize()?;
    /// let expected = if comm.rank() == 0 { [180, 200] } else { [90, 100] };
    /// assert_eq!(stream.clone_dtoh(&counts)?, expected);
    /// # Ok(()) }
    /// ```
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
    ///
    /// # Errors
    ///
    /// Returns [`Error::Length`](crate::Error::Length) unless `src` is [`size`](Self::size) times
    /// as long as `dst`. See also the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// In sharded training, each rank keeps the summed gradients of its own parameters:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let gradients = stream.clone_htod(&[1.0f32, 2.0, 3.0, 4.0])?;
    /// let mut shard = stream.alloc_zeros::<f32>(gradients.len() / comm.size())?;
    ///
    /// comm.reduce_scatter(&gradients, &mut shard, nccl::Sum)?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&shard)?, [[2.0, 4.0], [6.0, 8.0]][comm.rank()]);
    /// # Ok(()) }
    /// ```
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
    ///
    /// # Errors
    ///
    /// Returns [`Error::Indivisible`](crate::Error::Indivisible) unless the length is a multiple of
    /// the number of ranks. See also the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let mut gradients = stream.clone_htod(&[[1.0f32; 6], [3.0; 6]][comm.rank()])?;
    ///
    /// comm.reduce_scatter_in_place(&mut gradients, nccl::Avg)?;
    /// comm.synchronize()?;
    /// let own_part = gradients.slice(3 * comm.rank()..3 * (comm.rank() + 1));
    /// assert_eq!(stream.clone_dtoh(&own_part)?, [2.0; 3]);
    /// # Ok(()) }
    /// ```
    pub fn reduce_scatter_in_place<T>(
        &self,
        buffer: &mut impl BufferMut<Element = T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        self.at_once().reduce_scatter_in_place(buffer, op)
    }

    /// Copies the root's `src` to every rank's `dst`, of the same length. Other ranks' `src` is
    /// ignored. Collective, stream-ordered.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Rank`](crate::Error::Rank) if there is no rank `root`. On the root, it
    /// returns [`Error::Usage`](crate::Error::Usage) if `src` is `None`, and
    /// [`Error::Length`](crate::Error::Length) if the two lengths differ. See also the
    /// [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Only rank 0 reads the batch:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let loaded = (comm.rank() == 0).then(|| stream.clone_htod(&[17u32, 4, 256])).transpose()?;
    /// let mut tokens = stream.alloc_zeros::<u32>(3)?;
    ///
    /// comm.broadcast(loaded.as_ref(), &mut tokens, 0)?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&tokens)?, [17, 4, 256]);
    /// # Ok(()) }
    /// ```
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
    ///
    /// # Errors
    ///
    /// Returns [`Error::Rank`](crate::Error::Rank) if there is no rank `root`. See also the
    /// [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Start all replicas from the weights of rank 0:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let mut weights = stream.clone_htod(&[[0.5f32, -0.25], [0.75, 0.125]][comm.rank()])?;
    ///
    /// comm.broadcast_in_place(&mut weights, 0)?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&weights)?, [0.5, -0.25]);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "ncclBcast")]
    pub fn broadcast_in_place(&self, buffer: &mut impl BufferMut, root: usize) -> Result<()> {
        self.at_once().broadcast_in_place(buffer, root)
    }

    /// Copies rank `r`'s `src` to part `r` of every rank's `dst`. Collective, stream-ordered.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Length`](crate::Error::Length) unless `dst` is [`size`](Self::size) times
    /// as long as `src`. See also the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Put a layer together from its shards before the forward pass:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let shard = stream.clone_htod(&[[1.0f32, 2.0], [3.0, 4.0]][comm.rank()])?;
    /// let mut layer = stream.alloc_zeros::<f32>(shard.len() * comm.size())?;
    ///
    /// comm.all_gather(&shard, &mut layer)?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&layer)?, [1.0, 2.0, 3.0, 4.0]);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "ncclAllGather")]
    pub fn all_gather<T>(
        &self,
        src: &impl Buffer<Element = T>,
        dst: &mut impl BufferMut<Element = T>,
    ) -> Result<()> {
        self.at_once().all_gather(src, dst)
    }

    /// [`all_gather`](Self::all_gather) from this rank's own part of `buffer`.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Indivisible`](crate::Error::Indivisible) unless the length is a multiple of
    /// the number of ranks. See also the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Each rank's optimizer updates one part of the weights, and then the ranks exchange their
    /// parts:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let mut weights = stream.alloc_zeros::<f32>(4)?;
    /// let mut own_part = weights.slice_mut(2 * comm.rank()..2 * (comm.rank() + 1));
    /// stream.memcpy_htod(&[comm.rank() as f32 + 0.5; 2], &mut own_part)?;
    ///
    /// comm.all_gather_in_place(&mut weights)?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&weights)?, [0.5, 0.5, 1.5, 1.5]);
    /// # Ok(()) }
    /// ```
    pub fn all_gather_in_place(&self, buffer: &mut impl BufferMut) -> Result<()> {
        self.at_once().all_gather_in_place(buffer)
    }

    /// [`all_gather`](Self::all_gather) in which rank `r` gives `counts[r]` elements.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Length`](crate::Error::Length) unless `counts` has an entry for each rank,
    /// `src` is as long as this rank's entry, and `dst` is as long as their sum. See also the
    /// [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// The last batch of an epoch leaves rank 0 with three predictions, and rank 1 with one:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let counts = [3, 1];
    /// let mine = stream.clone_htod(&vec![comm.rank() as u32; counts[comm.rank()]])?;
    /// let mut all = stream.alloc_zeros::<u32>(counts.iter().sum())?;
    ///
    /// comm.all_gather_uneven(&mine, &mut all, &counts)?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&all)?, [0, 0, 0, 1]);
    /// # Ok(()) }
    /// ```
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
    ///
    /// # Errors
    ///
    /// Returns [`Error::Length`](crate::Error::Length) if the two lengths differ, and
    /// [`Error::Indivisible`](crate::Error::Indivisible) unless they are a multiple of the number
    /// of ranks. See also the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Each rank has two elements for each rank, itself included:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let outgoing = stream.clone_htod(&[[1, 2, 3, 4], [5, 6, 7, 8]][comm.rank()])?;
    /// let mut incoming = stream.alloc_zeros::<i32>(4)?;
    ///
    /// comm.all_to_all(&outgoing, &mut incoming)?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&incoming)?, [[1, 2, 5, 6], [3, 4, 7, 8]][comm.rank()]);
    /// # Ok(()) }
    /// ```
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
    ///
    /// # Errors
    ///
    /// Returns [`Error::Length`](crate::Error::Length) unless each list of counts has an entry for
    /// each rank, each buffer is as long as the sum of its list, and the two lists have the same
    /// entry for this rank. See also the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Route tokens to their experts. Rank 0 keeps one token and sends two, and rank 1 sends all
    /// three of its own to rank 0:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let send_counts = [[1, 2], [3, 0]][comm.rank()];
    /// let recv_counts = [[1, 3], [2, 0]][comm.rank()];
    /// let tokens = stream.clone_htod(&[[10, 11, 12], [20, 21, 22]][comm.rank()])?;
    /// let mut routed = stream.alloc_zeros::<u32>(recv_counts.iter().sum())?;
    ///
    /// comm.all_to_all_uneven(&tokens, &send_counts, &mut routed, &recv_counts)?;
    /// comm.synchronize()?;
    /// let expected = if comm.rank() == 0 { vec![10, 20, 21, 22] } else { vec![11, 12] };
    /// assert_eq!(stream.clone_dtoh(&routed)?, expected);
    /// # Ok(()) }
    /// ```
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
    ///
    /// # Errors
    ///
    /// Returns [`Error::Rank`](crate::Error::Rank) if there is no rank `root`. On the root, it
    /// returns [`Error::Usage`](crate::Error::Usage) if `dst` is `None`, and
    /// [`Error::Length`](crate::Error::Length) unless `dst` is [`size`](Self::size) times as long
    /// as `src`. See also the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Collect the shards of a tensor on rank 0, which writes the checkpoint:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let shard = stream.clone_htod(&[comm.rank() as f32; 2])?;
    /// let mut whole = (comm.rank() == 0).then(|| stream.alloc_zeros::<f32>(4)).transpose()?;
    ///
    /// comm.gather(&shard, whole.as_mut(), 0)?;
    /// comm.synchronize()?;
    /// if let Some(whole) = whole {
    ///     assert_eq!(stream.clone_dtoh(&whole)?, [0.0, 0.0, 1.0, 1.0]);
    /// }
    /// # Ok(()) }
    /// ```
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
    ///
    /// # Errors
    ///
    /// Returns [`Error::Rank`](crate::Error::Rank) if there is no rank `root`. On the root, it
    /// returns [`Error::Usage`](crate::Error::Usage) if `src` is `None`, and
    /// [`Error::Length`](crate::Error::Length) unless `src` is [`size`](Self::size) times as long
    /// as `dst`. See also the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Rank 0 deals a batch of six samples out to the two ranks:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let batch = (comm.rank() == 0).then(|| stream.clone_htod(&[1, 2, 3, 4, 5, 6])).transpose()?;
    /// let mut mine = stream.alloc_zeros::<u32>(3)?;
    ///
    /// comm.scatter(batch.as_ref(), &mut mine, 0)?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&mine)?, [[1, 2, 3], [4, 5, 6]][comm.rank()]);
    /// # Ok(()) }
    /// ```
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
    ///
    /// # Errors
    ///
    /// Returns [`Error::Rank`](crate::Error::Rank) if there is no rank `peer`, and
    /// [`Error::Usage`](crate::Error::Usage) if `peer` is this rank, which only a group allows. See
    /// also the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// In the forward pass of a pipeline, each stage hands its activations to the next:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let mut activations = stream.alloc_zeros::<f32>(4096)?;
    /// if comm.rank() > 0 {
    ///     comm.recv(&mut activations, comm.rank() - 1)?;
    /// }
    /// // ... run this stage's layers on `stream` ...
    /// if comm.rank() + 1 < comm.size() {
    ///     comm.send(&activations, comm.rank() + 1)?;
    /// }
    /// # Ok(()) }
    /// ```
    #[doc(alias = "ncclSend")]
    pub fn send(&self, src: &impl Buffer, peer: usize) -> Result<()> {
        self.at_once().send(src, peer)
    }

    /// Receives what `peer` [sends](Self::send). Stream-ordered.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Rank`](crate::Error::Rank) if there is no rank `peer`, and
    /// [`Error::Usage`](crate::Error::Usage) if `peer` is this rank, which only a group allows. See
    /// also the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// The destination has the length of the message. To receive into a part of a buffer, pass a
    /// view:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// if comm.rank() == 1 {
    ///     comm.send(&stream.clone_htod(&[7.0f32, 8.0])?, 0)?;
    /// } else {
    ///     let mut gradients = stream.alloc_zeros::<f32>(4)?;
    ///     comm.recv(&mut gradients.slice_mut(2..), 1)?;
    ///     comm.synchronize()?;
    ///     assert_eq!(stream.clone_dtoh(&gradients)?, [0.0, 0.0, 7.0, 8.0]);
    /// }
    /// # Ok(()) }
    /// ```
    #[doc(alias = "ncclRecv")]
    pub fn recv(&self, dst: &mut impl BufferMut, peer: usize) -> Result<()> {
        self.at_once().recv(dst, peer)
    }

    /// Returns once every rank has called it and its stream has caught up. Collective, blocking.
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let (write_checkpoint, read_checkpoint) = (|| {}, || {});
    /// if comm.rank() == 0 {
    ///     write_checkpoint();
    /// }
    /// comm.barrier()?; // no rank reads before rank 0 has written
    /// read_checkpoint();
    /// # Ok(()) }
    /// ```
    pub fn barrier(&self) -> Result<()> {
        self.core.check()?;
        self.op_stream.refuse_capture()?;
        let kept = self.core.scratch.lock().take();
        // A byte of another stream would tie the two together.
        let kept = kept.filter(|byte| Arc::ptr_eq(byte.stream(), self.stream()));
        let mut byte = kept.map_or_else(|| self.stream().alloc_zeros(1), Ok)?;
        self.at_once()
            .all_reduce_as("barrier", None, &mut byte, Max)?;
        *self.core.scratch.lock() = Some(byte);
        self.synchronize()
    }
}
