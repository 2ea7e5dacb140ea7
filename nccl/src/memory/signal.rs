//! One-sided signals.

use gpucomm_bootstrap::backend::{Direction, Operation};
use nccl_sys::{ncclComm_t, ncclResult_t, ncclWaitSignalDesc_t};

use crate::library::c_int;
use crate::ops::{Args, abandon};
use crate::{Communicator, Error, Result};

/// One of the counters through which two ranks signal each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Signal {
    peer: usize,
    index: usize,
    context: usize,
}

impl Signal {
    /// The first signal shared with `peer`.
    pub fn peer(peer: usize) -> Self {
        Self {
            peer,
            index: 0,
            context: 0,
        }
    }

    /// Another signal, below [`Config::rma_signals`](crate::Config::rma_signals).
    pub fn index(self, index: usize) -> Self {
        Self { index, ..self }
    }

    /// Another context, below [`Config::rma_contexts`](crate::Config::rma_contexts).
    pub fn context(self, context: usize) -> Self {
        Self { context, ..self }
    }

    pub(super) fn to_raw(self, args: Args<'_>, count: usize) -> Result<ncclWaitSignalDesc_t> {
        Ok(ncclWaitSignalDesc_t {
            opCnt: c_int(args.name, count)?,
            peer: c_int(args.name, args.rank(self.peer)?)?,
            sigIdx: c_int(args.name, self.index)?,
            ctx: c_int(args.name, self.context)?,
        })
    }
}

impl Communicator {
    /// Adds one to a signal on its peer. Stream-ordered. Needs NCCL 2.29.2.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`] before NCCL 2.29.2, and [`Error::Rank`] if the signal's peer does
    /// not exist. See also the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Tell the producer that its last message has been consumed:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// use nccl::Signal;
    ///
    /// let (producer, consumer) = (0, 1);
    /// if comm.rank() == consumer {
    ///     // ... enqueue the work that reads the window ...
    ///     comm.signal(Signal::peer(producer))?;
    /// } else {
    ///     comm.wait_signal(Signal::peer(consumer), 1)?;
    ///     // ... put the next message ...
    /// }
    /// # Ok(()) }
    /// ```
    #[doc(alias = "ncclSignal")]
    pub fn signal(&self, signal: Signal) -> Result<()> {
        let send = self.core.raw.library.ncclSignal()?;
        let to = signal.to_raw(Args::new(self, "signal")?, 1)?;
        self.one_sided("ncclSignal", to, Direction::Send, |raw| {
            // SAFETY: `raw` is locked, and the stream is its own.
            unsafe {
                send(
                    to.peer,
                    to.sigIdx,
                    to.ctx,
                    0,
                    raw,
                    self.op_stream.raw.cast(),
                )
            }
        })
    }

    /// Holds the stream until `count` more of `signal` have come from its peer, with the data that
    /// was put before them. Stream-ordered. Needs NCCL 2.29.2.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`] before NCCL 2.29.2, and [`Error::Rank`] if the signal's peer does
    /// not exist. See also the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Each put adds one to the signal, so one wait covers four chunks:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// use nccl::{Signal, WindowOptions};
    ///
    /// let mut memory = comm.alloc::<f32>(4 * 256)?;
    /// let window = comm.window(&mut memory, WindowOptions::symmetric())?;
    /// if comm.rank() == 0 {
    ///     for start in [0, 256, 512, 768] {
    ///         window.put(&memory.slice(start..start + 256)?, start, Signal::peer(1))?;
    ///     }
    /// } else {
    ///     comm.wait_signal(Signal::peer(0), 4)?; // later work on the stream sees all four
    /// }
    /// # Ok(()) }
    /// ```
    #[doc(alias = "ncclWaitSignal")]
    pub fn wait_signal(&self, signal: Signal, count: usize) -> Result<()> {
        let wait = self.core.raw.library.ncclWaitSignal()?;
        let mut from = signal.to_raw(Args::new(self, "wait_signal")?, count)?;
        if count == 0 {
            return Ok(());
        }
        // SAFETY: `raw` is locked, the stream is its own, and NCCL copies the descriptor.
        self.one_sided("ncclWaitSignal", from, Direction::Receive, |raw| unsafe {
            wait(1, &mut from, raw, self.op_stream.raw.cast())
        })
    }

    /// Launches an operation that sends `signals` or waits for them. The job only counts those,
    /// since the peer makes no matching call.
    pub(super) fn one_sided(
        &self,
        name: &'static str,
        signals: ncclWaitSignalDesc_t,
        direction: Direction,
        call: impl FnOnce(ncclComm_t) -> ncclResult_t,
    ) -> Result<()> {
        let graph = self.foreign_graph()?;
        graph.iter().try_for_each(|graph| self.enter_graph(graph))?;
        let operation = Operation {
            count: signals.opCnt as usize,
            ..Operation::named(name)
        };
        let channel = &self.core.channel;
        let counted = channel.begin_signals(operation, signals.peer as usize, direction);
        counted
            .map_err(Error::from)
            .and_then(|()| {
                self.core.locked(name, || {
                    self.before_launch(graph.is_some())?;
                    let (raw, give_up) = (&self.core.raw, || self.core.check_own());
                    // SAFETY: the communicator is locked and active.
                    unsafe { raw.poll_until_done(name, call(raw.ptr), give_up) }?;
                    self.after_launch(graph.is_some())
                })
            })
            .map_err(|error| abandon([&*self.core], error))
    }
}
