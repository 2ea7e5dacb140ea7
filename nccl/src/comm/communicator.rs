//! The communicator: its identity, its streams, and the ways to pause and end it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use cudarc::driver::CudaStream;
use gpucomm_bootstrap::backend::{self, Operation, TrackedStream};

use super::close::Closer;
use super::{Core, OpStream, State, Stop};
use crate::backend::Substitute;
use crate::tuning::RawTuning;
use crate::{Config, Error, Result, Tuning};

/// This rank's end of a group of GPUs, and the stream that its operations run on.
///
/// A clone is another handle to the same communicator. Dropping the last one lets its operations
/// finish and frees it, in the background if that takes over 1.5 s. [`finalize`](Self::finalize)
/// waits for it and reports errors. On a panic or after a failure it is aborted instead.
///
/// # Operations
///
/// Operations are *stream-ordered*: they return once enqueued. Their buffers may be dropped at
/// once, whichever stream owns them. A *collective* is called by every rank, in the same order,
/// with the same counts, type, operator and root. Calls that differ fail the communicator.
///
/// Wait with [`synchronize`](Self::synchronize), which returns the error if a peer fails. cudarc's
/// own waits cannot return it. So a failure holds the stream until a call has returned the error,
/// and ends a process that makes no such call within a [grace period](crate::process::set_grace).
///
/// # Common errors
///
/// Most calls on a communicator, and on the groups, graphs and buckets that are made from it, can
/// return these errors. The `# Errors` section of each method lists what that method adds.
///
/// - [`Error::Job`] if a peer has failed, a deadline has passed, the ranks were found to make
///   different calls, or this process is the child of a `fork`. [`Error::culprit`] gives the rank
///   at fault.
/// - [`Error::Aborted`] if the communicator was aborted, revoked, finalized or replaced.
/// - [`Error::Nccl`] if NCCL returns an error, and [`Error::Cuda`] if the CUDA driver does.
/// - [`Error::Usage`] if the communicator is suspended, or a number is too large for C's `int`.
///
/// An operation on buffers can also return these. It has then submitted nothing, and the
/// communicator stays usable.
///
/// - [`Error::Buffer`] if a buffer belongs to another CUDA context, a [`Dynamic`](crate::Dynamic)
///   buffer is not aligned for its type, or a framework is capturing the stream and its graph
///   [cannot keep the buffer](Self::allow_slices_in_graphs).
/// - [`Error::TypeMismatch`] if the source and the destination are `Dynamic` buffers of different
///   types.
/// - [`Error::Overlap`] if the source and the destination overlap, other than as they do in NCCL's
///   in-place form of the operation.
/// - [`Error::Usage`] if a reduction is given a type that NCCL cannot reduce: a 16-bit integer, FP8
///   on a GPU older than Hopper, or FP8 with [`PreMulSum`](crate::PreMulSum) on a single rank.
/// - [`Error::TooOld`] if a reduction is given FP8, and NCCL is older than 2.24.
///
/// # Threads
///
/// It is `Send + Sync`: each communicator has its own lock, so threads that use different ones do
/// not wait for each other. Only communicators that share resources also share a lock.
///
/// ```
/// fn shareable<T: Send + Sync + 'static>() {}
/// shareable::<nccl::Communicator>();
/// ```
///
/// # About the examples
///
/// In the examples of this crate, `comm` is a communicator of two ranks, and `stream` is
/// `comm.stream()`. Both ranks run the code that is shown.
#[derive(Clone)]
#[doc(alias = "ncclComm_t")]
pub struct Communicator {
    pub(crate) core: Arc<Core>,
    pub(crate) op_stream: OpStream,
    pub(crate) tracked: Arc<TrackedStream>,
    pub(crate) tuning: Option<Arc<RawTuning>>,
    pub(crate) substitute: Option<Arc<dyn Substitute>>,
    /// Whether the program has vouched for the slices that a framework captures.
    pub(crate) allows_slices: bool,
    _closer: Arc<Closer>,
}

impl Communicator {
    pub(crate) fn new(core: Arc<Core>, op_stream: OpStream) -> Self {
        Self {
            tracked: track(&core, &op_stream),
            _closer: Closer::new(&core),
            core,
            op_stream,
            tuning: None,
            substitute: None,
            allows_slices: false,
        }
    }

    /// This rank, from 0.
    #[doc(alias = "ncclCommUserRank")]
    #[inline]
    pub fn rank(&self) -> usize {
        self.core.rank
    }

    /// The number of ranks.
    #[doc(alias = "ncclCommCount")]
    #[inline]
    pub fn size(&self) -> usize {
        self.core.size
    }

    /// What errors call the communicator; see [`Config::name`](crate::Config::name).
    pub fn name(&self) -> String {
        self.core.channel.name()
    }

    /// The settings that it was made with.
    pub fn config(&self) -> &Config {
        &self.core.config
    }

