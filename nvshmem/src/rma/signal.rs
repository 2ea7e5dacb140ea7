//! Signals: words by which one PE tells another that data has arrived.

use std::ffi::c_int;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpucomm_buffer::{Buffer, Element};

use crate::error::{check_disjoint, check_pe};
use crate::ffi::{pointer, raw};
use crate::runtime::{SIGNALS, Target};
use crate::{Compare, Result, Symmetric};

/// How a [`Signal`] changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SignalOp {
    /// It takes this value.
    Set(u64),
    /// It grows by this value, atomically with respect to other additions.
    Add(u64),
}

impl SignalOp {
    /// On some systems NVSHMEM would leave a graph the address of the value on the host's stack.
    fn avoids_library(self, target: Target<'_>, pe: usize) -> bool {
        let is_mapped = || target.runtime.is_mapped.get(pe) == Some(&true);
        matches!(self, Self::Set(_)) && target.capture.is_some() && is_mapped()
    }

    /// The value and the operator as C takes them.
    fn to_raw(self) -> (u64, c_int) {
        match self {
            Self::Set(value) => (value, 9),
            Self::Add(value) => (value, 10),
        }
    }
}

/// A symmetric 64-bit word that other PEs update and this PE waits on.
///
/// Make one with [`Symmetric::signal`].
#[derive(Clone, Debug)]
pub struct Signal {
    pub(crate) word: Symmetric<u64>,
}

impl Symmetric<u64> {
    /// The element at `index` as a signal. It keeps the memory alive.
    ///
    /// # Errors
    ///
    /// Returns [`Error::OutOfRange`](crate::Error::OutOfRange) if there is no element `index`.
    ///
    /// # Examples
    ///
    /// One allocation holds a signal for each micro-batch:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let words = world.alloc::<u64>(8)?;
    ///
    /// let arrived: Vec<_> = (0..8).map(|index| words.signal(index)).collect::<Result<_, _>>()?;
    /// assert_eq!(arrived[7].fetch(&stream)?, 0);
    /// # Ok(()) }
    /// ```
    pub fn signal(&self, index: usize) -> Result<Signal> {
        Ok(Signal {
            word: self.slice(index..=index)?,
        })
    }
}

impl Signal {
    /// Changes the signal on `pe`.
    ///
    /// Stream-ordered. To order it after a put, use [`Symmetric::put_signal`] or a
    /// [fence](crate::World::fence).
    ///
    /// # Errors
    ///
    /// Returns [`Error::NoSuchPe`](crate::Error::NoSuchPe) if there is no PE `pe`. See also the
    /// [common errors](crate::World#common-errors).
    ///
    /// # Examples
    ///
    /// Every PE reports to PE 0, which waits until it has counted them all:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// use nvshmem::{Compare, SignalOp};
    ///
    /// let finished = world.alloc::<u64>(1)?.signal(0)?;
    ///
    /// finished.update(SignalOp::Add(1), 0, &stream)?;
    /// if world.my_pe() == 0 {
    ///     finished.wait_until(Compare::Eq, world.n_pes() as u64, &stream)?;
    ///     assert_eq!(finished.fetch(&stream)?, 2);
    /// }
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmemx_signal_op_on_stream")]
    pub fn update(&self, op: SignalOp, pe: usize, stream: &Arc<CudaStream>) -> Result<()> {
        let runtime = self.word.runtime();
        let pe = check_pe(pe, runtime.n_pes)?;
        let target = runtime.enter(stream)?;
        self.word.name_on(target)?;
        if let (SignalOp::Set(value), true) = (op, op.avoids_library(target, pe as usize)) {
            return self.word.put_through_word(value, pe, target);
        }
        let update = runtime.library.nvshmemx_signal_op_on_stream()?;
        let (value, op) = op.to_raw();
        target.enqueue(None, |_| {
            // SAFETY: the word is symmetric, and the PE exists.
            unsafe { update(pointer(self.word.address), value, op, pe, raw(stream)) };
            Ok(())
        })
    }

