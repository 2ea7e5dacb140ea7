//! The buffer traits, and cudarc's slices and views as buffers.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut};

use crate::lease::{Access, check_context, check_home, take_event};
use crate::stream::is_created;
use crate::{Element, Error, Lease, Region};

/// Device memory that an operation can read.
///
/// cudarc's `DevicePtr` cannot serve here: it is a safe trait, so anyone could invent a pointer.
///
/// # Safety
///
/// Leases and regions describe the same memory, with [`Buffer::element_count`] elements of type
/// `Self::Element` (of any one type, for [`Untyped`](crate::Untyped)).
pub unsafe trait Buffer {
    /// An [`Element`], or [`Untyped`](crate::Untyped) when the type is chosen at run time.
    type Element;

    /// The number of elements.
    fn element_count(&self) -> usize;

    /// Borrows the memory for one operation on `stream` that reads it.
    ///
    /// # Errors
    ///
    /// - [`Error::WrongDevice`] if the memory belongs to another CUDA context than `stream`.
    /// - [`Error::Capturing`] if the memory belongs to another stream, and either of the two is
    ///   being captured.
    /// - [`Error::Misaligned`] if a [`Dynamic`](crate::Dynamic) buffer is not aligned for its type.
    /// - [`Error::Cuda`] if the CUDA driver fails.
    fn lease<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, Error>;

    /// As [`lease`](Self::lease), for a buffer that has no region, while `stream` is being captured.
    /// The lease orders nothing.
    #[doc(hidden)]
    fn lease_for_graph<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        self.lease(stream)
    }

    /// A handle that keeps the memory alive beyond this borrow, if the buffer is reference-counted.
    /// Graphs, registration and pinning need one.
    fn region(&self) -> Option<Region> {
        None
    }
}

/// Device memory that an operation can write.
///
/// # Safety
///
/// As for [`Buffer`], and the memory may be overwritten with any bits.
pub unsafe trait BufferMut: Buffer {
    /// Borrows the memory for one operation on `stream` that writes it.
    ///
    /// # Errors
    ///
    /// Fails as [`Buffer::lease`] does.
    fn lease_mut<'a>(&'a mut self, stream: &'a CudaStream) -> Result<Lease<'a>, Error>;
}

/// An error that cudarc has put aside would make it skip its waits, so it refuses the lease.
#[inline(always)]
fn prepare(home: &CudaStream, stream: &CudaStream) -> Result<(), Error> {
    check_home(home, stream)?;
    if home.context().is_managing_stream_synchronization() {
        stream.context().check_err()?;
    }
    Ok(())
}

/// # Safety
///
/// `buffer` is one of cudarc's own slices or views.
#[inline(always)]
unsafe fn read<'a, T: Element>(
    buffer: &'a impl DevicePtr<T>,
    stream: &'a CudaStream,
) -> Result<Lease<'a>, Error> {
    let home = buffer.stream();
    prepare(home, stream)?;
    let (ptr, tracking) = buffer.device_ptr(stream);
    let access = take_event(tracking).map(Access::Read);
    // SAFETY: cudarc's own types report their true extent and are freed in the order of `home`.
    unsafe { Lease::tracked(ptr, access, buffer.len(), T::TYPE, Some(home), stream) }
}

/// # Safety
///
/// `buffer` is one of cudarc's own slices or views. If `is_whole`, nothing else can use its
/// events during `'a`, and its memory is freed only after its write event.
#[inline(always)]
unsafe fn write<'a, T: Element>(
    buffer: &'a mut impl DevicePtrMut<T>,
    is_whole: bool,
    stream: &'a CudaStream,
) -> Result<Lease<'a>, Error> {
    let len = buffer.len();
    // SAFETY: `buffer` holds its stream for all of `'a`. The reference is to the `Arc`'s heap
    // allocation, which the exclusive borrow below does not cover.
    let home: &'a CudaStream = unsafe { &*Arc::as_ptr(buffer.stream()) };
    prepare(home, stream)?;
    let (ptr, tracking) = buffer.device_ptr_mut(stream);
    let access = take_event(tracking).map(Access::Write);
    // Each writer waits for the write event before it replaces it, and a created home stream keeps
    // tracking on. Then that event is enough, and the home stream can compute meanwhile.
    let event_suffices = is_whole
        && access.is_some()
        && is_created(home.cu_stream())
        && Arc::ptr_eq(home.context(), stream.context())
        && home.context().is_managing_stream_synchronization();
    let home = (!event_suffices).then_some(home);
    // SAFETY: cudarc's own types report their true extent, and the free waits either for `home`
    // or for the event.
    unsafe { Lease::tracked(ptr, access, len, T::TYPE, home, stream) }
}

