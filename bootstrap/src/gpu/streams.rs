//! Where on each stream the work of each communicator or team ends.
//!
//! Recording an event after every operation would cost too much. So work counts as reaching to the
//! end of its stream until another owner launches there, another thread takes up a stream, or somebody
//! asks. It gets its marker then. Only its own thread can mark a per-thread stream without tying all of
//! those together, so work there gets its marker at once.

use std::sync::{
    Arc, Weak,
    atomic::{
        AtomicU64, AtomicUsize,
        Ordering::{Relaxed, SeqCst},
    },
};

use cudarc::driver::{
    CudaStream, DriverError,
    sys::{CUresult, CUstream},
};
use gpucomm_buffer::stream::{
    Marker, StreamId, bind, is_captured, is_per_thread, on_any_thread, thread_key,
};
use parking_lot::Mutex;

use super::told::Caller;

type Result<T> = std::result::Result<T, DriverError>;

/// Whose work it is: a user of the GPU in the upper half, and one of its teams in the lower.
pub(super) type Owner = u64;

const NOBODY: Owner = 0;

/// How many markers a stream keeps for later use.
const KEPT_MARKERS: usize = 16;

static STREAMS: Mutex<Vec<Weak<TrackedStream>>> = Mutex::new(Vec::new());

/// A stream that operations are launched on.
#[derive(Debug)]
pub struct TrackedStream {
    stream: Arc<CudaStream>,
    /// The same stream as the library is given it, unless one is borrowed from another framework.
    raw: CUstream,
    /// The owner whose work is known to reach to the end of the stream.
    last: AtomicU64,
    /// The thread that launched it.
    last_thread: AtomicUsize,
    work: Mutex<Vec<Work>>,
    /// Markers to use again once nobody else has them, so that a warm step allocates nothing.
    markers: Mutex<Vec<Arc<Marker>>>,
    /// The address and the value that the stream has last been made to wait for at a gate.
    pub(super) last_gate: Mutex<(StreamId, u64, u32)>,
}

// SAFETY: CUDA streams may be used from any thread.
unsafe impl Send for TrackedStream {}
// SAFETY: as above.
unsafe impl Sync for TrackedStream {}

#[derive(Debug)]
struct Work {
    owner: Owner,
    stream: StreamId,
    caller: Caller,
    /// Whether it may reach beyond `end`, to the end of the stream.
    is_open: bool,
    end: Option<Arc<Marker>>,
}

impl TrackedStream {
    /// # Safety
    ///
    /// `raw` is a stream of the same context as `stream`. It lives until all work on it is closed,
    /// and no call launches there or marks it afterwards.
    pub(super) unsafe fn find(stream: &Arc<CudaStream>, raw: CUstream) -> Arc<Self> {
        let mut streams = STREAMS.lock();
        streams.retain(|known| known.strong_count() > 0);
        let is_it = |known: &Arc<Self>| known.is(stream, raw);
        streams
            .iter()
            .filter_map(Weak::upgrade)
            .find(is_it)
            .unwrap_or_else(|| {
                let (stream, last, work) =
                    (Arc::clone(stream), AtomicU64::new(NOBODY), Mutex::default());
                let new = Arc::new(Self {
                    stream,
                    raw,
                    last,
                    last_thread: AtomicUsize::new(0),
                    work,
                    markers: Mutex::default(),
                    last_gate: Mutex::default(),
                });
                streams.push(Arc::downgrade(&new));
                new
            })
    }

    pub(super) fn is(&self, stream: &CudaStream, raw: CUstream) -> bool {
        self.raw == raw
            && self.stream.cu_stream() == stream.cu_stream()
            && self.stream.context() == stream.context()
    }

    pub(super) fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// The stream that the library is given.
    #[inline]
    pub fn raw(&self) -> CUstream {
        self.raw
    }

    /// Whether another framework owns the stream.
    #[inline]
    pub fn is_borrowed(&self) -> bool {
        self.raw != self.stream.cu_stream()
    }

    /// Whether it is another stream on each thread.
    #[inline]
    pub fn is_per_thread(&self) -> bool {
        is_per_thread(self.raw)
    }

    /// The owner of the open work that was launched last.
    #[inline(always)]
    pub(super) fn last(&self) -> Owner {
        self.last.load(SeqCst)
    }

    /// The same, if this thread launched it.
    #[inline(always)]
    pub(super) fn last_here(&self) -> Owner {
        match self.last_thread.load(Relaxed) == thread_key() {
            true => self.last(),
            false => NOBODY,
        }
    }

    /// Notes that `owner` launches here. Before the launch, that ends the work of all others.
    #[cold]
    pub(super) fn open(&self, owner: Owner, is_before_launch: bool) {
        if self.is_per_thread() {
            return self.open_on_this_thread(owner, is_before_launch);
        }
        if is_before_launch && self.last_thread.load(Relaxed) != thread_key() {
            self.close_work_of_other_threads();
        }
        let mut all = self.work.lock();
        if is_before_launch {
            for work in all.iter_mut().filter(|work| work.owner != owner) {
                // Work that cannot be marked stays open, which errs on the safe side.
                let _ = self.close(work);
            }
        }
        let work = self.entry(&mut all, owner, Caller::current);
        (work.is_open, work.end, work.caller) = (true, None, Caller::current());
        self.last.store(owner, Relaxed);
        self.last_thread.store(thread_key(), Relaxed);
    }

    fn open_on_this_thread(&self, owner: Owner, is_before_launch: bool) {
        let mut all = self.work.lock();
        let work = self.entry(&mut all, owner, Caller::current);
        // The old marker goes first, so that it can be used again.
        work.end = None;
        work.end = (!is_before_launch)
            .then(|| self.set_marker(self.raw).ok())
            .flatten();
        work.is_open = work.end.is_none();
    }

