//! Reference-counted device memory.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use cudarc::driver::sys::{CUdeviceptr, CUresult};
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice,
    DriverError, SyncOnDrop,
};

use crate::events::{Alias, Events};
use crate::foreign::AfterStream;
use crate::lease::cast_len;
use crate::{Buffer, BufferMut, Element, Error, Lease, Region, Watch, check_range};

/// An address far from any memory. cudarc's traits cannot refuse, but its copies fail on this.
const NOWHERE: CUdeviceptr = 1 << 62;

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
            part: None,
            watch: None,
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
        self.slice_as(start * size_of::<T>()..end * size_of::<T>())
    }

    /// Another handle, to these `bytes` as elements of another type.
    #[doc(hidden)]
    pub fn slice_as<U: Element>(&self, bytes: Range<usize>) -> Result<Shared<U>, Error> {
        let bytes = check_range(bytes, self.region.num_bytes())?;
        let ptr = self.region.ptr + bytes.start as u64;
        let len = cast_len(ptr, bytes.len(), U::TYPE)?;
        // cudarc panics below if it cannot make an event.
        self.region.context.new_event(None)?;
        // The home stream, and so the new handle, waits for tracked writes through this one.
        if let Some(events) = self.region.tracked_events() {
            events.hold_back(self.stream(), false)?;
        }
        let owner = self.region.owner.clone();
        // SAFETY: the range is aligned, and lies within memory that this owner keeps alive.
        let mut part = unsafe { Shared::with_owner(self.stream(), ptr, len, owner) };
        part.region.watch.clone_from(&self.region.watch);
        Ok(part)
    }

    /// Has `watch` admit each use of this handle and its parts.
    #[doc(hidden)]
    pub fn watched_by(mut self, watch: &Arc<Watch>) -> Self {
        self.region.watch = Some(Arc::clone(watch));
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
        self.prepare_view(false);
        self.alias.as_view()
    }

    /// A cudarc view for writing.
    pub fn as_view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.prepare_view(true);
        self.alias.as_view_mut()
    }
}

impl<T: Element> From<CudaSlice<T>> for Shared<T> {
    fn from(slice: CudaSlice<T>) -> Self {
        Self::new(slice)
    }
}

impl<T> Shared<T> {
    /// Admits a use by cudarc on `stream`, or on any. The caller has no way to return the reason.
    fn admit(&self, stream: Option<&CudaStream>, writes: bool) -> bool {
        let (Some(watch), home) = (&self.region.watch, self.alias.stream()) else {
            return true;
        };
        // A bucket's result is on the home stream, and not in this handle's events.
        if let Some(events) = self.region.tracked_events()
            && stream.is_none_or(|stream| stream.cu_stream() != home.cu_stream())
        {
            self.region.context.record_err(events.follow(home));
        }
        let admitted = watch.admit(writes);
        admitted
            .inspect_err(|error| tracing::error!("{error}"))
            .is_ok()
    }

    /// A refusal fails cudarc's next call, which is the one that is given the view.
    fn prepare_view(&self, writes: bool) {
        self.keep_last_read();
        if !self.admit(None, writes) {
            let refusal = DriverError(CUresult::CUDA_ERROR_ILLEGAL_STATE);
            self.region.context.record_err::<()>(Err(refusal));
        }
    }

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
        if !self.admit(Some(stream), false) {
            return (NOWHERE, SyncOnDrop::Sync(None));
        }
        self.keep_last_read();
        self.alias.device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for Shared<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        if !self.admit(Some(stream), true) {
            return (NOWHERE, SyncOnDrop::Sync(None));
        }
        self.alias.device_ptr_mut(stream)
    }
}