/// # Safety
///
/// `buffer` is one of cudarc's own slices or views.
unsafe fn for_graph<'a, T: Element>(
    buffer: &'a impl DevicePtr<T>,
    stream: &CudaStream,
) -> Result<Lease<'a>, Error> {
    let home = buffer.stream();
    check_context(home.context(), stream)?;
    // cudarc gives the address only with a wait for earlier work, which would spoil the capture.
    if home.context().is_managing_stream_synchronization() {
        return Err(Error::NotCounted);
    }
    // SAFETY: cudarc's own types report their true extent. The lease counts as tracked, so it is used
    // only where the program has vouched that the slice outlives the graph.
    Ok(unsafe { Lease::unordered(buffer.device_ptr(home).0, buffer.len(), T::TYPE) })
}

// SAFETY: the lease takes its length and type from the slice.
unsafe impl<T: Element> Buffer for CudaSlice<T> {
    type Element = T;

    #[inline]
    fn element_count(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn lease<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        // SAFETY: `self` is cudarc's.
        unsafe { read(self, stream) }
    }

    fn lease_for_graph<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        // SAFETY: `self` is cudarc's.
        unsafe { for_graph(self, stream) }
    }
}

// SAFETY: every bit pattern is a valid `Element`.
unsafe impl<T: Element> BufferMut for CudaSlice<T> {
    #[inline(always)]
    fn lease_mut<'a>(&'a mut self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        // SAFETY: `self` is cudarc's, borrowed whole, and waits for its events when dropped.
        unsafe { write(self, true, stream) }
    }
}

// SAFETY: the lease takes its length and type from the view.
unsafe impl<T: Element> Buffer for CudaView<'_, T> {
    type Element = T;

    #[inline]
    fn element_count(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn lease<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        // SAFETY: `self` is cudarc's.
        unsafe { read(self, stream) }
    }

    fn lease_for_graph<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        // SAFETY: `self` is cudarc's.
        unsafe { for_graph(self, stream) }
    }
}

// SAFETY: the lease takes its length and type from the view.
unsafe impl<T: Element> Buffer for CudaViewMut<'_, T> {
    type Element = T;

    #[inline]
    fn element_count(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn lease<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        // SAFETY: `self` is cudarc's.
        unsafe { read(self, stream) }
    }

    fn lease_for_graph<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        // SAFETY: `self` is cudarc's.
        unsafe { for_graph(self, stream) }
    }
}

// SAFETY: every bit pattern is a valid `Element`.
unsafe impl<T: Element> BufferMut for CudaViewMut<'_, T> {
    #[inline(always)]
    fn lease_mut<'a>(&'a mut self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        // SAFETY: `self` is cudarc's. It shares its events with other views, so it is not whole.
        unsafe { write(self, false, stream) }
    }
}

macro_rules! forward {
    ($($pointer:ty),*) => {$(
        // SAFETY: every call goes to `B`.
        unsafe impl<B: Buffer + ?Sized> Buffer for $pointer {
            type Element = B::Element;

            fn element_count(&self) -> usize {
                B::element_count(self)
            }

            fn lease<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
                B::lease(self, stream)
            }

            fn lease_for_graph<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
                B::lease_for_graph(self, stream)
            }

            fn region(&self) -> Option<Region> {
                B::region(self)
            }
        }
    )*};
}

forward!(&B, &mut B, Arc<B>);

// SAFETY: every call goes to `B`.
unsafe impl<B: BufferMut + ?Sized> BufferMut for &mut B {
    fn lease_mut<'a>(&'a mut self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        B::lease_mut(self, stream)
    }
}
