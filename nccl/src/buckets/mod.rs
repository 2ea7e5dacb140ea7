//! Many tensors, few collectives.

mod fill;
mod layout;
mod pack;

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::{CudaStream, result};
use gpucomm_bootstrap::backend;
use gpucomm_buffer::stream::{on_any_thread, order};
use gpucomm_buffer::{Buffer, BufferMut, Element, Lease, Shared};

use self::fill::{Contents, Fill};
use self::layout::Layout;
use self::pack::{Packer, Transfer};
use crate::comm::Background;
use crate::ops::{Args, recycle};
use crate::{Communicator, Error, ReduceOp, Result};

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
/// [`unpack`](Self::unpack), or [`all_reduce`](Self::all_reduce).
#[derive(Debug)]
pub struct Buckets<T: Element> {
    comm: Communicator,
    side: Communicator,
    op: ReduceOp,
    flat: Shared<T>,
    base: u64,
    layout: Layout,
    fills: Vec<Fill>,
    is_first_round: bool,
    /// Whether a round has finished, and no tensor of the next is ready.
    is_finished: bool,
    /// How many tensors at the front are ready, and how many buckets are launched, in this round.
    leading: usize,
    launched: usize,
    packer: Packer,
    /// Empty between calls; kept for its allocation.
    leases: Vec<Lease<'static>>,
}

