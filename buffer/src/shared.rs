//! Reference-counted device memory.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop,
};

use crate::events::{Alias, Events};
use crate::foreign::AfterStream;
use crate::{Buffer, BufferMut, Element, Error, Lease, Region, check_range};

/// A reference-counted handle to device memory, or to a part of it.
///
/// Graphs, registrations and buckets use memory after the call that set them up, so they take this
/// in place of a borrowed slice. It also works in cudarc's copies, and through its views in kernel
/// launches.
///
/// Handles are ordered against each other through the memory's [home stream](Shared::stream).
/// Handles that overlap may race, which gives unspecified numbers and never an invalid value.
#[derive(Debug)]
pub struct Shared<T> {
    /// Gives out cudarc's views. It must never free, nor be borrowed as `&mut CudaSlice`.
    alias: ManuallyDrop<CudaSlice<T>>,
    region: Region,
    /// Gives the alias to the events. Only a constructor knows that `T` is `'static`.
    retire: fn(Alias<T>, &Events),
}

impl<T: Element> Shared<T> {
    /// Takes over `slice`. Its stream becomes the home stream.
    ///
    /// # Panics
    ///
    /// cudarc panics if it cannot make an event, as after a fault that has ended the context.
    pub fn new(slice: CudaSlice<T>) -> Self {
        let (home, len) = (slice.stream().clone(), slice.len());
        // An error that cudarc has put aside would make it skip a wait below, and then panic.
        let earlier = home.context().check_err();
        // `leak` makes the home stream wait for all tracked uses so far.
        let ptr = slice.leak();
        // SAFETY: this is the allocation that `slice` just gave up.
        let owner = unsafe { home.upgrade_device_ptr::<T>(ptr, len) };
        home.context().record_err(earlier);
        // SAFETY: a slice frees its memory in the order of its stream.
        unsafe { Self::with_owner(&home, ptr, len, Arc::new(owner)) }
    }

    /// Wraps memory from another allocator. `owner` is dropped after the last handle, once
    /// `stream` has finished its work. If that takes over half a second, the drop returns, and
    /// leaves `owner` to the next time that such memory is wrapped or dropped.
    ///
    /// # Safety
    ///
    /// `ptr` is aligned for `T` and addresses `len` elements in the context of `stream`. They stay
    /// allocated until `owner` is dropped, and no Rust reference points to them.
    pub unsafe fn from_raw(
        stream: &Arc<CudaStream>,
        ptr: CUdeviceptr,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Self {
        let owner = AfterStream::new(stream, owner);
        // SAFETY: `AfterStream` keeps the caller's owner until the stream has finished.
        unsafe { Self::with_owner(stream, ptr, len, Arc::new(owner)) }
    }

    /// # Safety
    ///
    /// The memory stays allocated until `owner` is dropped and `home` has finished its work.
    unsafe fn with_owner(
        home: &Arc<CudaStream>,
        ptr: CUdeviceptr,
        len: usize,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        let context = home.context();
        // cudarc panics below if it has put an error aside. Keep that for the next call instead.
        let earlier = context.check_err();
        // SAFETY: `region` keeps the memory alive for as long as the alias, which never frees it.
        let mut alias = ManuallyDrop::new(unsafe { home.upgrade_device_ptr::<T>(ptr, len) });
        // SAFETY: the drop gives the alias to the events.
        let events = unsafe { Events::of(&mut alias, home) }.map(Arc::new);
        // Recording the new write event orders other streams after what `home` has done so far.
        drop(alias.device_ptr_mut(home));
        context.record_err(earlier);
        let region = Region {
            ptr,
            len,
            data_type: T::TYPE,
            context: context.clone(),
            home: Some(home.clone()),
            events,
            written: None,
            owner,
        };
        let retire = |alias, events: &Events| events.keep::<T>(alias);
        Self {
            alias,
            region,
            retire,
        }
    }

    /// Another handle, to the elements in `range`.
    ///
    /// # Errors
    ///
    /// Returns [`Error::OutOfRange`] unless `range` lies within this handle's elements, and
    /// [`Error::Cuda`] if the CUDA driver fails.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example() -> Result<(), gpucomm_buffer::Error> {
    /// # let stream = cudarc::driver::CudaContext::new(0)?.default_stream();
    /// # use gpucomm_buffer::Shared;
    /// let parameters = Shared::new(stream.clone_htod(&[1.0f32, 2.0, 3.0, 4.0])?);
    ///
    /// let biases = parameters.slice(2..)?;
    /// drop(parameters); // `biases` keeps the memory alive
    /// assert_eq!(stream.clone_dtoh(&biases)?, [3.0, 4.0]);
    /// # Ok(()) }
    /// ```
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        let Range { start, end } = check_range(range, self.len())?;
        // cudarc panics below if it cannot make an event.
        self.region.context.new_event(None)?;
        // The home stream, and so the new handle, waits for tracked writes through this one.
        if let Some(events) = self.region.tracked_events() {
            events.hold_back(self.stream(), false)?;
        }
        let (ptr, owner) = (
            self.region.ptr + (start * size_of::<T>()) as u64,
            self.region.owner.clone(),
        );
        // SAFETY: the range lies within memory that this owner keeps alive.
        let mut part = unsafe { Self::with_owner(self.stream(), ptr, end - start, owner) };
        part.region.written.clone_from(&self.region.written);
        Ok(part)
    }

