//! The use of a buffer by one operation on one stream.

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaContext, CudaStream, SyncOnDrop};

use crate::stream::{is_same, on_any_thread, order, refuse_capture};
use crate::{DataType, Error};

/// The use of a buffer by one operation on one stream.
///
/// Take the lease, enqueue the operation on that stream, then drop the lease. The memory stays
/// valid until the operation has run, even if the buffer is dropped first.
///
/// cudarc frees a slice in the order of the stream that owns it, its *home*. Its event tracking
/// cannot protect work on other streams: it may be off, it turns itself off with the last stream,
/// and a second reader replaces the first one's event. So a lease on another stream starts after
/// the home stream's work, and on drop makes the home stream wait for the operation.
#[derive(Debug)]
#[must_use = "a lease must be held until the operation is enqueued"]
pub struct Lease<'a> {
    ptr: CUdeviceptr,
    len: usize,
    data_type: DataType,
    is_tracked: bool,
    /// The operation's stream and the home stream that must wait for it.
    fence: Option<(&'a CudaStream, &'a CudaStream)>,
    /// Records cudarc's own event when dropped.
    _tracking: Option<SyncOnDrop<'a>>,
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
            fence: None,
            _tracking: None,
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
            fence: None,
            _tracking: None,
        }
    }

    /// A lease on `stream` of memory that is freed in the order of `home`, if that is given.
    ///
    /// # Safety
    ///
    /// As for [`Lease::unmanaged`], but the memory need only outlast the work that `home` holds
    /// when `'a` ends. Both streams are in the memory's context.
    #[inline(always)]
    pub(crate) unsafe fn tracked(
        (ptr, tracking): (CUdeviceptr, Option<SyncOnDrop<'a>>),
        len: usize,
        data_type: DataType,
        home: Option<&'a CudaStream>,
        stream: &'a CudaStream,
    ) -> Result<Self, Error> {
        let home = home.filter(|home| !is_same(home.cu_stream(), stream.cu_stream()));
        if let Some(home) = home {
            // SAFETY: both streams are borrowed, and the caller vouches for their context.
            unsafe {
                order(
                    stream.context(),
                    on_any_thread(home.cu_stream()),
                    stream.cu_stream(),
                )
            }?;
        }
        let fence = home.map(|home| (stream, home));
        Ok(Self {
            ptr,
            len,
            data_type,
            is_tracked: true,
            fence,
            _tracking: tracking,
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

    pub(crate) fn cast(mut self, data_type: DataType) -> Result<Self, Error> {
        self.len = cast_len(self.ptr, self.num_bytes(), data_type)?;
        self.data_type = data_type;
        Ok(self)
    }
}

impl Drop for Lease<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some((stream, home)) = self.fence {
            hand_back(stream, home);
        }
    }
}

fn hand_back(stream: &CudaStream, home: &CudaStream) {
    let context = stream.context();
    // An error that cudarc has put aside would make the calls below fail before they start.
    let earlier = context.check_err();
    // SAFETY: both streams are borrowed, and `Lease::tracked` requires one context.
    let ordered = unsafe { order(context, stream.cu_stream(), on_any_thread(home.cu_stream())) };
    if ordered.is_err() {
        // The only other way to keep the free behind the operation.
        context.record_err(stream.synchronize());
    }
    context.record_err(earlier.and(ordered));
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
    if is_same(home.cu_stream(), stream.cu_stream()) {
        return Ok(());
    }
    // Ordering the two would draw one into the other's capture.
    stream.context().bind_to_thread()?;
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