    /// Holds `stream` back until this PE's signal compares so with `value`.
    ///
    /// Stream-ordered. Follow it with [`World::synchronize`](crate::World::synchronize) to wait
    /// with a deadline.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NeedsMps`](crate::Error::NeedsMps) if PEs share a GPU without MPS. See also
    /// the [common errors](crate::World#common-errors).
    ///
    /// # Examples
    ///
    /// A signal that counts the steps needs no reset. Wait for it with `Ge`, since the sender may
    /// be further on by then:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// use nvshmem::{Compare, SignalOp};
    ///
    /// let peers_step = world.alloc::<u64>(1)?.signal(0)?;
    /// for step in 1..=10 {
    ///     // ... enqueue this step's work on `stream` ...
    ///     peers_step.update(SignalOp::Add(1), 1 - world.my_pe(), &stream)?;
    ///     peers_step.wait_until(Compare::Ge, step, &stream)?;
    /// }
    /// world.synchronize(&stream)?;
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmemx_signal_wait_until_on_stream")]
    pub fn wait_until(&self, compare: Compare, value: u64, stream: &Arc<CudaStream>) -> Result<()> {
        let runtime = self.word.runtime();
        runtime.require_mps("wait_until")?;
        let target = runtime.enter(stream)?;
        self.word.name_on(target)?;
        let wait = runtime.library.nvshmemx_signal_wait_until_on_stream()?;
        runtime.world().channel.expect_signals();
        target.enqueue(SIGNALS, |_| {
            // SAFETY: the word is symmetric, and the run is not limited.
            unsafe {
                wait(
                    pointer(self.word.address),
                    compare as c_int,
                    value,
                    raw(stream),
                )
            };
            Ok(())
        })
    }

    /// This PE's signal after the work on `stream`.
    ///
    /// Blocking, as [`World::synchronize`](crate::World::synchronize) is.
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](crate::World#common-errors).
    ///
    /// # Examples
    ///
    /// Look whether another PE has asked to stop, without waiting for it to ask:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let stop = world.alloc::<u64>(1)?.signal(0)?;
    /// if world.my_pe() == 0 {
    ///     stop.update(nvshmem::SignalOp::Set(1), 1, &stream)?;
    /// }
    /// world.barrier_all(&stream)?;
    ///
    /// assert_eq!(stop.fetch(&stream)?, [0, 1][world.my_pe()]);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_signal_fetch")]
    pub fn fetch(&self, stream: &Arc<CudaStream>) -> Result<u64> {
        let mut value = [0];
        self.word.read_unordered(&mut value, stream)?;
        Ok(value[0])
    }
}

