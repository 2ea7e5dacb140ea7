//! The ways to make buckets.

use std::marker::PhantomData;

use gpucomm_buffer::{DataType, Element, Shared, Untyped};

use super::Buckets;
use super::fill::Fill;
use super::flat::Flat;
use super::layout::{ALIGNMENT, Layout};
use crate::{Communicator, Error, ReduceOp, Result};

const NAME: &str = "Buckets::new";

impl<T: Element> Buckets<T> {
    /// Zeroed tensors of these `lengths`, in buckets of up to 25 MiB. Local.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if the stream of `comm` is
    /// [borrowed](Communicator::with_raw_stream) or the total size overflows, and [`Error::Cuda`]
    /// if the GPU lacks the memory. See also the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// The backward pass reaches the last layer first, so the list is in reverse:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// let lengths = [784 * 128, 128, 128 * 10, 10]; // weights and biases, from the first layer on
    /// let reversed: Vec<usize> = lengths.into_iter().rev().collect();
    ///
    /// let buckets = nccl::Buckets::<f32>::new(&comm, &reversed, nccl::Avg)?;
    /// assert_eq!(buckets.tensor(0)?.len(), 10);
    /// # Ok(()) }
    /// ```
    pub fn new(comm: &Communicator, lengths: &[usize], op: ReduceOp) -> Result<Self> {
        Self::with_bucket_size(comm, lengths, op, 25 << 20)
    }

    /// As [`new`](Self::new), with buckets of up to `bytes`. A larger tensor has one to itself.
    ///
    /// # Errors
    ///
    /// Fails as [`new`](Self::new) does.
    ///
    /// # Examples
    ///
    /// Smaller buckets start earlier, and take more collectives. Here each holds two tensors of 1
    /// MiB:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// let lengths = [1 << 18; 8];
    /// let buckets = nccl::Buckets::<f32>::with_bucket_size(&comm, &lengths, nccl::Avg, 2 << 20)?;
    /// # Ok(()) }
    /// ```
    pub fn with_bucket_size(
        comm: &Communicator,
        lengths: &[usize],
        op: ReduceOp,
        bytes: usize,
    ) -> Result<Self> {
        Self::allocate(comm, lengths.iter().map(|&len| (T::TYPE, len)), op, bytes)
    }

    /// Buckets of up to `bytes` in the caller's own memory, where tensors of these `lengths` lie back
    /// to back from the start of `flat`. Local.
    ///
    /// The crate cannot see a write through another handle or an address, so say of every tensor that
    /// it is [ready](Self::ready) or [skipped](Self::skip), and leave it alone until the round ends.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if `flat` is too short, or belongs to another stream than that of
    /// `comm`. It also fails as [`new`](Self::new) does.
    pub fn in_place(
        comm: &Communicator,
        flat: &Shared<T>,
        lengths: &[usize],
        op: ReduceOp,
        bytes: usize,
    ) -> Result<Self> {
        let layout = lay_out(comm, lengths.iter().map(|&len| (T::TYPE, len)), 1, bytes)?;
        let needed = layout.bytes / size_of::<T>();
        if needed > flat.len() || flat.stream() != comm.stream() {
            let problem =
                format!("give a buffer of at least {needed} elements from `comm.stream()`");
            return Err(Error::usage("Buckets::in_place", problem));
        }
        let mut buckets = Self::in_memory(comm, flat.slice_as(0..layout.bytes)?, layout, op)?;
        (buckets.fills.iter_mut()).for_each(|fill| fill.is_callers = true);
        Ok(buckets)
    }
}

impl Buckets<Untyped> {
    /// Zeroed tensors of these types and lengths, in buckets of up to `bytes`. Local.
    ///
    /// Each type fills buckets of its own. The methods take [`Dynamic`](crate::Dynamic) buffers.
    ///
    /// # Errors
    ///
    /// Fails as [`new`](Buckets::new) does.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// use nccl::{Avg, Buckets, DataType, Dynamic};
    ///
    /// let tensors = [(DataType::BF16, 4096), (DataType::F32, 64)];
    /// let mut buckets = Buckets::mixed(&comm, &tensors, Avg, 25 << 20)?;
    /// for (index, (data_type, len)) in tensors.into_iter().enumerate() {
    ///     let bytes = comm.stream().alloc_zeros::<u8>(len * data_type.size())?;
    ///     buckets.pack(index, &Dynamic::new(&bytes, data_type)?)?;
    /// }
    /// buckets.finish()?;
    /// let scales = buckets.tensor_as::<f32>(1)?;
    /// # Ok(()) }
    /// ```
    pub fn mixed(
        comm: &Communicator,
        tensors: &[(DataType, usize)],
        op: ReduceOp,
        bytes: usize,
    ) -> Result<Self> {
        Self::allocate(comm, tensors.iter().copied(), op, bytes)
    }
}

impl<T> Buckets<T> {
    fn allocate(
        comm: &Communicator,
        tensors: impl Iterator<Item = (DataType, usize)>,
        op: ReduceOp,
        bytes: usize,
    ) -> Result<Self> {
        let layout = lay_out(comm, tensors, ALIGNMENT, bytes)?;
        let memory = Shared::new(comm.stream().alloc_zeros(layout.bytes)?);
        Self::in_memory(comm, memory, layout, op)
    }

    fn in_memory(
        comm: &Communicator,
        memory: Shared<u8>,
        layout: Layout,
        op: ReduceOp,
    ) -> Result<Self> {
        Ok(Self {
            fills: layout.tensors.iter().map(|_| Fill::default()).collect(),
            flat: Flat::new(comm, memory, layout, op)?,
            is_first_round: true,
            is_finished: false,
            leading: 0,
            leases: Vec::new(),
            element: PhantomData,
        })
    }
}

fn lay_out(
    comm: &Communicator,
    tensors: impl Iterator<Item = (DataType, usize)>,
    alignment: usize,
    bytes: usize,
) -> Result<Layout> {
    comm.core.check()?;
    if comm.op_stream.is_borrowed() {
        let problem = "the stream is borrowed; use a handle on a cudarc stream";
        return Err(Error::usage(NAME, problem));
    }
    comm.op_stream.refuse_capture()?;
    let too_large = || Error::usage(NAME, "the lengths add up to more than memory can hold");
    Layout::new(tensors, alignment, bytes, &comm.core.buckets).ok_or_else(too_large)
}
