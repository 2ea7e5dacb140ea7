//! Operations that run on a side stream, and own their buffers meanwhile.

use std::{any::Any, fmt, mem, pin::Pin, sync::Arc};

use cudarc::driver::{
    CudaStream, DriverError,
    sys::{CUevent, CUstream},
};
use gpucomm_buffer::{
    Claims, Lend,
    stream::{Marker, bind, is_captured, order},
};

use super::{Issuer, LibraryError};
use crate::{gpu::TrackedStream, process};

const WHAT: &str = "overlapped work";

/// Operations in flight on a side stream, and the buffers `B` that they own.
///
/// To get the buffers back, have a stream [`join`](Self::join) it, have a thread [`wait`](Self::wait)
/// for it, or `.await` it on any executor. Dropping it, or a future made of it, has the stream that
/// started it wait, and then drops the buffers. Forgetting it leaks them.
#[must_use = "dropping it makes the stream that started it wait at once"]
pub struct Work<B, E> {
    /// Present until the work is given back.
    parts: Option<(B, Flight<E>)>,
}

/// The error of overlapped work, with its buffers. `?` turns it into the plain error.
pub struct WorkError<B, E>(Box<(E, Option<B>)>);

/// All of a [`Work`] but its buffers.
struct Flight<E> {
    origin: Arc<TrackedStream>,
    side: Arc<CudaStream>,
    claims: Claims,
    /// Absent only while the operations are being enqueued.
    end: Option<Arc<Marker>>,
    is_captured: bool,
    /// What else the operations use.
    kept: Vec<Box<dyn Any + Send + Sync>>,
    issuer: Arc<dyn Issuer<E>>,
}

/// Runs `enqueue` with a side stream that starts after the work that `origin` holds now.
///
/// # Safety
///
/// `origin` is a stream of the issuer's, and lives for as long as `handle` does.
pub unsafe fn overlap<B: Lend, E: LibraryError>(
    issuer: Arc<dyn Issuer<E>>,
    handle: impl Any + Send + Sync,
    origin: &Arc<TrackedStream>,
    has_priority: bool,
    buffers: B,
    enqueue: impl for<'a> FnOnce(&Arc<CudaStream>, B::Lent<'a>) -> Result<(), E>,
) -> Result<Work<B, E>, WorkError<B, E>> {
    let fork = || {
        issuer.channel().check()?;
        let side = issuer.gpu().side_of(origin, has_priority)?;
        bind(side.context())?;
        // SAFETY: both streams are live, and their context is current.
        let is_captured = unsafe { is_captured(origin.raw()) }?;
        if !is_captured {
            issuer.gpu().follow_other_threads(origin)?;
        }
        // SAFETY: as above.
        unsafe { order(side.context(), origin.raw(), side.cu_stream()) }?;
        Ok::<_, E>((side, is_captured))
    };
    let (side, is_captured) = match fork() {
        Ok(forked) => forked,
        Err(error) => return Err(WorkError::new(error, buffers)),
    };
    let flight = Flight {
        origin: Arc::clone(origin),
        claims: Claims::on(&side),
        side,
        end: None,
        is_captured,
        kept: vec![Box::new(handle)],
        issuer,
    };
    // From here on a panic drops the work, which orders the streams first.
    let mut work = Work { parts: None };
    let (buffers, flight) = work.parts.insert((buffers, flight));
    let enqueued = enqueue(&flight.side, buffers.lend(&flight.claims));
    match enqueued.and_then(|()| Ok(flight.mark()?)) {
        Ok(_) => Ok(work),
        Err(error) => Err(work.fail(error)),
    }
}

impl<E> Flight<E> {
    fn mark(&mut self) -> Result<Arc<Marker>, DriverError> {
        if let Some(end) = &self.end {
            return Ok(Arc::clone(end));
        }
        let (gpu, raw) = (self.issuer.gpu(), self.side.cu_stream());
        // SAFETY: `self` keeps the side stream, which is in the issuer's context.
        let end = unsafe {
            if self.is_captured {
                let mut end = Marker::new(self.side.context())?;
                end.set(raw).map(|()| Arc::new(end))?
            } else {
                gpu.mark(&gpu.stream(&self.side, raw))?
            }
        };
        Ok(Arc::clone(self.end.insert(end)))
    }

    /// # Safety
    ///
    /// The buffers still exist, and `stream` is live.
    unsafe fn hold_back(&mut self, stream: CUstream) -> Result<(), DriverError> {
        let end = self.mark()?;
        bind(self.side.context())?;
        // SAFETY: the caller vouches for both.
        unsafe { self.claims.settle(&end, stream) }
    }

    fn end(&self) -> &Marker {
        self.end
            .as_ref()
            .expect("work is marked before it is given out")
    }
}