    /// Has this handle and its parts set `written` whenever they are borrowed for writing.
    #[doc(hidden)]
    pub fn watched_by(mut self, written: &Arc<AtomicBool>) -> Self {
        self.region.written = Some(Arc::clone(written));
        self
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.region.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.region.len == 0
    }

    /// The home stream: the memory is freed in its order.
    pub fn stream(&self) -> &Arc<CudaStream> {
        self.alias.stream()
    }

    /// A cudarc view for reading.
    pub fn as_view(&self) -> CudaView<'_, T> {
        self.keep_last_read();
        self.alias.as_view()
    }

    /// A cudarc view for writing.
    pub fn as_view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.region.note_write();
        self.keep_last_read();
        self.alias.as_view_mut()
    }
}

impl<T: Element> From<CudaSlice<T>> for Shared<T> {
    fn from(slice: CudaSlice<T>) -> Self {
        Self::new(slice)
    }
}

impl<T> Shared<T> {
    fn keep_last_read(&self) {
        if let Some(events) = self.region.tracked_events() {
            self.region
                .context
                .record_err(events.keep_last_read(self.alias.stream()));
        }
    }
}

impl<T> Drop for Shared<T> {
    fn drop(&mut self) {
        // cudarc's own waits would be skipped after an error that it has put aside.
        if let Some(events) = self.region.tracked_events() {
            self.region
                .context
                .record_err(events.hold_back(self.alias.stream(), true));
        }
        // SAFETY: the alias is not used again.
        let alias = Alias(ManuallyDrop::new(unsafe {
            ManuallyDrop::take(&mut self.alias)
        }));
        if let Some(events) = &self.region.events {
            (self.retire)(alias, events);
        }
    }
}

// SAFETY: the alias and the region describe the same memory.
unsafe impl<T: Element> Buffer for Shared<T> {
    type Element = T;

    #[inline]
    fn element_count(&self) -> usize {
        self.len()
    }

    #[inline]
    fn lease<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        self.region.lease_for(stream, false)
    }

    fn region(&self) -> Option<Region> {
        Some(self.region.clone())
    }
}

// SAFETY: every bit pattern is a valid `Element`.
unsafe impl<T: Element> BufferMut for Shared<T> {
    #[inline]
    fn lease_mut<'a>(&'a mut self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        self.region.lease_for(stream, true)
    }
}

impl<T> DeviceSlice<T> for Shared<T> {
    fn len(&self) -> usize {
        self.region.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.alias.stream()
    }
}

impl<T> DevicePtr<T> for Shared<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.keep_last_read();
        self.alias.device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for Shared<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.region.note_write();
        self.alias.device_ptr_mut(stream)
    }
}
