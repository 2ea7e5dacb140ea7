//! Buffers whose element type is chosen at run time.

use cudarc::driver::CudaStream;

use crate::lease::cast_len;
use crate::{Buffer, BufferMut, DataType, Element, Error, Lease, Region};

/// The [`Buffer::Element`] of a [`Dynamic`] buffer.
#[derive(Debug)]
pub enum Untyped {}

/// The bytes of a buffer, seen as elements of a type that is chosen at run time.
#[derive(Debug)]
pub struct Dynamic<B> {
    buffer: B,
    len: usize,
    data_type: DataType,
}

impl<B: Buffer<Element: Element>> Dynamic<B> {
    /// Sees `buffer`, or a reference to one, as elements of `data_type`.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Misaligned`] unless the buffer holds a whole number of such elements. Each
    /// operation checks the alignment.
    ///
    /// # Examples
    ///
    /// A framework that stores its tensors as bytes names their type at run time:
    ///
    /// ```no_run
    /// # fn example() -> Result<(), gpucomm_buffer::Error> {
    /// # let stream = cudarc::driver::CudaContext::new(0)?.default_stream();
    /// # use gpucomm_buffer::{Buffer, DataType, Dynamic};
    /// let mut storage = stream.alloc_zeros::<u8>(4096)?;
    ///
    /// let gradients = Dynamic::new(&mut storage, DataType::BF16)?;
    /// assert_eq!(gradients.element_count(), 2048);
    /// # Ok(()) }
    /// ```
    pub fn new(buffer: B, data_type: DataType) -> Result<Self, Error> {
        let len = cast_len(
            0,
            buffer.element_count() * size_of::<B::Element>(),
            data_type,
        )?;
        Ok(Self {
            buffer,
            len,
            data_type,
        })
    }

    /// The type of the elements.
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// Gives the buffer back.
    pub fn into_inner(self) -> B {
        self.buffer
    }
}

// SAFETY: `cast` keeps the bytes and checks size and alignment for the new type.
unsafe impl<B: Buffer> Buffer for Dynamic<B> {
    type Element = Untyped;

    fn element_count(&self) -> usize {
        self.len
    }

    fn lease<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        self.buffer.lease(stream)?.cast(self.data_type)
    }

    fn lease_for_graph<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        self.buffer.lease_for_graph(stream)?.cast(self.data_type)
    }

    fn region(&self) -> Option<Region> {
        self.buffer.region()?.cast(self.data_type).ok()
    }
}

// SAFETY: `B` may be overwritten with any bits.
unsafe impl<B: BufferMut> BufferMut for Dynamic<B> {
    fn lease_mut<'a>(&'a mut self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        self.buffer.lease_mut(stream)?.cast(self.data_type)
    }
}