    /// The stream that this handle's operations run on.
    #[doc(alias = "ncclCommCuDevice")]
    #[inline]
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.op_stream.stream
    }

    /// A handle whose operations run on `stream`. It is cheap enough to make for each call.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if `stream` belongs to another CUDA context than the communicator,
    /// and [`Error::Job`] in the child of a `fork`.
    ///
    /// # Examples
    ///
    /// Sum one layer's gradients on a side stream, while the main stream goes on to the next layer:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let side = comm.with_stream(&stream.context().new_stream()?)?;
    ///
    /// let mut gradients = stream.clone_htod(&[1.0f32; 1024])?;
    /// side.all_reduce_in_place(&mut gradients, nccl::Sum)?;
    /// // ... compute the next layer on `stream` ...
    ///
    /// side.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&gradients)?, [2.0; 1024]);
    /// # Ok(()) }
    /// ```
    pub fn with_stream(&self, stream: &Arc<CudaStream>) -> Result<Self> {
        self.core.check_process()?;
        if stream.context() != &self.core.context {
            let (theirs, ours) = (stream.context().ordinal(), self.core.context.ordinal());
            let problem = format!(
                "the stream belongs to a context on GPU {theirs} and the communicator to another \
                 on GPU {ours}; make the stream from `comm.stream().context()`"
            );
            return Err(Error::usage("with_stream", problem));
        }
        Ok(self.with_op_stream(OpStream::new(stream)))
    }

    pub(crate) fn with_op_stream(&self, op_stream: OpStream) -> Self {
        Self {
            tracked: track(&self.core, &op_stream),
            core: self.core.clone(),
            op_stream,
            tuning: self.tuning.clone(),
            substitute: self.substitute.clone(),
            allows_slices: self.allows_slices,
            _closer: self._closer.clone(),
        }
    }

    /// A handle whose collectives use `tuning`. Needs NCCL 2.31.
    ///
    /// # Errors
    ///
    /// Returns [`Error::TooOld`] before NCCL 2.31, and [`Error::Usage`] if a count is too large for
    /// C's `int` or the list of algorithms holds a NUL byte.
    #[doc(alias = "ncclAllReduceConfig")]
    pub fn with_tuning(&self, tuning: &Tuning) -> Result<Self> {
        let mut comm = self.clone();
        comm.tuning = Some(Arc::new(tuning.to_raw(self.core.raw.library)?));
        Ok(comm)
    }

    /// Reports whether the communicator is still healthy. It does not wait.
    ///
    /// # Errors
    ///
    /// Returns one of the [common errors](Communicator#common-errors) if the communicator has
    /// stopped, a peer has failed, or NCCL has met an error in the background.
    ///
    /// # Examples
    ///
    /// Notice a dead peer during a long stretch of work that does not communicate:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let evaluate = |_batch: usize| {};
    /// for batch in 0..1000 {
    ///     comm.check()?;
    ///     evaluate(batch);
    /// }
    /// # Ok(()) }
    /// ```
    #[doc(alias = "ncclCommGetAsyncError")]
    pub fn check(&self) -> Result<()> {
        self.core.check()?;
        self.core
            .poll_background()
            .map_err(|error| self.core.fail(error))
    }

    /// Waits for all operations, then frees the communicator for all its handles. Blocking, and
    /// with some NCCL releases collective.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if a graph, ours or a framework's, still uses the communicator, and
    /// [`Error::Thread`] if the system will not start a thread. See also the
    /// [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(comm: nccl::Communicator) -> nccl::Result<()> {
    /// let mut loss = comm.stream().clone_htod(&[0.25f32])?;
    /// comm.all_reduce_in_place(&mut loss, nccl::Avg)?;
    ///
    /// // A drop could not return the error of that last operation.
    /// comm.finalize()?;
    /// # Ok(()) }
    /// ```
    #[doc(alias("ncclCommFinalize", "ncclCommDestroy"))]
    pub fn finalize(self) -> Result<()> {
        (self.core).refuse_graphs("finalize", |core| {
            core.raw.graphs.load(Ordering::Acquire) > 0
        })?;
        self.core.close()
    }

    /// Ends all operations, on this rank and on its peers, and frees the communicator.
    ///
    /// Any thread may call it, any number of times. Waits and later calls return an error.
    #[doc(alias = "ncclCommAbort")]
    pub fn abort(&self) {
        if !backend::forked() && !self.core.raw.is_freed() {
            self.core
                .refuse_operations(Error::Aborted { how: "aborted" });
            self.core.channel.fail("it aborted the communicator");
            self.core.stop("aborted", Stop::Everything);
        }
    }

    /// Ends this rank's operations, but leaves the communicator fit to [`split`](Self::split) or
    /// [`shrink`](Self::shrink). Blocking; every rank calls it. Needs NCCL 2.28.7.
    ///
    /// An operation that does not finish within a second would leave wrong data. The revoke then
    /// counts as a failure of the communicator, and of all else that this GPU has in flight.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`] before NCCL 2.28.7, [`Error::Usage`] if the communicator is
    /// borrowed, and [`Error::Job`] in the child of a `fork`. Returns [`Error::Aborted`] if the
    /// communicator has been freed, or NCCL could not revoke it.
    #[doc(alias = "ncclCommRevoke")]
    pub fn revoke(&self) -> Result<()> {
        let raw_comm = &self.core.raw;
        self.core.check_process()?;
        raw_comm.library.ncclCommRevoke()?;
        if !raw_comm.is_owned {
            return Err(Error::usage(
                "revoke",
                "the communicator is borrowed; ask its owner",
            ));
        }
        // Operations that are about to finish are no reason to fail the communicator.
        let start = Instant::now();
        while !self.core.channel.gpu().is_idle() && start.elapsed() < Duration::from_secs(1) {
            std::thread::sleep(Duration::from_millis(1));
        }
        if self.core.stop("revoked", Stop::Operations) && !raw_comm.is_freed() {
            return Ok(());
        }
        Err(Error::Aborted { how: "aborted" })
    }

    /// Waits for all operations, then gives NCCL's GPU memory back until [`resume`](Self::resume).
    /// Collective and blocking. Needs NCCL 2.29.7.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`] before NCCL 2.29.7, and [`Error::Usage`] if the communicator is
    /// suspended already or in a framework's graph. See also the [common errors](Communicator#common-errors).
    #[doc(alias = "ncclCommSuspend")]
    pub fn suspend(&self) -> Result<()> {
        let core = &self.core;
        let suspend = core.raw.library.ncclCommSuspend()?;
        // Nothing could refuse its replays.
        core.refuse_graphs("suspend", |core| core.channel.gpu().is_in_graph())?;
        self.begin_change("suspend", State::Active)?;
        core.drain("suspend")?;
        core.call_together("ncclCommSuspend", &[State::Suspended], |raw| {
            // SAFETY: `raw` is locked. No operation is in flight, and the state admits no new one.
            unsafe { suspend(raw, nccl_sys::NCCL_SUSPEND_MEM as _) }
        })
    }

    /// Undoes [`suspend`](Self::suspend). Collective and blocking.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`] before NCCL 2.29.7, and [`Error::Usage`] if the communicator is
    /// not suspended. See also the [common errors](Communicator#common-errors).
    #[doc(alias = "ncclCommResume")]
    pub fn resume(&self) -> Result<()> {
        let core = &self.core;
        let resume = core.raw.library.ncclCommResume()?;
        self.begin_change("resume", State::Suspended)?;
        // SAFETY: `raw` is locked.
        core.call_together("ncclCommResume", &[State::Suspended], |raw| unsafe {
            resume(raw)
        })?;
        let mut state = core.raw.state.lock();
        if *state == State::Suspended {
            *state = State::Active;
            core.is_suspended.store(false, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Notes that an operation is about to be launched on this handle's stream, and holds that back
    /// until the ranks agree on what has been announced.
    #[inline(always)]
    pub(crate) fn before_launch(&self, is_captured: bool) -> Result<()> {
        let channel = &self.core.channel;
        // A call that is held on the stream runs at the release, and NCCL writes straight into a peer's
        // registered buffer, trusting the count. So with those, a call that differs is never launched.
        if is_captured || self.core.has_registered.load(Ordering::Relaxed) {
            channel.await_agreement()?;
        }
        if self.substitute.is_some() {
            self.follow_last_kernel(is_captured)?;
        }
        if !is_captured {
            channel.gpu().follow_other_threads(&self.tracked)?;
            channel.gpu().before_launch(&self.tracked, Some(0));
            channel.hold_until_agreed(&self.tracked)?;
        }
        Ok(())
    }

    /// Fails if a failure has overtaken the launch.
    #[inline(always)]
    pub(crate) fn after_launch(&self, is_captured: bool) -> Result<()> {
        if self.substitute.is_some() {
            self.note_kernel(is_captured)?;
        }
        Ok(match is_captured {
            true => self.core.channel.check_own(),
            false => self.core.channel.after_launch(&self.tracked, Some(0)),
        }?)
    }

    /// Starts a suspend or a resume. No operation is admitted during either.
    fn begin_change(&self, name: &'static str, from: State) -> Result<()> {
        self.core.check()?;
        let mut state = self.core.lock(&self.core.raw.state, name)?;
        self.core.check_state(name, *state, &[from])?;
        *state = State::Suspended;
        self.core.is_suspended.store(true, Ordering::Relaxed);
        drop(state);
        Ok(self.core.channel.begin(&Operation::named(name))?)
    }
}

fn track(core: &Core, OpStream { stream, raw }: &OpStream) -> Arc<TrackedStream> {
    // SAFETY: a borrowed stream outlives the last handle, whose drop closes the streams.
    unsafe { core.channel.gpu().stream(stream, *raw) }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if backend::forked() {
            // A child must not destroy the stream.
            std::mem::forget((self.op_stream.clone(), self.tracked.clone()));
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("name", &self.name())
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("device", &self.core.context.ordinal())
            .finish_non_exhaustive()
    }
}
