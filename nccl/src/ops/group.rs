//! Groups: operations that are recorded first and submitted together.

use std::cell::Cell;
use std::fmt;
use std::mem::take;
use std::sync::atomic::Ordering;
use std::time::Duration;

use gpucomm_buffer::{Buffer, BufferMut, Lease, Region};

use super::call::Call;
use super::check::Args;
use super::submit::{Purpose, launch, submit};
use crate::{Communicator, Error, Result};

/// Records operations that then run together; see [`Communicator::group`].
///
/// Its methods are those of [`Communicator`], which documents them. They check their arguments at
/// once, and keep their buffers borrowed until the group is submitted:
///
/// ```no_run
/// # use nccl::cudarc::driver::CudaSlice;
/// # fn swap(comm: &nccl::Communicator, a: CudaSlice<f32>, mut b: CudaSlice<f32>) -> nccl::Result<()> {
/// comm.group(|group| {
///     group.send(&a, 1)?;
///     group.recv(&mut b, 1)
/// })?;
/// drop(a);
/// # Ok(()) }
/// ```
///
/// So a buffer cannot be dropped before that:
///
/// ```compile_fail,E0597
/// # use nccl::cudarc::driver::CudaSlice;
/// # fn swap(comm: &nccl::Communicator, a: CudaSlice<f32>, mut b: CudaSlice<f32>) -> nccl::Result<()> {
/// comm.group(|group| {
///     let short_lived = a;
///     group.send(&short_lived, 1)?;
///     group.recv(&mut b, 1)
/// })?;
/// # Ok(()) }
/// ```
///
/// Nor can one operation write what another reads:
///
/// ```compile_fail,E0502
/// # use nccl::cudarc::driver::CudaSlice;
/// # fn swap(comm: &nccl::Communicator, mut a: CudaSlice<f32>) -> nccl::Result<()> {
/// let (src, dst) = (&a, &mut a);
/// comm.group(|group| {
///     group.send(src, 1)?;
///     group.recv(dst, 1)
/// })?;
/// # Ok(()) }
/// ```
pub struct Group<'g, 'a> {
    pub(crate) comm: &'a Communicator,
    /// Without one, each operation is launched at once.
    batch: Option<&'g mut Batch<'a>>,
}

impl Communicator {
    /// Records operations and submits them as one, so that they make progress together. Sends and
    /// receives that depend on each other need this. Stream-ordered.
    ///
    /// Nothing reaches NCCL until `record` has returned `Ok`, so an error or a panic in it submits
    /// nothing. [`Group::on`] adds operations of other communicators.
    ///
    /// # Errors
    ///
    /// Returns the error of `record`. Returns [`Error::Usage`] if a send to this rank itself has no
    /// receive of the same length and type in the group or the reverse, or if such a pair shares
    /// the group with an all-to-all, a gather, a scatter or an uneven all-gather. See also the
    /// [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Pass a block of keys round a ring. Every rank sends first, so outside a group they would all
    /// wait for each other:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let (rank, size) = (comm.rank(), comm.size());
    /// let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    /// let keys = stream.clone_htod(&[rank as f32; 64])?;
    /// let mut incoming = stream.alloc_zeros::<f32>(64)?;
    ///
    /// comm.group(|group| {
    ///     group.send(&keys, next)?;
    ///     group.recv(&mut incoming, previous)
    /// })?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&incoming)?, [previous as f32; 64]);
    /// # Ok(()) }
    /// ```
    #[doc(alias("ncclGroupStart", "ncclGroupEnd"))]
    pub fn group<'a, R>(
        &'a self,
        record: impl FnOnce(&mut Group<'_, 'a>) -> Result<R>,
    ) -> Result<R> {
        let mut batch = Batch::new(None);
        let output = record(&mut batch.group(self))?;
        batch.submit(Purpose::Launch)?;
        Ok(output)
    }

    /// NCCL's estimate of how long a group would take. Every rank calls it. Needs NCCL 2.22.
    ///
    /// It takes the reductions, broadcast and all-gather, on blocking communicators. With a single
    /// rank NCCL carries the copies out all the same.
    ///
    /// # Errors
    ///
    /// Returns the error of `record`, [`Error::Library`] before NCCL 2.22, and [`Error::Usage`] for
    /// any other operation or a non-blocking communicator. See also the
    /// [common errors](Communicator#common-errors).
    #[doc(alias = "ncclGroupSimulateEnd")]
    pub fn estimate<'a>(
        &'a self,
        record: impl FnOnce(&mut Group<'_, 'a>) -> Result<()>,
    ) -> Result<Duration> {
        self.core.raw.library.ncclGroupSimulateEnd()?;
        let mut batch = Batch::new(None);
        record(&mut batch.group(self))?;
        // NCCL would run the one, and keep the other queued with its pointers for the next group.
        for call in &batch.calls {
            if call.comm.core.raw.is_nonblocking.load(Ordering::Relaxed) {
                let problem = "NCCL makes no estimate on a non-blocking communicator; use another";
                return Err(Error::usage("estimate", problem));
            } else if call.kind.is_made_of_transfers() {
                let problem = format!("NCCL makes no estimate for {}; leave it out", call.name);
                return Err(Error::usage("estimate", problem));
            }
        }
        batch.submit(Purpose::Estimate)
    }

    /// A group that launches each operation at once.
    #[inline]
    pub(crate) fn at_once(&self) -> Group<'_, '_> {
        Group {
            comm: self,
            batch: None,
        }
    }
}