#[derive(Clone, Copy)]
enum Way {
    In,
    Out,
}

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
        const NAME: &str = "Buckets::new";
        comm.core.check()?;
        if comm.op_stream.is_borrowed() {
            return Err(Error::usage(
                NAME,
                "the stream is borrowed; use a handle on a cudarc stream",
            ));
        }
        let too_large = || Error::usage(NAME, "the lengths add up to more than memory can hold");
        let layout = Layout::new(lengths, size_of::<T>(), bytes, &comm.core.buckets);
        let layout = layout.ok_or_else(too_large)?;
        // A context's first stream and a new module wait for the whole GPU, which a failure may hold.
        let context = comm.core.context.clone();
        let made = Background::start(move || Ok((context.new_stream()?, Packer::new(&context))))?;
        let (side, packer) = comm.core.channel.wait(NAME, None, || made.poll())?;
        let side = comm.with_stream(&side)?;
        let flat = Shared::new(
            comm.stream()
                .alloc_zeros(layout.tensors.last().map_or(0, |last| last.end))?,
        );
        let base = flat.lease(comm.stream())?.ptr();
        Ok(Self {
            comm: comm.clone(),
            side,
            op,
            flat,
            base,
            fills: lengths.iter().map(|_| Fill::default()).collect(),
            is_first_round: true,
            is_finished: false,
            layout,
            leading: 0,
            launched: 0,
            packer,
            leases: Vec::new(),
        })
    }

    /// A handle to tensor `index`. Fill it on the communicator's stream.
    ///
    /// From the moment that the tensor is [ready](Self::ready) until the round has
    /// [finished](Self::finish), every use of a handle fails. cudarc's calls can then give only a
    /// CUDA error, so the reason is logged.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if there is no tensor `index`, and [`Error::Buffer`] if it is being
    /// reduced or the CUDA driver fails. See also the [common errors](Communicator#common-errors).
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
        self.comm.core.check()?;
        let (range, watch) = (self.range("tensor", index)?, &self.fills[index].watch);
        watch.admit(false)?;
        Ok(self.flat.slice(range)?.watched_by(watch))
    }

    /// Says that the work on the communicator's stream so far completes tensor `index`.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if there is no tensor `index`, or it is already ready in this
    /// round. See also the [common errors](Communicator#common-errors).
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
        self.launch(leading)?;
        self.fills[index].watch.is_reducing.store(true, Relaxed);
        (self.leading, self.is_finished) = (leading, false);
        Ok(())
    }

    /// Copies `src` into tensor `index`, and says that it is [ready](Self::ready).
    ///
    /// # Errors
    ///
    /// Returns [`Error::Length`] unless `src` is as long as the tensor. It also fails as
    /// [`ready`](Self::ready) does.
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
        const NAME: &str = "pack";
        self.check_unready(NAME, index)?;
        let src = src.lease(self.comm.stream())?.tentative();
        self.copy(NAME, index, &mut [src], Way::In)?;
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
    /// [common errors](Communicator#common-errors).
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
        self.prepare(NAME)?;
        let rest = self
            .layout
            .buckets
            .get(self.launched)
            .map_or(self.fills.len(), |next| next.start);
        let contents =
            || (rest..self.fills.len()).map(|index| (index, self.fills[index].contents()));
        if let Some((index, _)) = contents().find(|(_, it)| matches!(it, Contents::Doubtful)) {
            let problem = format!(
                "tensor {index} was filled in an earlier round but not in this one, so it holds the \
                 last sum; zero it through its view, or call `ready` if it is filled"
            );
            return Err(Error::usage(NAME, problem));
        }
        for (index, _) in contents().filter(|(_, it)| matches!(it, Contents::Unused)) {
            let bytes = self.layout.tensors[index].len() * size_of::<T>();
            // SAFETY: the tensor lies in `flat`, which is freed in the order of this stream.
            unsafe {
                result::memset_d8_async(self.address(index), 0, bytes, self.comm.op_stream.raw)
            }?;
        }
        self.launch(self.layout.tensors.len())?;
        self.join()?;
        let is_first = std::mem::take(&mut self.is_first_round);
        self.fills
            .iter_mut()
            .for_each(|fill| fill.end_round(is_first));
        (self.leading, self.launched, self.is_finished) = (0, 0, true);
        Ok(())
    }

    /// Copies tensor `index` into `dst`, after a round has [finished](Self::finish).
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if there is no tensor `index`, if no round has finished, or if
    /// the next one has begun. Returns [`Error::Length`] unless `dst` is as long as the tensor. See
    /// also the [common errors](Communicator#common-errors).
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
        self.comm.core.check()?;
        self.range(NAME, index)?;
        if !self.is_finished {
            let problem =
                format!("tensor {index} is not reduced in this round; call `finish` first");
            return Err(Error::usage(NAME, problem));
        }
        let dst = dst.lease_mut(self.comm.stream())?.tentative();
        self.copy(NAME, index, &mut [dst], Way::Out)
    }

    /// A whole round for tensors in allocations of their own: packs them, reduces them and copies
    /// the results back. Collective, stream-ordered.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Length`] unless `tensors` has the number and the lengths that the buckets
    /// were made for, and [`Error::Usage`] if another round is under way. See also the
    /// [common errors](Communicator#common-errors).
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
        self.args(NAME)
            .length("tensors", tensors.len(), self.layout.tensors.len())?;
        (0..tensors.len()).try_for_each(|index| self.check_unready(NAME, index))?;
        let stream = self.comm.stream().clone();
        let mut leases: Vec<Lease<'_>> = std::mem::take(&mut self.leases);
        for tensor in tensors {
            leases.push(tensor.lease_mut(&stream)?.tentative());
        }
        self.copy(NAME, 0, &mut leases, Way::In)?;
        self.fills
            .iter()
            .for_each(|fill| fill.watch.written.store(true, Relaxed));
        self.finish()?;
        self.copy(NAME, 0, &mut leases, Way::Out)?;
        self.leases = recycle(leases);
        Ok(())
    }

    /// Copies between leased buffers and the tensors from `first` on, of which there are enough.
    fn copy(
        &self,
        name: &'static str,
        first: usize,
        leases: &mut [Lease<'_>],
        way: Way,
    ) -> Result<()> {
        self.prepare(name)?;
        for (lease, range) in leases.iter().zip(&self.layout.tensors[first..]) {
            self.args(name)
                .length("a tensor", lease.len(), range.len())?;
        }
        leases.iter_mut().for_each(Lease::confirm);
        let transfers = leases.iter().zip(first..).map(|(lease, index)| {
            let (src, dst) = match way {
                Way::In => (lease.ptr(), self.address(index)),
                Way::Out => (self.address(index), lease.ptr()),
            };
            Transfer {
                src,
                dst,
                bytes: lease.num_bytes() as u64,
            }
        });
        // SAFETY: the lengths match, the tensors are leased to this stream, and `flat` is freed in
        // its order.
        Ok(unsafe { self.packer.copy(transfers, self.comm.op_stream.raw) }?)
    }

    /// Launches the buckets that lie within the first `ready` tensors.
    fn launch(&mut self, ready: usize) -> Result<()> {
        let due = self.layout.buckets[self.launched..]
            .iter()
            .take_while(|it| it.end <= ready)
            .count();
        if due == 0 {
            return Ok(());
        }
        self.prepare("Buckets")?;
        // SAFETY: the handles keep their streams alive, in one context.
        unsafe {
            order(
                &self.comm.core.context,
                self.comm.op_stream.raw,
                self.side.op_stream.raw,
            )
        }?;
        for bucket in &self.layout.buckets[self.launched..][..due] {
            let len =
                self.layout.tensors[bucket.end - 1].end - self.layout.tensors[bucket.start].start;
            let mut bucket = Bucket::<T>(self.address(bucket.start), len, PhantomData);
            let memory = Some(&self.layout.identify(self.launched));
            (self.side.at_once()).all_reduce_as("all_reduce", memory, &mut bucket, self.op)?;
            self.launched += 1;
        }
        Ok(())
    }

    fn join(&self) -> Result<()> {
        self.comm.core.check_process()?;
        let home = on_any_thread(self.comm.op_stream.raw);
        // SAFETY: the handles keep their streams alive, in one context.
        Ok(unsafe { order(&self.comm.core.context, self.side.op_stream.raw, home) }?)
    }

    fn prepare(&self, name: &'static str) -> Result<()> {
        self.comm.core.check_ready(name)?;
        self.comm.core.context.bind_to_thread()?;
        self.comm.op_stream.refuse_capture()
    }

    fn args(&self, name: &'static str) -> Args<'_> {
        Args {
            comm: &self.comm,
            name,
        }
    }

    fn address(&self, index: usize) -> u64 {
        self.base + (self.layout.tensors[index].start * size_of::<T>()) as u64
    }

    fn range(&self, name: &'static str, index: usize) -> Result<Range<usize>> {
        self.layout.tensors.get(index).cloned().ok_or_else(|| {
            let count = self.layout.tensors.len();
            Error::usage(
                name,
                format!("there is no tensor {index}; use one in 0..{count}"),
            )
        })
    }

    fn check_unready(&self, name: &'static str, index: usize) -> Result<()> {
        self.comm.core.check()?;
        self.range(name, index)?;
        if self.fills[index].is_ready() {
            let problem = format!("tensor {index} is ready already; call `finish` between rounds");
            return Err(Error::usage(name, problem));
        }
        Ok(())
    }
}

impl<T: Element> Drop for Buckets<T> {
    fn drop(&mut self) {
        if backend::forked() || self.join().is_err() {
            // The side stream may still be using the memory.
            std::mem::forget(self.flat.region());
        }
    }
}

/// The address and the length of one bucket.
struct Bucket<T>(u64, usize, PhantomData<T>);

// SAFETY: the lease has the bucket's length and type.
unsafe impl<T: Element> Buffer for Bucket<T> {
    type Element = T;

    fn element_count(&self) -> usize {
        self.1
    }

    fn lease<'a>(&'a self, _: &'a CudaStream) -> Result<Lease<'a>, gpucomm_buffer::Error> {
        // SAFETY: a bucket lies in `flat`, whose stream `join` holds back before any free.
        Ok(unsafe { Lease::unordered(self.0, self.1, T::TYPE) })
    }
}

// SAFETY: every bit pattern is a valid `Element`.
unsafe impl<T: Element> BufferMut for Bucket<T> {
    fn lease_mut<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> Result<Lease<'a>, gpucomm_buffer::Error> {
        Buffer::lease(self, stream)
    }
}
