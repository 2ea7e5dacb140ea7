//! Ordering between raw CUDA streams, for the library crates.

use cudarc::driver::sys::{
    CUevent_flags, CUevent_wait_flags, CUresult, CUstream, CUstreamCaptureStatus,
};
use cudarc::driver::{CudaContext, DriverError, result};

use crate::Error;

const LEGACY: usize = 0x1;
const PER_THREAD: usize = 0x2;

/// Whether `stream` is one that somebody created, as opposed to a default stream.
#[inline]
pub(crate) fn is_created(stream: CUstream) -> bool {
    stream.addr() > PER_THREAD
}

/// Whether work on `a` and work on `b` run in the order of submission, whichever threads submit.
#[inline]
pub fn is_same(a: CUstream, b: CUstream) -> bool {
    a == b && a.addr() != PER_THREAD
}

/// A stream that stands for `stream` on every thread.
///
/// The per-thread handle names another stream on each thread. All of those are ordered against
/// the legacy stream, so it serves in their place.
#[inline]
pub fn on_any_thread(stream: CUstream) -> CUstream {
    match stream.addr() {
        PER_THREAD => std::ptr::without_provenance_mut(LEGACY),
        _ => stream,
    }
}

/// Makes later work on `then` wait for the work that `first` holds now.
///
/// # Safety
///
/// Both are live streams of `context`.
pub unsafe fn order(
    context: &CudaContext,
    first: CUstream,
    then: CUstream,
) -> Result<(), DriverError> {
    context.bind_to_thread()?;
    let event = result::event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
    // SAFETY: the caller vouches for the streams, and the event is ours. CUDA keeps what a wait
    // needs of an event that is destroyed.
    unsafe {
        let ordered = result::event::record(event, first).and_then(|()| {
            result::stream::wait_event(then, event, CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT)
        });
        ordered.and(result::event::destroy(event))
    }
}

/// Fails if `stream` is being captured. A graph that somebody else owns could be replayed after its
/// buffers are gone.
///
/// # Safety
///
/// `stream` is a live stream of the current context.
#[inline]
pub unsafe fn refuse_capture(stream: CUstream) -> Result<(), Error> {
    // SAFETY: the caller vouches for the stream.
    match unsafe { result::stream::is_capturing(stream) }? {
        CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => Ok(()),
        _ => Err(Error::Capturing),
    }
}

/// A point in a stream, which any thread can poll.
#[derive(Debug)]
pub struct Marker(cudarc::driver::CudaEvent);

impl Marker {
    /// Marks the end of the work that `stream` holds now.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of `context`.
    pub unsafe fn new(
        context: &std::sync::Arc<CudaContext>,
        stream: CUstream,
    ) -> Result<Self, DriverError> {
        let event = context.new_event(None)?;
        // SAFETY: the event is live, and the caller vouches for the stream.
        unsafe { result::event::record(event.cu_event(), on_any_thread(stream)) }?;
        Ok(Self(event))
    }

    /// Whether the stream has passed this point.
    pub fn is_reached(&self) -> Result<bool, DriverError> {
        // SAFETY: `self` owns the event.
        is_ready(unsafe { result::event::query(self.0.cu_event()) })
    }
}

/// Whether `stream` has finished all its work.
///
/// # Safety
///
/// `stream` is a live stream of `context`.
pub unsafe fn is_idle(context: &CudaContext, stream: CUstream) -> Result<bool, DriverError> {
    context.bind_to_thread()?;
    // SAFETY: the caller vouches for the stream.
    is_ready(unsafe { cudarc::driver::sys::cuStreamQuery(stream) }.result())
}

fn is_ready(query: Result<(), DriverError>) -> Result<bool, DriverError> {
    match query {
        Ok(()) => Ok(true),
        Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
        Err(error) => Err(error),
    }
}
