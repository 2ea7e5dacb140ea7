//! Ordering between raw CUDA streams, for the library crates.
//!
//! cudarc puts the errors of its drops aside, and its next call then fails before it starts. Nothing
//! here looks at such an error, so a drop or a thread of ours neither trips over it nor swallows it.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cudarc::driver::sys::{
    CUevent, CUevent_flags, CUevent_wait_flags, CUresult, CUstream, CUstreamCaptureStatus,
};
use cudarc::driver::{CudaContext, DriverError, result, sys};

use crate::{Error, thread_end};

const LEGACY: usize = 0x1;
const PER_THREAD: usize = 0x2;

/// Whether `stream` is one that somebody created, as opposed to a default stream.
#[inline]
pub fn is_created(stream: CUstream) -> bool {
    stream.addr() > PER_THREAD
}

/// Whether `stream` is the handle that names another stream on each thread.
#[inline]
pub fn is_per_thread(stream: CUstream) -> bool {
    stream.addr() == PER_THREAD
}

/// The stream that a handle has named on some thread. Work on equal ones runs in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StreamId {
    handle: usize,
    thread: usize,
}

impl StreamId {
    /// What `stream` names on this thread.
    #[inline]
    pub fn of(stream: CUstream) -> Self {
        Self {
            handle: stream.addr(),
            thread: if is_per_thread(stream) {
                thread_key()
            } else {
                0
            },
        }
    }
}

/// A number that no other thread has had, and that is not 0.
#[inline(always)]
pub fn thread_key() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static KEY: Cell<usize> = const { Cell::new(0) });
    #[cold]
    fn first_use() -> usize {
        KEY.set(THREADS.fetch_add(1, Relaxed) + 1);
        KEY.get()
    }
    match KEY.get() {
        0 => first_use(),
        key => key,
    }
}

/// A stream that stands for `stream` on every thread.
///
/// The per-thread handle names another stream on each thread. All of those are ordered against
/// the legacy stream, so it serves in their place. Using it ties them all together.
#[inline]
pub fn on_any_thread(stream: CUstream) -> CUstream {
    match stream.addr() {
        PER_THREAD => std::ptr::without_provenance_mut(LEGACY),
        _ => stream,
    }
}

/// Makes `context` current on this thread.
#[inline]
pub fn bind(context: &CudaContext) -> Result<(), DriverError> {
    // Every call asks this and `is_captured`, and cudarc's wrappers of the two are not inlined.
    let mut current = std::ptr::null_mut();
    // SAFETY: `current` is writable.
    unsafe { sys::cuCtxGetCurrent(&mut current) }.result()?;
    if current == context.cu_ctx() {
        return Ok(());
    }
    // SAFETY: the context is borrowed.
    unsafe { result::ctx::set_current(context.cu_ctx()) }
}

/// Makes later work on `then` wait for the work that `first` holds now.
///
/// # Safety
///
/// Both are live streams of `context`.
pub unsafe fn order(
    context: &Arc<CudaContext>,
    first: CUstream,
    then: CUstream,
) -> Result<(), DriverError> {
    let Marker { event, .. } = &Marker::new(context)?;
    // SAFETY: the caller vouches for the streams, and the event is ours. CUDA keeps what a wait
    // needs of an event that is destroyed.
    unsafe { event.record(first).and_then(|()| event.hold_back(then)) }
}

/// Whether `stream` is being captured in a graph.
///
/// # Safety
///
/// `stream` is a live stream of the current context.
#[inline]
pub unsafe fn is_captured(stream: CUstream) -> Result<bool, DriverError> {
    const NONE: CUstreamCaptureStatus = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut status = NONE;
    // SAFETY: the caller vouches for the stream, and `status` is writable.
    unsafe { sys::cuStreamIsCapturing(stream, &mut status) }.result()?;
    Ok(status != NONE)
}