    /// Makes this thread's per-thread stream wait for what `user` has launched on those of others, as
    /// it would if they were one stream.
    pub(super) fn follow_other_threads(&self, user: Owner) -> Result<()> {
        let (mut all, own) = (self.work.lock(), StreamId::of(self.raw));
        let foreign = |work: &Work| work.end.clone().filter(|_| work.stream != own);
        all.retain(|work| foreign(work).is_none_or(|end| end.is_reached() != Ok(true)));
        let mut ends = all
            .iter()
            .filter(|it| is_of(it.owner, user))
            .filter_map(foreign);
        ends.try_for_each(|end| {
            bind(self.stream.context())?;
            // SAFETY: a per-thread stream is always live, and its context is current.
            unsafe { end.hold_back(self.raw) }
        })
    }

    /// A buffer that this thread uses may hold up other streams. Work that is still open there would
    /// then look unfinished, and its thread, which may only be waiting for this one, untold.
    fn close_work_of_other_threads(&self) {
        let streams = Vec::from_iter(STREAMS.lock().iter().filter_map(Weak::upgrade));
        let is_foreign = |other: &&Arc<Self>| {
            other.stream.context() == self.stream.context()
                && !other.is_per_thread()
                && other.last_thread.load(Relaxed) != thread_key()
        };
        for other in streams.iter().filter(is_foreign) {
            for work in other.work.lock().iter_mut() {
                let _ = other.close(work);
            }
        }
    }

    /// Marks the end of all that the stream holds now, which also ends the work of `user`.
    pub(super) fn mark(&self, user: Owner) -> Result<Arc<Marker>> {
        if self.is_per_thread() {
            self.follow_other_threads(user)?;
        }
        let (mut all, own) = (self.work.lock(), StreamId::of(self.raw));
        let end = self.set_marker(self.raw)?;
        for work in all
            .iter_mut()
            .filter(|work| work.is_open && is_of(work.owner, user) && work.stream == own)
        {
            (work.is_open, work.end) = (false, Some(Arc::clone(&end)));
        }
        Ok(end)
    }

    /// The end of the work of each owner that `is_wanted`, with the thread that launched it.
    pub(super) fn ends(
        &self,
        is_wanted: impl Fn(Owner) -> bool,
    ) -> Vec<(Result<Arc<Marker>>, Caller)> {
        let mut all = self.work.lock();
        let wanted = all.iter_mut().filter(|work| is_wanted(work.owner));
        let end = |work: &mut Work| {
            let closed = self.close(work).map(|()| work.end.clone());
            Some((closed.transpose()?, work.caller.clone()))
        };
        wanted.filter_map(end).collect()
    }

    /// Takes the work of `user` to reach to the end of the stream again. If none is known, it counts as
    /// that of `caller`.
    pub(super) fn reopen(&self, user: Owner, caller: &Caller) {
        self.entry(&mut self.work.lock(), user, || caller.clone())
            .is_open = true;
    }

    /// Forgets the work of a user that is gone.
    pub(super) fn forget(&self, user: Owner) {
        self.work.lock().retain(|work| !is_of(work.owner, user));
    }

    fn entry<'a>(
        &self,
        all: &'a mut Vec<Work>,
        owner: Owner,
        caller: impl FnOnce() -> Caller,
    ) -> &'a mut Work {
        let stream = StreamId::of(self.raw);
        let at = all
            .iter()
            .position(|work| (work.owner, work.stream) == (owner, stream))
            .unwrap_or_else(|| {
                all.push(Work {
                    owner,
                    stream,
                    caller: caller(),
                    is_open: false,
                    end: None,
                });
                all.len() - 1
            });
        &mut all[at]
    }

    fn close(&self, work: &mut Work) -> Result<()> {
        if work.is_open {
            bind(self.stream.context())?;
            let raw = on_any_thread(self.raw);
            // SAFETY: the stream lives while work on it is open, and its context is current.
            let refuse_capture = || match unsafe { is_captured(raw) } {
                Ok(true) | Err(BESIDE_CAPTURE) => Err(CAPTURING),
                other => other.map(drop),
            };
            refuse_capture()?;
            let end = self.set_marker(raw)?;
            // Asking about a marker that another thread's capture has caught would spoil that.
            if self.last_thread.load(Relaxed) != thread_key() {
                refuse_capture()?;
            }
            work.end = Some(end);
            work.is_open = false;
        }
        Ok(())
    }

    /// A marker at the end of the stream, for which `raw` stands.
    fn set_marker(&self, raw: CUstream) -> Result<Arc<Marker>> {
        // First, so that a launch which the marker misses finds its work closed, and opens it again.
        self.last.store(NOBODY, SeqCst);
        let mut kept = self.markers.lock();
        let mut end = match kept.iter().position(|end| Arc::strong_count(end) == 1) {
            Some(at) => kept.swap_remove(at),
            None => Arc::new(Marker::new(self.stream.context())?),
        };
        let marker = Arc::get_mut(&mut end).expect("it has no other owner");
        // SAFETY: the stream lives while work on it is open or a call marks it.
        unsafe { marker.set(raw) }?;
        if kept.len() < KEPT_MARKERS {
            kept.push(Arc::clone(&end));
        }
        Ok(end)
    }
}

/// Stands for the end of work on a stream that is being captured, which cannot be marked.
pub(super) const CAPTURING: DriverError =
    DriverError(CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);

/// The legacy stream's answer while a stream that it is ordered against is being captured.
const BESIDE_CAPTURE: DriverError = DriverError(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);

#[inline(always)]
pub(super) fn is_of(owner: Owner, user: Owner) -> bool {
    owner >> 32 == user >> 32
}
