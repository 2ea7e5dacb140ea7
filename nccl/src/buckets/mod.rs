//! Many tensors, few collectives.

mod fill;
mod flat;
mod layout;
mod new;

use std::marker::PhantomData;
use std::sync::atomic::Ordering::Relaxed;

use gpucomm_buffer::{Buffer, BufferMut, Element, Lease, Shared};

use self::fill::{Contents, Fill};
use self::flat::{Flat, Way};
use self::layout::Extent;
use crate::ops::{Args, recycle, same_type};
use crate::{Error, Result};

/// All-reduces many tensors with few collectives, on a side stream.
///
/// The tensors lie in one allocation, cut into buckets. Each bucket is reduced as soon as its
/// tensors and all earlier ones are ready, while the communicator's stream goes on computing. So
/// list them in the order in which they become ready, the same on every rank.
///
/// ```no_run
/// # fn step(comm: &nccl::Communicator) -> nccl::Result<()> {
/// let mut buckets = nccl::Buckets::<f32>::new(comm, &[4096, 1024, 10], nccl::Avg)?;
/// let gradients: Vec<_> = (0..3).map(|i| buckets.tensor(i)).collect::<Result<_, _>>()?;
/// for i in 0..3 {
///     // ... compute gradients[i] on comm.stream() ...
///     buckets.ready(i)?;
/// }
/// buckets.finish()?; // later work on comm.stream() sees the averages
/// # Ok(()) }
/// ```
///
/// For tensors in allocations of their own, use [`pack`](Self::pack) and
/// [`unpack`](Self::unpack), or [`all_reduce`](Self::all_reduce). `T` is their element type, or
/// [`Untyped`](crate::Untyped) for [mixed](Buckets::mixed) ones.
#[derive(Debug)]
pub struct Buckets<T> {
    flat: Flat,
    fills: Vec<Fill>,
    is_first_round: bool,
    /// Whether a round has finished, and no tensor of the next has been given.
    is_finished: bool,
    /// How many tensors at the front are ready in this round.
    leading: usize,
    /// Empty between calls; kept for its allocation.
    leases: Vec<Lease<'static>>,
    element: PhantomData<T>,
}

impl<T: Element> Buckets<T> {
    /// A handle to tensor `index`. Fill it on the communicator's stream.
    ///
    /// From the moment that the tensor is [ready](Self::ready) until the round has
    /// [finished](Self::finish), every use of a handle fails. cudarc's calls can then give only a
    /// CUDA error, so the reason is logged.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if there is no tensor `index`, and [`Error::Buffer`] if it is being
    /// reduced or the CUDA driver fails. See also the [common errors](crate::Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// The handle points into the buckets, so nothing is copied on the way in or out:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let mut buckets = nccl::Buckets::<f32>::new(&comm, &[3], nccl::Sum)?;
    /// let mut gradient = buckets.tensor(0)?;
    ///
    /// stream.memcpy_htod(&[1.0, 2.0, 3.0], &mut gradient)?;
    /// buckets.ready(0)?;
    /// buckets.finish()?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&gradient)?, [2.0, 4.0, 6.0]);
    /// # Ok(()) }
    /// ```
    pub fn tensor(&self, index: usize) -> Result<Shared<T>> {
        self.tensor_as(index)
    }
}

impl<T> Buckets<T> {
    /// As [`tensor`](Self::tensor), for buckets of mixed types.
    ///
    /// # Errors
    ///
    /// Returns [`Error::TypeMismatch`] unless the tensor holds `U`s. It also fails as that method does.
    pub fn tensor_as<U: Element>(&self, index: usize) -> Result<Shared<U>> {
        let (tensor, watch) = (self.extent("tensor", index)?, &self.fills[index].watch);
        same_type("tensor", tensor.data_type, U::TYPE)?;
        watch.admit(false)?;
        Ok(self
            .flat
            .memory
            .slice_as(tensor.bytes.clone())?
            .watched_by(watch))
    }

    /// Says that the work on the communicator's stream so far completes tensor `index`.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if there is no tensor `index`, or it is already ready in this
    /// round. See also the [common errors](crate::Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// With two tensors to a bucket, every second call starts an all-reduce:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// use nccl::{Avg, Buckets};
    ///
    /// let mut buckets = Buckets::<f32>::with_bucket_size(&comm, &[256; 4], Avg, 2048)?;
    /// for layer in 0..4 {
    ///     let gradient = buckets.tensor(layer)?;
    ///     // ... enqueue this layer's backward pass on `stream`, writing `gradient` ...
    ///     buckets.ready(layer)?;
    /// }
    /// buckets.finish()?;
    /// # Ok(()) }
    /// ```
    pub fn ready(&mut self, index: usize) -> Result<()> {
        self.check_unready("ready", index)?;
        let is_ready = |at: &usize| *at == index || self.fills[*at].is_ready();
        let leading = self.leading
            + (self.leading..self.fills.len())
                .take_while(is_ready)
                .count();
        self.flat.with_stream("ready", |_| Ok(()))?;
        self.flat.launch(leading)?;
        self.fills[index].watch.is_reducing.store(true, Relaxed);
        (self.leading, self.is_finished) = (leading, false);
        Ok(())
    }

