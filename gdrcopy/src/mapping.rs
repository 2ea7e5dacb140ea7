//! GPU memory that the CPU can copy to and from.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::Arc;

use crate::library::{self, check};
use crate::pin::PinnedPages;
use crate::{BufferMut, Caching, Element, Error, Gdr, MapOptions, Result};

/// GPU memory that the CPU can copy to and from. It keeps that memory allocated.
///
/// Copies happen at once, in the order of no stream. One that races with the GPU gives
/// unspecified numbers and never an invalid value, because there is no way to borrow the memory:
///
/// ```
/// fn first(mapping: &gdrcopy::Mapping<u32>) -> u32 {
///     mapping.to_vec().unwrap()[0]
/// }
/// ```
///
/// ```compile_fail,E0608
/// fn first(mapping: &gdrcopy::Mapping<u32>) -> u32 {
///     mapping[0]
/// }
/// ```
///
/// Copies have the buffer's own element type:
///
/// ```
/// # fn f(gdr: gdrcopy::Gdr, buffer: gdrcopy::Shared<u8>) -> gdrcopy::Result<()> {
/// gdr.map(&buffer)?.read(0, &mut [0_u8])
/// # }
/// ```
///
/// ```compile_fail,E0308
/// # fn f(gdr: gdrcopy::Gdr, buffer: gdrcopy::Shared<u8>) -> gdrcopy::Result<()> {
/// gdr.map(&buffer)?.read(0, &mut [false])
/// # }
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "gdr_mh_t")]
pub struct Mapping<T> {
    pin: Arc<PinnedPages>,
    len: usize,
    caching: Caching,
    element: PhantomData<T>,
}

impl Gdr {
    /// Pins `buffer` and maps it into this process. It may start and end anywhere in a GPU page.
    ///
    /// The buffer is a [`Shared`](crate::Shared), such as [`alloc`](crate::alloc) gives, or
    /// NVSHMEM's symmetric memory. A read-only view will not do:
    ///
    /// ```
    /// # fn f(gdr: gdrcopy::Gdr, buffer: gdrcopy::Shared<u8>) {
    /// gdr.map(&buffer);
    /// # }
    /// ```
    ///
    /// ```compile_fail,E0277
    /// # fn f(gdr: gdrcopy::Gdr, buffer: gdrcopy::Shared<u8>) {
    /// gdr.map(&buffer.as_view());
    /// # }
    /// ```
    #[doc(alias = "gdr_pin_buffer", alias = "gdr_map")]
    pub fn map<T: Element>(&self, buffer: &impl BufferMut<Element = T>) -> Result<Mapping<T>> {
        self.map_with(buffer, MapOptions::new())
    }

    /// [`Gdr::map`] with choices.
    pub fn map_with<T: Element>(
        &self,
        buffer: &impl BufferMut<Element = T>,
        options: MapOptions,
    ) -> Result<Mapping<T>> {
        let region = buffer.region().ok_or(Error::NotShared)?;
        let len = region.num_bytes() / size_of::<T>();
        let (pin, caching) = PinnedPages::new(self, region, options)?;
        Ok(Mapping {
            pin: Arc::new(pin),
            len,
            caching,
            element: PhantomData,
        })
    }
}

impl<T: Element> Mapping<T> {
    /// The number of elements, which is at least 1.
    #[allow(clippy::len_without_is_empty, reason = "it never is")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// How the CPU caches this memory.
    #[doc(alias = "gdr_get_info")]
    pub fn caching(&self) -> Caching {
        self.caching
    }

    /// Copies `source` to the elements from `start`. Work that is launched afterwards sees them.
    #[doc(alias = "gdr_copy_to_mapping")]
    pub fn write(&self, start: usize, source: &[T]) -> Result<()> {
        let target = self.address_of(start, source.len())?;
        let library = library::lock()?;
        let copy = library.gdr_copy_to_mapping()?;
        // SAFETY: the target is within the live mapping, and `source` has this many bytes.
        let status = unsafe {
            copy(
                self.pin.handle,
                target,
                source.as_ptr().cast(),
                size_of_val(source),
            )
        };
        check("gdr_copy_to_mapping", status)
    }

    /// Fills `target` with the elements from `start`.
    #[doc(alias = "gdr_copy_from_mapping")]
    pub fn read(&self, start: usize, target: &mut [T]) -> Result<()> {
        let source = self.address_of(start, target.len())?;
        let library = library::lock()?;
        let copy = library.gdr_copy_from_mapping()?;
        let bytes = size_of_val(target);
        // SAFETY: the source is within the live mapping, and any bytes make a valid `Element`.
        let status = unsafe { copy(self.pin.handle, target.as_mut_ptr().cast(), source, bytes) };
        check("gdr_copy_from_mapping", status)
    }

    /// Copies all the elements.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut all = vec![T::default(); self.len];
        self.read(0, &mut all).map(|()| all)
    }

    /// Where the CPU sees `count` elements from `start`, if the mapping holds them all.
    #[inline]
    pub(crate) fn address_of(&self, start: usize, count: usize) -> Result<*mut c_void> {
        gpucomm_buffer::check_range(start..start.saturating_add(count), self.len)?;
        Ok(self.pin.start().wrapping_byte_add(start * size_of::<T>()))
    }
}
