//! A parameter of which each rank keeps one part.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, result};
use nccl::{Arithmetic, Buffer, BufferMut, Communicator, Element, RawBuffer, ReduceOp, Work};

use crate::device::enter;
use crate::host::{download, reduce};
use crate::{Error, Result};

mod sealed {
    pub trait Sealed {}
}

/// The type of a parameter: `f16`, `bf16`, `f32` or `f64`.
pub trait Float: Element + sealed::Sealed {
    /// The type in which its gradients are summed, which has at least 32 bits.
    type Sum: Float;
}

macro_rules! floats {
    ($($type:ty => $sum:ty),*) => {$(
        impl sealed::Sealed for $type {}
        impl Float for $type {
            type Sum = $sum;
        }
    )*};
}

floats!(nccl::f16 => f32, nccl::bf16 => f32, f32 => f32, f64 => f64);

/// A parameter of any length, cut into one shard for each rank.
///
/// The shards are equally long, except that the last ones may be short or empty. NCCL needs them padded,
/// but no method shows the padding.
///
/// ```no_run
/// # fn example(comm: &nccl::Communicator) -> gpucomm_mesh::Result<()> {
/// # let stream = comm.stream();
/// let mut weights = gpucomm_mesh::Sharded::new(comm, &stream.clone_htod(&[0.5f32; 1001])?)?;
///
/// let prefetch = weights.all_gather()?;
/// // ... compute the layer before ...
/// let full = prefetch.join(stream)?;
/// # let gradient = full;
/// // ... compute `gradient` from `full` ...
/// let own_gradient = weights.reduce_scatter(&gradient, nccl::Avg)?.join(stream)?;
/// let own_weights = weights.shard_mut()?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Sharded<T> {
    comm: Communicator,
    /// Padded with zeros. Each all-gather in flight has a reference.
    shard: Arc<CudaSlice<T>>,
    len: usize,
}

impl<T: Float> Sharded<T> {
    /// Keeps this rank's part of `full`. Collective and blocking.
    ///
    /// # Errors
    ///
    /// Fails as [`zeros`](Self::zeros) does, and if `full` belongs to another GPU.
    pub fn new(comm: &Communicator, full: &impl Buffer<Element = T>) -> Result<Self> {
        let mut sharded = Self::zeros(comm, full.element_count())?;
        let (stream, range, mut shard) = (enter(comm)?, sharded.range(), sharded.shard_mut()?);
        let (from, to) = (full.lease(stream)?, shard.lease_mut(stream)?);
        let start = from.ptr() + (range.start * size_of::<T>()) as u64;
        // SAFETY: the range lies within `full`, and is as long as the shard. Both are leased.
        unsafe { result::memcpy_dtod_async(to.ptr(), start, to.num_bytes(), stream.cu_stream()) }?;
        drop((from, to));
        Ok(sharded)
    }

    /// A parameter of `len` zeros, for an optimizer's state or for loading only this rank's
    /// [range](Self::range). Collective and blocking.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if the ranks give different lengths. It also fails as
    /// [`sum`](crate::sum) does.
    pub fn zeros(comm: &Communicator, len: usize) -> Result<Self> {
        let extremes = reduce(comm, &[len as u64, !(len as u64)], nccl::Max)?;
        let (most, least) = (extremes[0], !extremes[1]);
        if least != most || len > isize::MAX as usize / 16 {
            let problem = format!(
                "the ranks give from {least} to {most} elements; give one length that fits in memory"
            );
            return Err(Error::usage("Sharded", problem));
        }
        // Loading them later would wait for the work that is to overlap.
        comm.kernels()?;
        Ok(Self {
            shard: Arc::new(comm.stream().alloc_zeros(len.div_ceil(comm.size()))?),
            comm: comm.clone(),
            len,
        })
    }

    /// The number of elements on all ranks together.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The elements that this rank keeps.
    pub fn range(&self) -> Range<usize> {
        let start = |rank: usize| (rank * self.shard.len()).min(self.len);
        start(self.comm.rank())..start(self.comm.rank() + 1)
    }