impl<'a> Group<'_, 'a> {
    /// The same group, recording on another communicator or stream.
    ///
    /// # Examples
    ///
    /// Submit operations of two communicators together:
    ///
    /// ```no_run
    /// # fn example(data: &nccl::Communicator, tensor: &nccl::Communicator) -> nccl::Result<()> {
    /// let mut gradients = data.stream().alloc_zeros::<f32>(1024)?;
    /// let mut activations = tensor.stream().alloc_zeros::<f32>(256)?;
    ///
    /// data.group(|group| {
    ///     group.all_reduce_in_place(&mut gradients, nccl::Avg)?;
    ///     group.on(&tensor).all_reduce_in_place(&mut activations, nccl::Sum)
    /// })?;
    /// # Ok(()) }
    /// ```
    pub fn on(&mut self, comm: &'a Communicator) -> Group<'_, 'a> {
        Group {
            comm,
            batch: self.batch.as_deref_mut(),
        }
    }

    #[inline(always)]
    pub(crate) fn read(&mut self, args: Args<'a>, buffer: &'a impl Buffer) -> Result<Lease<'a>> {
        match self.keep(args.name, buffer, false)? {
            Some(lease) => Ok(lease),
            None => args.read(buffer),
        }
    }

    #[inline(always)]
    pub(crate) fn write(
        &mut self,
        args: Args<'a>,
        buffer: &'a mut impl BufferMut,
    ) -> Result<Lease<'a>> {
        match self.keep(args.name, buffer, true)? {
            Some(lease) => Ok(lease),
            None => args.write(buffer),
        }
    }

    /// While a graph of ours is captured, has it keep `buffer` alive.
    #[inline(always)]
    fn keep(
        &mut self,
        name: &'static str,
        buffer: &impl Buffer,
        writes: bool,
    ) -> Result<Option<Lease<'a>>> {
        let Some(kept) = self.batch.as_mut().and_then(|batch| batch.kept.as_mut()) else {
            return Ok(None);
        };
        let lease = buffer.lease(self.comm.stream())?.tentative();
        match buffer.region() {
            Some(region) => kept.push((region, writes)),
            None if !lease.is_tracked() => {}
            None => return Err(needs_shared(name)),
        }
        // SAFETY: the graph keeps the region, and leases it for each replay. Otherwise the memory
        // is unmanaged, and its owner has promised the same.
        Ok(Some(unsafe {
            Lease::unmanaged(lease.ptr(), lease.len(), lease.data_type())
        }))
    }

    #[inline(always)]
    pub(crate) fn push<const N: usize>(
        &mut self,
        call: Call<'a>,
        leases: [Lease<'a>; N],
    ) -> Result<()> {
        match &mut self.batch {
            None => launch(call, leases),
            Some(batch) => {
                batch.calls.push(call);
                batch.leases.extend(leases);
                Ok(())
            }
        }
    }
}

impl fmt::Debug for Group<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("comm", self.comm)
            .finish_non_exhaustive()
    }
}

pub(crate) fn needs_shared(name: &'static str) -> Error {
    let problem = "the buffer is used after this call, so it must be reference-counted; use \
                   `Shared::new(slice)` or `Communicator::alloc`";
    Error::usage(name, problem)
}

/// The operations recorded so far. Their leases end when it is dropped.
pub(crate) struct Batch<'a> {
    pub(crate) calls: Vec<Call<'a>>,
    leases: Vec<Lease<'a>>,
    /// The buffers that a graph must keep alive, and whether it writes each, while one is captured.
    pub(crate) kept: Option<Vec<(Region, bool)>>,
}

thread_local! {
    /// The last batch's allocations, so that groups allocate nothing once warm.
    static SPARE: Cell<(Vec<Call<'static>>, Vec<Lease<'static>>)> =
        const { Cell::new((Vec::new(), Vec::new())) };
}

impl<'a> Batch<'a> {
    pub(crate) fn new(kept: Option<Vec<(Region, bool)>>) -> Self {
        let (calls, leases) = SPARE.try_with(Cell::take).unwrap_or_default();
        Self {
            calls,
            leases,
            kept,
        }
    }

    pub(crate) fn submit(&mut self, purpose: Purpose) -> Result<Duration> {
        submit(&self.calls, &mut self.leases, purpose)
    }

    pub(crate) fn group(&mut self, comm: &'a Communicator) -> Group<'_, 'a> {
        Group {
            comm,
            batch: Some(self),
        }
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        let spare = (
            recycle(take(&mut self.calls)),
            recycle(take(&mut self.leases)),
        );
        let _ = SPARE.try_with(|slot| slot.set(spare));
    }
}

/// Empties a vector and keeps its allocation for a type of the same layout.
pub(crate) fn recycle<A, B>(mut items: Vec<A>) -> Vec<B> {
    items.clear();
    items.into_iter().filter_map(|_| None).collect()
}
