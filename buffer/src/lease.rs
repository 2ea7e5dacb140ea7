//! The use of a buffer by one operation on one stream.

use std::mem::ManuallyDrop;
use std::ops::Range;

use cudarc::driver::sys::{CUdeviceptr, CUstream};
use cudarc::driver::{CudaContext, CudaStream, DriverError, SyncOnDrop, result};

use crate::stream::{Event, bind, order, refuse_capture};
use crate::{DataType, Error, check_range};

/// The use of a buffer by one operation on one stream.
///
/// Take the lease, enqueue the operation on that stream, then drop the lease. The memory stays
/// valid until the operation has run, even if the buffer is dropped first.
///
/// cudarc frees a slice in the order of the stream that owns it, its *home*. Its event tracking
/// cannot protect work on other streams: it may be off, it turns itself off with the last stream,
/// and a second reader replaces the first one's event. So a lease on another stream starts after
/// the home stream's work, and on drop makes the home stream wait for the operation.
///
/// As in cudarc, the per-thread stream is that of the calling thread.
#[derive(Debug)]
#[must_use = "a lease must be held until the operation is enqueued"]
pub struct Lease<'a> {
    ptr: CUdeviceptr,
    len: usize,
    data_type: DataType,
    is_tracked: bool,
    /// What the drop must do, if the operation was enqueued.
    ending: Option<Ending<'a>>,
    is_tentative: bool,
}

#[derive(Clone, Copy, Debug)]
struct Ending<'a> {
    stream: &'a CudaStream,
    /// The home stream, if it must wait for the operation.
    home: Option<&'a CudaStream>,
    access: Option<Access>,
}

/// One of the two events through which cudarc orders the uses of a slice.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Access {
    Read(Event),
    Write(Event),
}

impl Access {
    /// Makes the event stand for a use that `stream` comes after.
    ///
    /// # Safety
    ///
    /// The event and the stream are live, and their context is current.
    #[inline]
    unsafe fn record(self, stream: CUstream) -> Result<(), DriverError> {
        // SAFETY: the caller vouches for both.
        unsafe {
            match self {
                Self::Write(event) => event.record(stream),
                // The event may stand for another stream's read, which the free must still wait for.
                Self::Read(event) => event.hold_back(stream).and_then(|()| event.record(stream)),
            }
        }
    }
}

/// The end of a lease that is put off: `home` has yet to wait for the operation.
#[derive(Debug)]
pub(crate) struct Claim {
    pub home: CUstream,
    access: Option<Access>,
}

// SAFETY: CUDA streams may be used from any thread.
unsafe impl Send for Claim {}

impl Claim {
    /// Lets other streams know of the use, once `home` waits for it.
    ///
    /// # Safety
    ///
    /// The buffer still exists, and its context is current.
    pub unsafe fn record(&self) -> Result<(), DriverError> {
        // SAFETY: the buffer keeps its home and its events.
        (self.access).map_or(Ok(()), |access| unsafe { access.record(self.home) })
    }
}

/// Takes the event that the `tracking` of a slice or a view would record when dropped.
#[inline(always)]
pub(crate) fn take_event(tracking: SyncOnDrop<'_>) -> Option<Event> {
    match *ManuallyDrop::new(tracking) {
        SyncOnDrop::Record(target) => target.map(|(event, _)| Event(event.cu_event())),
        SyncOnDrop::Sync(_) => None,
    }
}

impl<'a> Lease<'a> {
    /// A lease that orders nothing, for memory whose owner does that, even for a CUDA graph.
    ///
    /// # Safety
    ///
    /// `ptr` is aligned for `data_type` and addresses `len` such elements on the operation's GPU.
    /// They stay allocated until the operation has run, and no Rust reference points to them.
    #[inline]
    pub unsafe fn unmanaged(ptr: CUdeviceptr, len: usize, data_type: DataType) -> Self {
        Self {
            ptr,
            len,
            data_type,
            is_tracked: false,
            ending: None,
            is_tentative: false,
        }
    }

    /// A lease that orders nothing, for memory that is freed only once its GPU is idle.
    ///
    /// # Safety
    ///
    /// As for [`Lease::unmanaged`], but the memory need only outlast the work that the GPU's
    /// streams hold when `'a` ends.
    #[inline]
    pub unsafe fn unordered(ptr: CUdeviceptr, len: usize, data_type: DataType) -> Self {
        Self {
            ptr,
            len,
            data_type,
            is_tracked: true,
            ending: None,
            is_tentative: false,
        }
    }

