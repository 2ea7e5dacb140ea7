//! Symmetric memory as cudarc, `nccl` and `gdrcopy` take it.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs,
    PushKernelArg, SyncOnDrop,
};
use gpucomm_buffer::{Buffer, BufferMut, Element, Lease, Region};

use crate::{Result, Symmetric};

impl<T: Element> Symmetric<T> {
    /// A cudarc view of this PE's elements, for reading.
    ///
    /// A view belongs to the default stream, so operations on views wait for each other through it.
    /// cudarc's copies and launches, `nccl` and `gdrcopy` also take the `Symmetric` itself, which
    /// orders nothing:
    ///
    /// ```no_run
    /// # use nvshmem::{Symmetric, cudarc::driver::*};
    /// # fn f(scale: CudaFunction, data: Symmetric<f32>, stream: std::sync::Arc<CudaStream>) {
    /// stream.launch_builder(&scale).arg(&data).arg(&2.0f32);
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](crate::World#common-errors).
    pub fn as_view(&self) -> Result<CudaView<'_, T>> {
        Ok(self.slice_alias()?.as_view())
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
        self.slice_alias()?;
        let slice = self
            .alias
            .0
            .get_mut()
            .expect("the alias has just been made");
        Ok(slice.as_view_mut())
    }

    fn slice_alias(&self) -> Result<&CudaSlice<T>> {
        if let Some(slice) = self.alias.0.get() {
            return Ok(slice);
        }
        // What cudarc does with a view cannot be seen from here.
        self.runtime()
            .may_feed_other_gpus
            .store(true, Ordering::Relaxed);
        // cudarc panics below if it cannot make an event.
        self.runtime().bind()?;
        self.runtime().context.new_event(None)?;
        Ok(self.alias.0.get_or_init(|| {
            let stream = &self.runtime().stream;
            // SAFETY: `self` keeps the memory alive for as long as the alias, which never frees it.
            ManuallyDrop::new(unsafe { stream.upgrade_device_ptr(self.address, self.len()) })
        }))
    }

    fn to_region(&self) -> Region {
        let (context, owner) = (&self.runtime().context, self.allocation.clone());
        // SAFETY: a block is freed only after its last handle has gone and the GPU has drained.
        unsafe { Region::new(context, self.address, self.len(), T::TYPE, owner) }
    }
}

// SAFETY: the lease and the region both take their extent from `self`.
unsafe impl<T: Element> Buffer for Symmetric<T> {
    type Element = T;

    #[inline]
    fn element_count(&self) -> usize {
        self.len()
    }

    #[inline]
    fn lease<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, gpucomm_buffer::Error> {
        if stream.context().cu_ctx() != self.runtime().context.cu_ctx() {
            // Let the region word the refusal.
            drop(self.to_region().lease(stream)?);
        }
        // SAFETY: a block is freed only after its last handle has gone and the GPU has drained.
        Ok(unsafe { Lease::unordered(self.address, self.len(), T::TYPE) })
    }

    fn region(&self) -> Option<Region> {
        Some(self.to_region())
    }
}

// SAFETY: every bit pattern is a valid `Element`.
unsafe impl<T: Element> BufferMut for Symmetric<T> {
    #[inline]
    fn lease_mut<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> Result<Lease<'a>, gpucomm_buffer::Error> {
        Buffer::lease(self, stream)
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

impl<T> DevicePtr<T> for Symmetric<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        // cudarc passes our own stream for a copy that it then enqueues on another GPU.
        if std::ptr::eq(stream, &*self.runtime().stream) {
            self.runtime()
                .may_feed_other_gpus
                .store(true, Ordering::Relaxed);
        }
        // A free waits only for the world's context.
        let is_foreign = stream.context().cu_ctx() != self.runtime().context.cu_ctx();
        (self.address, SyncOnDrop::Sync(is_foreign.then_some(stream)))
    }
}

impl<T> DevicePtrMut<T> for Symmetric<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        DevicePtr::device_ptr(self, stream)
    }
}

// SAFETY: the kernel gets the address of memory that outlives the launch.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b Symmetric<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b Symmetric<T>) -> &mut Self {
        self.arg(&buffer.address)
    }
}