/// Fails if `stream` is being captured.
///
/// # Safety
///
/// As for [`is_captured`].
#[inline]
pub unsafe fn refuse_capture(stream: CUstream) -> Result<(), Error> {
    // SAFETY: the caller's promise is the same.
    match unsafe { is_captured(stream) }? {
        true => Err(Error::Capturing),
        false => Ok(()),
    }
}

/// A CUDA event that something else owns. Its methods require that it and their stream are live,
/// and that the stream's context is current.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Event(pub CUevent);

// SAFETY: CUDA events may be used from any thread.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    #[inline]
    pub unsafe fn record(self, stream: CUstream) -> Result<(), DriverError> {
        // SAFETY: the caller vouches for both.
        unsafe { result::event::record(self.0, stream) }.map(|()| note_use(stream))
    }

    #[inline]
    pub unsafe fn hold_back(self, stream: CUstream) -> Result<(), DriverError> {
        let flags = CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the caller vouches for both.
        unsafe { result::stream::wait_event(stream, self.0, flags) }.map(|()| note_use(stream))
    }

    pub unsafe fn is_reached(self) -> Result<bool, DriverError> {
        // SAFETY: the caller vouches for the event.
        is_ready(|| unsafe { result::event::query(self.0) })
    }
}

/// All our work on a per-thread stream records an event or waits for one.
#[inline(always)]
fn note_use(stream: CUstream) {
    if is_per_thread(stream) {
        thread_end::drain_at_end(stream);
    }
}

/// A point in a stream, which any thread can poll.
#[derive(Debug)]
pub struct Marker {
    event: Event,
    context: Arc<CudaContext>,
}

impl Marker {
    /// A marker that counts as reached until it is [set](Self::set).
    pub fn new(context: &Arc<CudaContext>) -> Result<Self, DriverError> {
        bind(context)?;
        let event = Event(result::event::create(
            CUevent_flags::CU_EVENT_DISABLE_TIMING,
        )?);
        let context = Arc::clone(context);
        Ok(Self { event, context })
    }

    /// Moves the marker to the end of the work that `stream` holds now.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of the marker's context.
    pub unsafe fn set(&mut self, stream: CUstream) -> Result<(), DriverError> {
        bind(&self.context)?;
        // SAFETY: `self` owns the event, and the caller vouches for the stream.
        unsafe { self.event.record(stream) }
    }

    /// Makes later work on `stream` wait for this point.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of the current context.
    pub unsafe fn hold_back(&self, stream: CUstream) -> Result<(), DriverError> {
        // SAFETY: `self` owns the event, and the caller vouches for the stream.
        unsafe { self.event.hold_back(stream) }
    }

    /// The driver's handle, which is valid while `self` exists.
    pub fn cu_event(&self) -> CUevent {
        self.event.0
    }

    /// Whether the stream has passed this point.
    pub fn is_reached(&self) -> Result<bool, DriverError> {
        // SAFETY: `self` owns the event.
        unsafe { self.event.is_reached() }
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        // SAFETY: `self` owns the event. This fails only after a fault, which other calls report.
        let _ = unsafe { result::event::destroy(self.event.0) };
    }
}

/// Whether `stream` has finished all its work.
///
/// # Safety
///
/// `stream` is a live stream of `context`.
pub unsafe fn is_idle(context: &CudaContext, stream: CUstream) -> Result<bool, DriverError> {
    bind(context)?;
    // SAFETY: the caller vouches for the stream.
    is_ready(|| unsafe { sys::cuStreamQuery(stream) }.result())
}

/// In any mode but the relaxed one, a query would spoil a capture that has nothing to do with it.
fn is_ready(query: impl FnOnce() -> Result<(), DriverError>) -> Result<bool, DriverError> {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: `mode` is writable.
    let mut exchange = || unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result();
    exchange()?;
    match query().and(exchange()) {
        Ok(()) => Ok(true),
        Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
        Err(error) => Err(error),
    }
}