    /// Copies `src` into tensor `index`, or adds it to what was [accumulated](Self::accumulate), and
    /// says that the tensor is [ready](Self::ready).
    ///
    /// # Errors
    ///
    /// Returns [`Error::Length`] or [`Error::TypeMismatch`] unless `src` has the tensor's length and
    /// type. It also fails as [`ready`](Self::ready) does.
    ///
    /// # Examples
    ///
    /// Hand over each gradient as the framework's backward pass allocates it:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let lengths = [10, 1280];
    /// let mut buckets = nccl::Buckets::<f32>::new(&comm, &lengths, nccl::Avg)?;
    /// for (index, len) in lengths.into_iter().enumerate() {
    ///     let gradient = stream.clone_htod(&vec![comm.rank() as f32; len])?;
    ///     buckets.pack(index, &gradient)?; // `gradient` may be dropped now
    /// }
    /// buckets.finish()?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&buckets.tensor(0)?)?, [0.5; 10]);
    /// # Ok(()) }
    /// ```
    pub fn pack(&mut self, index: usize, src: &impl Buffer<Element = T>) -> Result<()> {
        self.check_unready("pack", index)?;
        self.put_in("pack", index, src)?;
        self.ready(index)
    }

    /// Adds `src` to this round's sum for tensor `index`, and communicates nothing. The round's first
    /// such call replaces what the tensor held.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] for a tensor of FP8. It also fails as [`pack`](Self::pack) does.
    ///
    /// # Examples
    ///
    /// Only the last of four micro-batches starts the collectives:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// let mut buckets = nccl::Buckets::<f32>::new(&comm, &[64], nccl::Avg)?;
    /// for micro_batch in 0..4 {
    ///     let gradient = comm.stream().clone_htod(&[1.0; 64])?;
    ///     match micro_batch {
    ///         3 => buckets.pack(0, &gradient)?,
    ///         _ => buckets.accumulate(0, &gradient)?,
    ///     }
    /// }
    /// buckets.finish()?;
    /// assert_eq!(comm.stream().clone_dtoh(&buckets.tensor(0)?)?, [4.0; 64]);
    /// # Ok(()) }
    /// ```
    pub fn accumulate(&mut self, index: usize, src: &impl Buffer<Element = T>) -> Result<()> {
        const NAME: &str = "accumulate";
        self.check_unready(NAME, index)?;
        self.flat.check_addable(NAME, index)?;
        self.put_in(NAME, index, src)?;
        (self.fills[index].has_sum, self.is_finished) = (true, false);
        Ok(())
    }

    /// Says that this rank has no further gradient for tensor `index` in this round, so that its
    /// bucket need not wait for [`finish`](Self::finish). It counts as zeros, or as what was
    /// [accumulated](Self::accumulate).
    ///
    /// # Errors
    ///
    /// Fails as [`ready`](Self::ready) does.
    pub fn skip(&mut self, index: usize) -> Result<()> {
        self.check_unready("skip", index)?;
        if !self.fills[index].has_sum {
            (self.flat).with_stream("skip", |args| self.flat.zero(args, index))?;
        }
        self.ready(index)
    }

    /// Reduces all that remains, and has the communicator's stream wait for the results. The next
    /// round may then begin. Collective, stream-ordered.
    ///
    /// A tensor that was not packed in this round, and of which no view exists, counts as zeros.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if a tensor has a view, and was filled in earlier rounds but not in
    /// this one. Nothing has then been reduced, and the call can be made again. See also the
    /// [common errors](crate::Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// One `Buckets` serves every step, and `finish` ends each round without blocking the host:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// # let gradients = [stream.alloc_zeros::<f32>(1024)?, stream.alloc_zeros::<f32>(16)?];
    /// let mut buckets = nccl::Buckets::<f32>::new(&comm, &[1024, 16], nccl::Avg)?;
    /// for _ in 0..100 {
    ///     for (index, gradient) in gradients.iter().enumerate() {
    ///         buckets.pack(index, gradient)?;
    ///     }
    ///     buckets.finish()?;
    ///     // ... enqueue the optimizer on `stream`, where it sees the averages ...
    /// }
    /// # Ok(()) }
    /// ```
    pub fn finish(&mut self) -> Result<()> {
        const NAME: &str = "finish";
        self.flat.comm.core.check()?;
        let contents = || self.fills.iter().map(Fill::contents).enumerate();
        if let Some((index, _)) = contents().find(|(_, it)| matches!(it, Contents::Doubtful)) {
            let problem = format!(
                "tensor {index} was filled in an earlier round but not in this one, so it holds the \
                 last sum; call `skip` if it is unused, or `ready` if it is filled"
            );
            return Err(Error::usage(NAME, problem));
        }
        let mut unused = contents().filter(|(_, it)| matches!(it, Contents::Unused));
        self.flat.with_stream(NAME, |args| {
            unused.try_for_each(|(index, _)| self.flat.zero(args, index))
        })?;
        self.flat.launch(self.fills.len())?;
        self.flat.join()?;
        let is_first = std::mem::take(&mut self.is_first_round);
        self.fills
            .iter_mut()
            .for_each(|fill| fill.end_round(is_first));
        (self.leading, self.is_finished) = (0, true);
        Ok(())
    }

