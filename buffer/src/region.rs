//! A claim on device memory that outlives any borrow.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaContext, CudaStream};

use crate::events::Events;
use crate::lease::{Access, cast_len, check_context, check_home};
use crate::stream::{bind, is_captured};
use crate::{DataType, Error, Lease, Part, Watch, check_range};

/// Device memory together with a reference to its owner. It stays allocated while this exists.
#[derive(Clone, Debug)]
pub struct Region {
    pub(crate) ptr: CUdeviceptr,
    pub(crate) len: usize,
    pub(crate) data_type: DataType,
    pub(crate) context: Arc<CudaContext>,
    /// The stream in whose order the owner frees the memory. Without one it waits for them all.
    pub(crate) home: Option<Arc<CudaStream>>,
    /// The events of the handle that this came from. They go before the owner does.
    pub(crate) events: Option<Arc<Events>>,
    /// What orders its uses, if it has no home.
    pub(crate) part: Option<Arc<Part>>,
    pub(crate) watch: Option<Arc<Watch>>,
    pub(crate) owner: Arc<dyn Any + Send + Sync>,
}

impl Region {
    /// Describes memory that `owner` keeps allocated.
    ///
    /// # Safety
    ///
    /// `ptr` is aligned for `data_type` and addresses `len` such elements in `context`, which may
    /// be overwritten with any bits. They are freed only after `owner` has been dropped and every
    /// stream of `context` has finished the work that it held then.
    pub unsafe fn new(
        context: &Arc<CudaContext>,
        ptr: CUdeviceptr,
        len: usize,
        data_type: DataType,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self {
            ptr,
            len,
            data_type,
            context: context.clone(),
            home: None,
            events: None,
            part: None,
            watch: None,
            owner,
        }
    }

    /// Has its leases ordered through `part`.
    ///
    /// # Safety
    ///
    /// `part` covers the same bytes.
    #[doc(hidden)]
    pub unsafe fn ordered_by(mut self, part: Part) -> Self {
        self.part = Some(Arc::new(part));
        self
    }

    /// The device address of the first element.
    pub fn ptr(&self) -> CUdeviceptr {
        self.ptr
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The size in bytes.
    pub fn num_bytes(&self) -> usize {
        self.len * self.data_type.size()
    }

    /// The type of the elements.
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// The context that the memory belongs to.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    /// Whether the memory is a [`Shared`](crate::Shared)'s, whose release is local to this process.
    #[doc(hidden)]
    pub fn is_shared(&self) -> bool {
        self.home.is_some()
    }

    /// Borrows the memory for one operation on `stream` that reads or writes it.
    ///
    /// # Errors
    ///
    /// Fails as [`Buffer::lease`](crate::Buffer::lease) does.
    #[inline]
    pub fn lease<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        self.lease_for(stream, true)
    }

    /// As [`lease`](Self::lease), for an operation that is known to write or not to.
    #[doc(hidden)]
    #[inline]
    pub fn lease_for<'a>(
        &'a self,
        stream: &'a CudaStream,
        writes: bool,
    ) -> Result<Lease<'a>, Error> {
        if let Some(part) = &self.part {
            // SAFETY: it covers the same bytes, which are whole elements.
            return unsafe { part.lease(stream, writes, self.data_type) };
        }
        let home = self.home.as_deref();
        match home {
            Some(home) => check_home(home, stream)?,
            None => check_context(&self.context, stream)?,
        }
        self.admit(writes)?;
        let mut access = None;
        if let Some(events) = self.tracked_events() {
            events.hold_back(stream, writes)?;
            access = Some(if writes {
                Access::Write(events.write)
            } else {
                Access::Read(events.read)
            });
        }
        // SAFETY: the owner frees the memory after the work of `home`, or of every stream.
        unsafe { Lease::tracked(self.ptr, access, self.len, self.data_type, home, stream) }
    }

    /// The checks of a lease, for an operation that is captured in a graph.
    #[doc(hidden)]
    pub fn admit_to_graph(&self, stream: &CudaStream, writes: bool) -> Result<(), Error> {
        check_context(&self.context, stream).and_then(|()| self.admit(writes))
    }

    /// Whether freeing the memory now would disturb a capture of its home stream.
    #[doc(hidden)]
    pub fn is_home_captured(&self) -> bool {
        self.home.as_ref().is_some_and(|home| {
            // SAFETY: the region keeps its home, whose context is current.
            bind(&self.context).and_then(|()| unsafe { is_captured(home.cu_stream()) }) != Ok(false)
        })
    }

    /// The allocation that this is a part of, as an identity, and how many references it has.
    #[doc(hidden)]
    pub fn allocation(&self) -> (usize, usize) {
        (
            Arc::as_ptr(&self.owner).addr(),
            Arc::strong_count(&self.owner),
        )
    }

    #[inline]
    pub(crate) fn tracked_events(&self) -> Option<&Events> {
        let events = self.events.as_deref();
        events.filter(|_| self.context.is_managing_stream_synchronization())
    }

    #[inline]
    pub(crate) fn admit(&self, writes: bool) -> Result<(), Error> {
        self.watch.as_ref().map_or(Ok(()), |it| it.admit(writes))
    }

    pub(crate) fn narrow(self, range: Range<usize>) -> Option<Self> {
        let range = check_range(range, self.len).ok()?;
        let ptr = self.ptr + (range.start * self.data_type.size()) as u64;
        let len = range.len();
        // SAFETY: the range lies within the region.
        let part = (self.part.as_ref()).map(|part| unsafe {
            Arc::new(part.part(ptr..ptr + (len * self.data_type.size()) as u64))
        });
        Some(Self {
            ptr,
            len,
            part,
            ..self
        })
    }

    pub(crate) fn cast(self, data_type: DataType) -> Result<Self, Error> {
        let len = cast_len(self.ptr, self.num_bytes(), data_type)?;
        Ok(Self {
            len,
            data_type,
            ..self
        })
    }
}