impl<T: Element> Symmetric<T> {
    /// A [`put`](Symmetric::put) that changes `signal` on `pe` once the data has arrived there.
    ///
    /// Stream-ordered.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Overlap`](crate::Error::Overlap) if `signal` lies among the elements that
    /// are written. It also fails as [`put`](Symmetric::put) does.
    ///
    /// # Examples
    ///
    /// The first stage of a pipeline hands its activations to the second, with no barrier:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// use nvshmem::{Compare, SignalOp};
    ///
    /// let activations = world.alloc::<f32>(1024)?;
    /// let arrived = world.alloc::<u64>(1)?.signal(0)?;
    /// if world.my_pe() == 0 {
    ///     activations.copy_from_host(&[0.5; 1024], &stream)?;
    ///     activations.put_signal(&activations, &arrived, SignalOp::Set(1), 1, &stream)?;
    /// } else {
    ///     arrived.wait_until(Compare::Eq, 1, &stream)?;
    ///     assert_eq!(activations.to_vec(&stream)?, [0.5; 1024]);
    /// }
    /// # Ok(()) }
    /// ```
    #[doc(
        alias = "nvshmem_put_signal",
        alias = "nvshmemx_putmem_signal_on_stream"
    )]
    pub fn put_signal(
        &self,
        src: &impl Buffer<Element = T>,
        signal: &Signal,
        op: SignalOp,
        pe: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        self.put_and_signal(src, signal, op, pe, stream, true)
    }

    /// A [`put_nbi`](Symmetric::put_nbi) that changes `signal` on `pe` once the data has arrived
    /// there.
    ///
    /// # Errors
    ///
    /// Fails as [`put_signal`](Symmetric::put_signal) does.
    ///
    /// # Examples
    ///
    /// Four chunks travel at once, and the signal counts those that have arrived:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// use nvshmem::{Compare, SignalOp};
    ///
    /// let (outbox, inbox) = (world.alloc::<u32>(4 * 256)?, world.alloc::<u32>(4 * 256)?);
    /// let chunks = world.alloc::<u64>(1)?.signal(0)?;
    /// let peer = 1 - world.my_pe();
    /// outbox.copy_from_host(&[world.my_pe() as u32; 4 * 256], &stream)?;
    ///
    /// for start in [0, 256, 512, 768] {
    ///     let (src, dst) = (outbox.slice(start..start + 256)?, inbox.slice(start..start + 256)?);
    ///     dst.put_signal_nbi(&src, &chunks, SignalOp::Add(1), peer, &stream)?;
    /// }
    /// world.quiet(&stream)?; // later work may reuse `outbox`
    /// chunks.wait_until(Compare::Eq, 4, &stream)?;
    /// assert_eq!(inbox.to_vec(&stream)?, [peer as u32; 4 * 256]);
    /// # Ok(()) }
    /// ```
    #[doc(
        alias = "nvshmem_put_signal_nbi",
        alias = "nvshmemx_putmem_signal_nbi_on_stream"
    )]
    pub fn put_signal_nbi(
        &self,
        src: &Self,
        signal: &Signal,
        op: SignalOp,
        pe: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        self.put_and_signal(src, signal, op, pe, stream, false)
    }

    /// `src` must be symmetric unless the put `is_blocking`.
    fn put_and_signal(
        &self,
        src: &impl Buffer<Element = T>,
        signal: &Signal,
        op: SignalOp,
        pe: usize,
        stream: &Arc<CudaStream>,
        is_blocking: bool,
    ) -> Result<()> {
        let (runtime, library) = (self.runtime(), self.runtime().library);
        let target = runtime.enter(stream)?;
        self.name_on(target)
            .and_then(|()| signal.word.name_on(target))?;
        let is_blocking = is_blocking || target.capture.is_some();
        // Over a network, NVSHMEM's non-blocking call lets the signal pass the data.
        let is_blocking = is_blocking || runtime.is_mapped.get(pe) == Some(&false);
        check_disjoint("put_signal", &self.addresses(), &signal.word.addresses())?;
        if op.avoids_library(target, pe) {
            self.put(src, pe, stream)?;
            return signal.update(op, pe, stream);
        }
        self.transfer(
            "put_signal",
            target.read(src)?,
            pe,
            target,
            |calls, local, pe| {
                let put = if is_blocking {
                    library.nvshmemx_putmem_signal_on_stream()?
                } else {
                    calls.start_transfer(library, stream)?;
                    library.nvshmemx_putmem_signal_nbi_on_stream()?
                };
                let (to, word) = (pointer(self.address), pointer(signal.word.address));
                let (value, op) = op.to_raw();
                // SAFETY: `transfer` has checked both ranges and the PE, and the word is symmetric. The
                // lease keeps the source of a blocking put, and the heap that of any other.
                unsafe {
                    put(
                        to,
                        pointer(local),
                        self.num_bytes(),
                        word,
                        value,
                        op,
                        pe,
                        raw(stream),
                    )
                };
                Ok(())
            },
        )?;
        // The receiver waits for the signal even if there was no data to send.
        if self.is_empty() {
            signal.update(op, pe, stream)
        } else {
            Ok(())
        }
    }
}
