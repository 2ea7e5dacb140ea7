//! A claim on device memory that outlives any borrow.

use std::any::Any;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaContext, CudaStream};

use crate::lease::{cast_len, check_context, check_home};
use crate::{DataType, Error, Lease};

/// Device memory together with a reference to its owner. It stays allocated while this exists.
#[derive(Clone, Debug)]
pub struct Region {
    pub(crate) ptr: CUdeviceptr,
    pub(crate) len: usize,
    pub(crate) data_type: DataType,
    pub(crate) context: Arc<CudaContext>,
    /// The stream in whose order the owner frees the memory. Without one it waits for them all.
    pub(crate) home: Option<Arc<CudaStream>>,
    pub(crate) _owner: Arc<dyn Any + Send + Sync>,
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
            _owner: owner,
        }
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
        let home = self.home.as_deref();
        match home {
            Some(home) => check_home(home, stream)?,
            None => check_context(&self.context, stream)?,
        }
        // SAFETY: the owner frees the memory after the work of `home`, or of every stream.
        unsafe { Lease::tracked((self.ptr, None), self.len, self.data_type, home, stream) }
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