    /// Copies tensor `index` into `dst`, after a round has [finished](Self::finish).
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if there is no tensor `index`, if no round has finished, or if
    /// the next one has begun. Returns [`Error::Length`] unless `dst` is as long as the tensor. See
    /// also the [common errors](crate::Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let mut buckets = nccl::Buckets::<f32>::new(&comm, &[2], nccl::Avg)?;
    /// let mut gradient = stream.clone_htod(&[[1.0f32, 2.0], [3.0, 6.0]][comm.rank()])?;
    /// buckets.pack(0, &gradient)?;
    /// buckets.finish()?;
    ///
    /// buckets.unpack(0, &mut gradient)?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&gradient)?, [2.0, 4.0]);
    /// # Ok(()) }
    /// ```
    pub fn unpack(&self, index: usize, dst: &mut impl BufferMut<Element = T>) -> Result<()> {
        const NAME: &str = "unpack";
        self.extent(NAME, index)?;
        if !self.is_finished {
            let problem =
                format!("tensor {index} is not reduced in this round; call `finish` first");
            return Err(Error::usage(NAME, problem));
        }
        self.flat.with_stream(NAME, |args| {
            (self.flat).copy(args, index, &mut [args.write(dst)?], Way::Out, |_| false)
        })
    }

    /// A whole round for tensors in allocations of their own: packs them, reduces them and copies
    /// the results back. Collective, stream-ordered.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Length`] unless `tensors` has the number and the lengths that the buckets
    /// were made for, and [`Error::Usage`] if another round is under way. See also the
    /// [common errors](crate::Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Three tensors take one collective:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let mut gradients = [
    ///     stream.clone_htod(&[1.0f32; 4096])?,
    ///     stream.clone_htod(&[2.0f32; 64])?,
    ///     stream.clone_htod(&[3.0f32; 2])?,
    /// ];
    /// let mut buckets = nccl::Buckets::new(&comm, &[4096, 64, 2], nccl::Sum)?;
    ///
    /// buckets.all_reduce(&mut gradients)?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&gradients[2])?, [6.0, 6.0]);
    /// # Ok(()) }
    /// ```
    pub fn all_reduce(&mut self, tensors: &mut [impl BufferMut<Element = T>]) -> Result<()> {
        const NAME: &str = "Buckets::all_reduce";
        // The leases outlast the calls below, which borrow all of `self`.
        let comm = self.flat.comm.clone();
        let args = Args::new(&comm, NAME)?;
        args.length("tensors", tensors.len(), self.fills.len())?;
        (0..tensors.len()).try_for_each(|index| self.check_unready(NAME, index))?;
        let mut leases: Vec<Lease<'_>> = std::mem::take(&mut self.leases);
        for tensor in tensors {
            leases.push(args.write(tensor)?);
        }
        self.flat.with_stream(NAME, |args| {
            (self.flat).copy(args, 0, &mut leases, Way::In, |at| self.fills[at].has_sum)
        })?;
        self.fills
            .iter()
            .for_each(|fill| fill.watch.written.store(true, Relaxed));
        self.finish()?;
        self.flat.with_stream(NAME, |args| {
            self.flat.copy(args, 0, &mut leases, Way::Out, |_| false)
        })?;
        self.leases = recycle(leases);
        Ok(())
    }

    fn put_in(&self, name: &'static str, index: usize, src: &impl Buffer) -> Result<()> {
        let adds = |index: usize| self.fills[index].has_sum;
        self.flat.with_stream(name, |args| {
            (self.flat).copy(args, index, &mut [args.read(src)?], Way::In, adds)
        })
    }

    fn extent(&self, name: &'static str, index: usize) -> Result<&Extent> {
        self.flat.comm.core.check()?;
        self.flat.layout.tensors.get(index).ok_or_else(|| {
            let count = self.fills.len();
            Error::usage(
                name,
                format!("there is no tensor {index}; use one in 0..{count}"),
            )
        })
    }

    fn check_unready(&self, name: &'static str, index: usize) -> Result<()> {
        self.extent(name, index)?;
        if self.fills[index].is_ready() {
            let problem = format!("tensor {index} is ready already; call `finish` between rounds");
            return Err(Error::usage(name, problem));
        }
        Ok(())
    }
}