    /// A lease on `stream` of memory that is freed in the order of `home`, if that is given.
    ///
    /// # Safety
    ///
    /// As for [`Lease::unmanaged`], but the memory need only outlast the work that `home` holds
    /// when `'a` ends. Both streams are in the memory's context, and the event lives for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn tracked(
        ptr: CUdeviceptr,
        access: Option<Access>,
        len: usize,
        data_type: DataType,
        home: Option<&'a CudaStream>,
        stream: &'a CudaStream,
    ) -> Result<Self, Error> {
        let home = home.filter(|home| home.cu_stream() != stream.cu_stream());
        if let Some(home) = home {
            // SAFETY: both streams are borrowed, and the caller vouches for their context.
            unsafe { order(stream.context(), home.cu_stream(), stream.cu_stream()) }?;
        }
        let access = access.filter(|_| stream.context().is_managing_stream_synchronization());
        let ending = Ending {
            stream,
            home,
            access,
        };
        Ok(Self {
            ptr,
            len,
            data_type,
            is_tracked: true,
            ending: (home.is_some() || access.is_some()).then_some(ending),
            is_tentative: false,
        })
    }

    /// The device address of the first element.
    #[inline]
    pub fn ptr(&self) -> CUdeviceptr {
        self.ptr
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The size in bytes.
    #[inline]
    pub fn num_bytes(&self) -> usize {
        self.len * self.data_type.size()
    }

    /// The type of the elements.
    #[inline]
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// False for a lease made by [`Lease::unmanaged`].
    #[inline]
    pub fn is_tracked(&self) -> bool {
        self.is_tracked
    }

    /// Makes the drop do nothing, unless the lease is [confirmed](Self::confirm). A call that is
    /// refused then leaves the buffer's events as they were.
    #[doc(hidden)]
    #[inline(always)]
    pub fn tentative(mut self) -> Self {
        self.is_tentative = true;
        self
    }

    /// Whether the drop has anything to do.
    #[doc(hidden)]
    #[inline(always)]
    pub fn has_ending(&self) -> bool {
        self.ending.is_some()
    }

    /// Says that the operation may reach the stream.
    #[doc(hidden)]
    #[inline(always)]
    pub fn confirm(&mut self) {
        self.is_tentative = false;
    }

    /// Leaves it to the caller to make the home stream wait, if the drop would.
    pub(crate) fn put_off(&mut self) -> Option<Claim> {
        let Ending { home, access, .. } = self.ending.take_if(|it| it.home.is_some())?;
        let home = home?.cu_stream();
        Some(Claim { home, access })
    }

    pub(crate) fn narrow(mut self, range: Range<usize>) -> Result<Self, Error> {
        let range = check_range(range, self.len)?;
        self.ptr += (range.start * self.data_type.size()) as u64;
        self.len = range.len();
        Ok(self)
    }

    pub(crate) fn cast(mut self, data_type: DataType) -> Result<Self, Error> {
        self.len = cast_len(self.ptr, self.num_bytes(), data_type)?;
        self.data_type = data_type;
        Ok(self)
    }
}

impl Drop for Lease<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(ending) = self.ending
            && !self.is_tentative
        {
            ending.finish();
        }
    }
}

impl Ending<'_> {
    /// Out of line, so that a lease's drop is small enough to inline, and the lease stays in registers.
    #[inline(never)]
    fn finish(self) {
        if let Err(error) = self.run() {
            // The only other way to keep the free behind the operation.
            // SAFETY: the stream is borrowed.
            let _ = unsafe { result::stream::synchronize(self.stream.cu_stream()) };
            self.stream.context().record_err::<()>(Err(error));
        }
    }

    #[inline]
    fn run(&self) -> Result<(), DriverError> {
        let (context, stream) = (self.stream.context(), self.stream.cu_stream());
        let home = self.home.map(CudaStream::cu_stream);
        // SAFETY: the streams and the event live as long as the lease, all in this context.
        unsafe {
            match home {
                Some(home) => order(context, stream, home)?,
                None => bind(context)?,
            }
            match self.access {
                None => Ok(()),
                Some(access @ Access::Write(_)) => access.record(stream),
                Some(access @ Access::Read(_)) => access.record(home.unwrap_or(stream)),
            }
        }
    }
}

/// How many elements of `data_type` the `bytes` at `ptr` hold.
pub(crate) fn cast_len(
    ptr: CUdeviceptr,
    bytes: usize,
    data_type: DataType,
) -> Result<usize, Error> {
    let size = data_type.size();
    if !bytes.is_multiple_of(size) || !ptr.is_multiple_of(size as u64) {
        return Err(Error::Misaligned { bytes, data_type });
    }
    Ok(bytes / size)
}

/// Whether memory of `home` can be used on `stream`.
#[inline]
pub(crate) fn check_home(home: &CudaStream, stream: &CudaStream) -> Result<(), Error> {
    check_context(home.context(), stream)?;
    if home.cu_stream() == stream.cu_stream() {
        return Ok(());
    }
    // Ordering the two would draw one into the other's capture.
    bind(stream.context())?;
    // SAFETY: both streams are borrowed, and their context is current.
    unsafe { refuse_capture(home.cu_stream()).and_then(|()| refuse_capture(stream.cu_stream())) }
}

#[inline]
pub(crate) fn check_context(buffer: &CudaContext, stream: &CudaStream) -> Result<(), Error> {
    let stream = stream.context();
    if buffer.cu_ctx() != stream.cu_ctx() {
        return Err(Error::WrongDevice {
            buffer: buffer.ordinal(),
            stream: stream.ordinal(),
        });
    }
    Ok(())
}