    /// This rank's elements.
    pub fn shard(&self) -> CudaView<'_, T> {
        self.shard.slice(..self.range().len())
    }

    /// This rank's elements, for the optimizer to write.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] while the handle of an [all-gather](Self::all_gather) exists, since that
    /// would gather a mixture of old and new values.
    pub fn shard_mut(&mut self) -> Result<CudaViewMut<'_, T>> {
        let len = self.range().len();
        let in_flight =
            || Error::usage("shard_mut", "an all-gather reads the shard; join it first");
        Ok(Arc::get_mut(&mut self.shard)
            .ok_or_else(in_flight)?
            .slice_mut(..len))
    }

    /// Starts to gather the whole parameter into a new slice, on the side stream. Collective.
    ///
    /// # Errors
    ///
    /// Fails as [`Communicator::overlap`] does, and if the GPU lacks the memory.
    pub fn all_gather(&self) -> Result<Work<CudaSlice<T>>> {
        let padded = self.padded_len();
        let full = with_room(enter(&self.comm)?, self.len, padded)?;
        let work = self
            .comm
            .overlap((self.shard.clone(), full), |side, (shard, mut full)| {
                let full = full.lease_mut(side.stream())?;
                // SAFETY: the allocation has that room, and is leased to the operation's stream.
                side.all_gather(&shard, &mut unsafe { RawBuffer::new(full.ptr(), padded) })
            })?;
        Ok(work.into_second())
    }

    /// Starts to combine every rank's whole `gradient`, on the side stream. The result is the gradient
    /// of this rank's shard. Collective.
    ///
    /// The gradient is copied first, and widened to `f32` if it has 16 bits, so it may be dropped or
    /// written at once.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] unless `gradient` is as long as the parameter. It also fails as
    /// [`all_gather`](Self::all_gather) does.
    pub fn reduce_scatter(
        &self,
        gradient: &impl Buffer<Element = T>,
        op: ReduceOp,
    ) -> Result<Work<CudaSlice<T::Sum>>> {
        let (found, part) = (gradient.element_count(), self.shard.len());
        if found != self.len {
            let problem = format!("the gradient has {found} elements; give it {}", self.len);
            return Err(Error::usage("reduce_scatter", problem));
        }
        let stream = enter(&self.comm)?;
        let buffers = (
            self.pad(gradient)?,
            with_room(stream, self.range().len(), part)?,
        );
        let work = self.comm.overlap(buffers, |side, (all, mut own)| {
            let own = own.lease_mut(side.stream())?;
            // SAFETY: the allocation has that room, and is leased to the operation's stream.
            side.reduce_scatter(&all, &mut unsafe { RawBuffer::new(own.ptr(), part) }, op)
        })?;
        Ok(work.into_second())
    }

    /// Gives `root` the whole parameter on the host, as for a checkpoint. Collective and blocking.
    ///
    /// # Errors
    ///
    /// Fails as [`Communicator::gather`] and [`Communicator::synchronize`] do.
    pub fn gather(&self, root: usize) -> Result<Option<Vec<T>>> {
        let (comm, stream) = (&self.comm, enter(&self.comm)?);
        let full = (comm.rank() == root).then(|| stream.alloc_zeros(self.padded_len()));
        let mut full = full.transpose()?;
        comm.gather(&*self.shard, full.as_mut(), root)?;
        comm.synchronize()?;
        let full = full.map(|full| download(comm, &full.slice(..self.len)));
        Ok(full.transpose()?)
    }

    fn padded_len(&self) -> usize {
        self.shard.len() * self.comm.size()
    }

    /// A padded copy of `gradient`, which is as long as the parameter.
    fn pad(&self, gradient: &impl Buffer<Element = T>) -> Result<CudaSlice<T::Sum>> {
        let (stream, kernels) = (self.comm.stream(), self.comm.kernels()?);
        let mut padded = with_room(stream, self.padded_len(), self.padded_len())?;
        stream.memset_zeros(&mut padded.slice_mut(self.len..))?;
        let (from, to, raw) = (
            gradient.lease(stream)?,
            padded.lease_mut(stream)?,
            stream.cu_stream(),
        );
        // SAFETY: both are leased to the stream, and `to` has room for `from` in its wider type.
        unsafe {
            match T::TYPE == T::Sum::TYPE {
                true => result::memcpy_dtod_async(to.ptr(), from.ptr(), from.num_bytes(), raw)?,
                false => kernels.apply(
                    Arithmetic::Widen,
                    (from.ptr(), to.ptr()),
                    self.len,
                    T::TYPE,
                    raw,
                )?,
            }
        }
        drop((from, to));
        Ok(padded)
    }
}

/// A slice of `len` unspecified elements, at the start of an allocation of `room`.
fn with_room<T: Element>(
    stream: &Arc<CudaStream>,
    len: usize,
    room: usize,
) -> Result<CudaSlice<T>> {
    // SAFETY: any bits are a valid element. The second slice takes over the first one's allocation.
    Ok(unsafe { stream.upgrade_device_ptr(stream.alloc::<T>(room.max(len).max(1))?.leak(), len) })
}
