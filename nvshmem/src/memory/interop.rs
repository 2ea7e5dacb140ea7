//! Symmetric memory as cudarc, `nccl` and `gdrcopy` take it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs,
    PushKernelArg, SyncOnDrop,
};
use gpucomm_buffer::{Buffer, BufferMut, Claims, Element, Lease, Lend, Region};

use crate::{Result, Symmetric};

impl<T: Element> Symmetric<T> {
    /// A cudarc view of this PE's elements, for reading.
    ///
    /// A view belongs to the default stream, so operations on views wait for each other through it.
    /// cudarc's copies and launches, `nccl` and `gdrcopy` also take the `Symmetric` itself, which
    /// waits only for earlier uses of the same elements:
    ///
    /// ```no_run
    /// # use nvshmem::{Symmetric, cudarc::driver::*};
    /// # fn f(scale: CudaFunction, mut data: Symmetric<f32>, stream: std::sync::Arc<CudaStream>) {
    /// stream.launch_builder(&scale).arg(&mut data).arg(&2.0f32);
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](crate::World#common-errors).
    pub fn as_view(&self) -> Result<CudaView<'_, T>> {
        self.prepare_view()?;
        // SAFETY: the part holds this many `T`s.
        let view = unsafe { self.part.slice(None, false)?.transmute(self.len()) };
        Ok(view.expect("the part is as long as its handle"))
    }

    /// A cudarc view of this PE's elements, for writing.
    ///
    /// A view cannot outlive its handle:
    ///
    /// ```no_run
    /// # fn f(mut data: nvshmem::Symmetric<u8>) -> nvshmem::Result<()> {
    /// let view = data.as_view_mut()?;
    /// drop(view);
    /// drop(data);
    /// # Ok(()) }
    /// ```
    ///
    /// ```compile_fail,E0505
    /// # fn f(mut data: nvshmem::Symmetric<u8>) -> nvshmem::Result<()> {
    /// let view = data.as_view_mut()?;
    /// drop(data);
    /// drop(view);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](crate::World#common-errors).
    pub fn as_view_mut(&mut self) -> Result<CudaViewMut<'_, T>> {
        self.prepare_view()?;
        let len = self.len();
        // SAFETY: the part holds this many `T`s, and only a view of its slice is given out.
        let view = unsafe { self.part.slice_mut(None)?.transmute_mut(len) };
        Ok(view.expect("the part is as long as its handle"))
    }

    fn prepare_view(&self) -> Result<()> {
        // What cudarc does with a view cannot be seen from here.
        let runtime = self.runtime();
        runtime.may_feed_other_gpus.store(true, Ordering::Relaxed);
        runtime.bind()
    }
}

// SAFETY: the lease and the region both take their extent from `self`.
unsafe impl<T: Element> Buffer for Symmetric<T> {
    type Element = T;

    #[inline]
    fn element_count(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn lease<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, gpucomm_buffer::Error> {
        // SAFETY: the part holds `T`s.
        unsafe { self.part.lease(stream, false, T::TYPE) }
    }

    fn region(&self) -> Option<Region> {
        let (context, owner) = (&self.runtime().context, self.allocation.clone());
        // SAFETY: a block is freed only after its last handle has gone and the GPU has drained. The
        // part has the handle's own addresses.
        Some(unsafe {
            Region::new(context, self.address, self.len(), T::TYPE, owner)
                .ordered_by(self.part.part(self.addresses()))
        })
    }
}

// SAFETY: every bit pattern is a valid `Element`.
unsafe impl<T: Element> BufferMut for Symmetric<T> {
    #[inline(always)]
    fn lease_mut<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> Result<Lease<'a>, gpucomm_buffer::Error> {
        // SAFETY: the part holds `T`s.
        unsafe { self.part.lease(stream, true, T::TYPE) }
    }
}

// SAFETY: no stream frees symmetric memory, so its leases put no wait off, and any handle will do.
unsafe impl<T: Element> Lend for Symmetric<T> {
    type Lent<'a> = &'a mut Self;

    fn lend<'a>(&'a mut self, _: &'a Claims) -> &'a mut Self {
        self
    }
}

impl<T> DeviceSlice<T> for Symmetric<T> {
    fn len(&self) -> usize {
        Symmetric::len(self)
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.runtime().stream
    }
}

impl<T> Symmetric<T> {
    /// Whether `stream` is in another context, for whose work a free would not wait.
    fn is_foreign(&self, stream: &CudaStream) -> bool {
        let runtime = self.runtime();
        // cudarc passes our own stream for a copy that it then enqueues on another GPU.
        if std::ptr::eq(stream, &*runtime.stream) {
            runtime.may_feed_other_gpus.store(true, Ordering::Relaxed);
        }
        stream.context().cu_ctx() != runtime.context.cu_ctx()
    }
}

impl<T> DevicePtr<T> for Symmetric<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        let is_foreign = self.is_foreign(stream);
        let slice = self.part.tracked(Some(stream), false);
        let tracking = slice.map(|slice| slice.device_ptr(stream).1);
        (self.address, ending(tracking, is_foreign, stream))
    }
}

impl<T> DevicePtrMut<T> for Symmetric<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        let is_foreign = self.is_foreign(stream);
        // SAFETY: the slice is only asked for its address.
        let slice = unsafe { self.part.tracked_mut(Some(stream)) };
        let tracking = slice.map(|slice| slice.device_ptr_mut(stream).1);
        (self.address, ending(tracking, is_foreign, stream))
    }
}

/// An event cannot be recorded on a stream of another context, so the host waits for that.
fn ending<'a>(
    tracking: Option<SyncOnDrop<'a>>,
    is_foreign: bool,
    stream: &'a CudaStream,
) -> SyncOnDrop<'a> {
    match tracking {
        Some(tracking) if !is_foreign => tracking,
        tracking => {
            std::mem::forget(tracking);
            SyncOnDrop::Sync(is_foreign.then_some(stream))
        }
    }
}

// SAFETY: the kernel gets the address of memory that outlives the launch.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b Symmetric<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b Symmetric<T>) -> &mut Self {
        match buffer.part.tracked(None, false) {
            Some(slice) => self.arg(slice),
            None => self.arg(&buffer.address),
        }
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut Symmetric<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b mut Symmetric<T>) -> &mut Self {
        // SAFETY: a launch only takes the slice's address and its events.
        match unsafe { buffer.part.tracked_mut(None) } {
            Some(slice) => self.arg(slice),
            None => self.arg(&buffer.address),
        }
    }
}
