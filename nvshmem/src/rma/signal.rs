//! Signals: words by which one PE tells another that data has arrived.

use std::ffi::c_int;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpucomm_buffer::{Buffer, Element};

use crate::error::{check_disjoint, check_pe};
use crate::ffi::{pointer, raw};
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
    #[doc(alias = "nvshmemx_signal_op_on_stream")]
    pub fn update(&self, op: SignalOp, pe: usize, stream: &Arc<CudaStream>) -> Result<()> {
        let runtime = self.word.runtime();
        let pe = check_pe(pe, runtime.n_pes)?;
        runtime.enter(stream)?;
        let update = runtime.library.nvshmemx_signal_op_on_stream()?;
        let (value, op) = op.to_raw();
        let _calls = runtime.calls.lock();
        // SAFETY: the word is symmetric, and the PE exists.
        unsafe { update(pointer(self.word.address), value, op, pe, raw(stream)) };
        Ok(())
    }

    /// Holds `stream` back until this PE's signal compares so with `value`.
    ///
    /// Stream-ordered. Follow it with [`World::synchronize`](crate::World::synchronize) to wait
    /// with a deadline.
    #[doc(alias = "nvshmemx_signal_wait_until_on_stream")]
    pub fn wait_until(&self, compare: Compare, value: u64, stream: &Arc<CudaStream>) -> Result<()> {
        let runtime = self.word.runtime();
        runtime.require_mps("wait_until")?;
        runtime.enter(stream)?;
        let wait = runtime.library.nvshmemx_signal_wait_until_on_stream()?;
        runtime.world().channel.expect_signals();
        let _calls = runtime.calls.lock();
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
    }

    /// This PE's signal after the work on `stream`.
    ///
    /// Blocking, as [`World::synchronize`](crate::World::synchronize) is.
    #[doc(alias = "nvshmem_signal_fetch")]
    pub fn fetch(&self, stream: &Arc<CudaStream>) -> Result<u64> {
        let mut value = [0];
        self.word.copy_to_host(&mut value, stream)?;
        Ok(value[0])
    }
}

impl<T: Element> Symmetric<T> {
    /// A [`put`](Symmetric::put) that changes `signal` on `pe` once the data has arrived there.
    ///
    /// Stream-ordered.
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
        runtime.enter(stream)?;
        check_disjoint("put_signal", &self.addresses(), &signal.word.addresses())?;
        self.transfer("put_signal", &src.lease(stream)?, pe, |calls, local, pe| {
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
        })?;
        // The receiver waits for the signal even if there was no data to send.
        if self.is_empty() {
            signal.update(op, pe, stream)
        } else {
            Ok(())
        }
    }
}
