//! The events of a [`Shared`](crate::Shared) handle, which a graph goes on using after its drop.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DriverError};

use crate::lease::take_event;
use crate::stream::{Event, bind};

/// The two events of a cudarc slice.
#[derive(Debug)]
pub(crate) struct Events {
    pub read: Event,
    pub write: Event,
    /// The slice that owns them, once its handle is gone.
    owner: OnceLock<Box<dyn Any + Send + Sync>>,
}

/// A slice that does not own its memory.
#[derive(Debug)]
pub(crate) struct Alias<T>(pub ManuallyDrop<CudaSlice<T>>);

impl<T> Drop for Alias<T> {
    fn drop(&mut self) {
        // SAFETY: the slice is not used again. `leak` destroys its events, and frees nothing.
        unsafe { ManuallyDrop::take(&mut self.0) }.leak();
    }
}

impl Events {
    pub fn new(read: Event, write: Event) -> Self {
        let owner = OnceLock::new();
        Self { read, write, owner }
    }

    /// The events of a new slice, if it has any.
    ///
    /// # Safety
    ///
    /// The slice outlives the result, or is given to [`keep`](Self::keep).
    pub unsafe fn of<T>(slice: &mut CudaSlice<T>, home: &CudaStream) -> Option<Self> {
        let read = take_event(slice.device_ptr(home).1)?;
        Some(Self::new(read, take_event(slice.device_ptr_mut(home).1)?))
    }

    pub fn keep<T: 'static>(&self, alias: Alias<T>) {
        self.owner.get_or_init(|| Box::new(alias));
    }

    /// Makes `stream` wait for the last write, and with `also_reads` for the last read.
    #[inline]
    pub fn hold_back(&self, stream: &CudaStream, also_reads: bool) -> Result<(), DriverError> {
        bind(stream.context())?;
        // SAFETY: the events live as long as `self`, and the stream is borrowed.
        unsafe {
            self.write.hold_back(stream.cu_stream())?;
            if also_reads {
                self.read.hold_back(stream.cu_stream())
            } else {
                Ok(())
            }
        }
    }

    /// Makes later uses wait for all that `home` holds now.
    pub fn follow(&self, home: &CudaStream) -> Result<(), DriverError> {
        self.hold_back(home, false)?;
        // SAFETY: the event lives as long as `self`, and the stream is borrowed.
        unsafe { self.write.record(home.cu_stream()) }
    }

    /// Makes the free, which `home` orders, wait for the last read. cudarc's next read replaces it.
    pub fn keep_last_read(&self, home: &CudaStream) -> Result<(), DriverError> {
        bind(home.context())?;
        // SAFETY: the event lives as long as `self`, and the stream is borrowed.
        unsafe { self.read.hold_back(home.cu_stream()) }
    }
}