impl<E: LibraryError> Flight<E> {
    /// The end, for a wait on the host.
    fn awaitable_end(&self) -> Result<&Marker, E> {
        match self.is_captured {
            true => Err(gpucomm_buffer::Error::Capturing.into()),
            false => Ok(self.end()),
        }
    }
}

impl<B, E> Work<B, E> {
    /// The event at the end of the operations, for a raw stream to wait for. It is valid while `self`
    /// exists.
    pub fn cu_event(&self) -> CUevent {
        self.flight().end().cu_event()
    }

    fn flight(&self) -> &Flight<E> {
        &self.parts.as_ref().expect("only the end takes the parts").1
    }

    fn take(&mut self) -> (B, Flight<E>) {
        self.parts.take().expect("only the end takes the parts")
    }

    /// Gives the buffers back behind the stream that started the work, or else leaks them.
    fn fall_back(&mut self) -> Option<B> {
        let (buffers, mut flight) = self.parts.take()?;
        // SAFETY: the buffers exist, and the handle that is kept keeps the stream.
        if !process::forked() && unsafe { flight.hold_back(flight.origin.raw()) }.is_ok() {
            return Some(buffers);
        }
        mem::forget((buffers, flight));
        None
    }

    fn fail(mut self, error: E) -> WorkError<B, E> {
        WorkError(Box::new((error, self.fall_back())))
    }

    fn finish(mut self, outcome: Result<(), E>) -> Result<B, WorkError<B, E>> {
        match outcome {
            Ok(()) => Ok(self.take().0),
            Err(error) => Err(self.fail(error)),
        }
    }
}

impl<B, E: LibraryError> Work<B, E> {
    /// Makes later work on `stream` wait for the operations, and gives the buffers back. The host does
    /// not wait. The streams that allocated the buffers wait too, since they free them.
    ///
    /// # Errors
    ///
    /// Fails if the communicator or world has failed by now, or CUDA refuses the wait.
    pub fn join(mut self, stream: &CudaStream) -> Result<B, WorkError<B, E>> {
        let (_, flight) = self.parts.as_mut().expect("only the end takes the parts");
        let healthy = flight.issuer.channel().check();
        let joined = healthy
            .map_err(|error| flight.issuer.explain(error.into()))
            .and_then(|()| {
                // SAFETY: the buffers exist, and the stream is borrowed.
                Ok(unsafe { flight.hold_back(stream.cu_stream()) }?)
            });
        self.finish(joined)
    }

    /// Blocks until the operations are done, and gives the buffers back.
    ///
    /// # Errors
    ///
    /// Fails if a peer fails or the deadline passes first, or if the operations were only captured in
    /// a graph.
    pub fn wait(self) -> Result<B, WorkError<B, E>> {
        let flight = self.flight();
        let waited = (flight.awaitable_end()).and_then(|end| flight.issuer.wait(WHAT, None, end));
        self.finish(waited)
    }

    /// Whether the operations are done. It does not wait.
    ///
    /// # Errors
    ///
    /// Fails if the communicator or world has failed, or the operations were only captured in a graph.
    pub fn is_complete(&self) -> Result<bool, E> {
        let flight = self.flight();
        flight.issuer.has_reached(flight.awaitable_end()?)
    }
}

impl<A: Any + Send + Sync, B, E> Work<(A, B), E> {
    /// The same work, which drops `A` when it gives `B` back.
    #[doc(hidden)]
    pub fn into_second(mut self) -> Work<B, E> {
        let ((first, second), mut flight) = self.take();
        flight.kept.push(Box::new(first));
        Work {
            parts: Some((second, flight)),
        }
    }
}

impl<B: Send + 'static, E: LibraryError + Send> IntoFuture for Work<B, E> {
    type Output = Result<B, WorkError<B, E>>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    /// As [`wait`](Self::wait), for a task.
    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let flight = self.flight();
            let waited = match flight.awaitable_end() {
                Ok(end) => flight.issuer.wait_async(WHAT, end).await,
                Err(error) => Err(error),
            };
            self.finish(waited)
        })
    }
}

impl<B, E> Drop for Work<B, E> {
    fn drop(&mut self) {
        self.fall_back();
    }
}

impl<B, E> fmt::Debug for Work<B, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Work").finish_non_exhaustive()
    }
}

impl<B, E> WorkError<B, E> {
    #[doc(hidden)]
    pub fn new(error: E, buffers: B) -> Self {
        Self(Box::new((error, Some(buffers))))
    }

    /// What went wrong.
    pub fn error(&self) -> &E {
        &self.0.0
    }

    /// The error, and the buffers unless CUDA itself has failed. Those that an operation was to write
    /// hold unspecified values.
    pub fn into_parts(self) -> (E, Option<B>) {
        *self.0
    }
}

impl<B, E: fmt::Debug> fmt::Debug for WorkError<B, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl<B, E: fmt::Display> fmt::Display for WorkError<B, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl<B, E: std::error::Error> std::error::Error for WorkError<B, E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error().source()
    }
}
