//! Put and get of evenly spaced elements.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpucomm_buffer::{Buffer, BufferMut, Element, Lease, check_range};

use crate::error::{check_disjoint, check_pe};
use crate::ffi::pointer;
use crate::runtime::Target;
use crate::{Error, Result, Symmetric};

/// CUDA's limit on the distance between the rows of a copy.
const MAX_PITCH: usize = i32::MAX as usize;

/// Which elements a strided transfer moves: for each `i` below `count`, the source's element
/// `i * src` goes to the destination's element `i * dst`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Strides {
    /// How many elements move.
    pub count: usize,
    /// The distance between them in the source, at least 1.
    pub src: usize,
    /// The distance between them in the destination, at least 1.
    pub dst: usize,
}

#[derive(Clone, Copy)]
enum Direction {
    Put,
    Get,
}

impl<T: Element> Symmetric<T> {
    /// Writes evenly spaced elements of `src` to evenly spaced elements on `pe`.
    ///
    /// Stream-ordered. NVSHMEM offers it only for PEs whose memory is mapped.
    ///
    /// # Errors
    ///
    /// - [`Error::NoSuchPe`] if there is no PE `pe`, and [`Error::NotMapped`] if it is reached over
    ///   a network.
    /// - [`Error::InvalidArgument`] if a stride is 0, or spans 2 GiB or more.
    /// - [`Error::OutOfRange`] if the last element lies outside either buffer.
    /// - [`Error::Overlap`] if `pe` is this PE, and the two spans overlap.
    ///
    /// See also the [common errors](crate::World#common-errors).
    ///
    /// # Examples
    ///
    /// Write the second column of a matrix of three rows and two columns:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let matrix = world.alloc::<i32>(3 * 2)?;
    /// let column = stream.clone_htod(&[7, 8, 9])?;
    ///
    /// let strides = nvshmem::Strides { count: 3, src: 1, dst: 2 };
    /// matrix.slice(1..)?.put_strided(&column, strides, 1 - world.my_pe(), &stream)?;
    /// world.barrier_all(&stream)?;
    /// assert_eq!(matrix.to_vec(&stream)?, [0, 7, 0, 8, 0, 9]);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_iput")]
    pub fn put_strided(
        &self,
        src: &impl Buffer<Element = T>,
        strides: Strides,
        pe: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        let target = self.runtime().enter(stream)?;
        let _own = self.use_at(pe, target, true)?;
        self.strided(Direction::Put, target.read(src)?, strides, pe, target)
    }

    /// Reads evenly spaced elements on `pe` into evenly spaced elements of `dst`.
    ///
    /// Stream-ordered. NVSHMEM offers it only for PEs whose memory is mapped.
    ///
    /// # Errors
    ///
    /// Fails as [`put_strided`](Symmetric::put_strided) does.
    ///
    /// # Examples
    ///
    /// Read the diagonal of the other PE's matrix of three rows and three columns:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let matrix = world.alloc::<i32>(3 * 3)?;
    /// matrix.copy_from_host(&[1, 2, 3, 4, 5, 6, 7, 8, 9], &stream)?;
    /// world.barrier_all(&stream)?;
    ///
    /// let mut diagonal = stream.alloc_zeros::<i32>(3)?;
    /// let strides = nvshmem::Strides { count: 3, src: 4, dst: 1 };
    /// matrix.get_strided(&mut diagonal, strides, 1 - world.my_pe(), &stream)?;
    /// world.synchronize(&stream)?;
    /// assert_eq!(stream.clone_dtoh(&diagonal)?, [1, 5, 9]);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_iget")]
    pub fn get_strided(
        &self,
        dst: &mut impl BufferMut<Element = T>,
        strides: Strides,
        pe: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        let target = self.runtime().enter(stream)?;
        let _own = self.use_at(pe, target, false)?;
        self.strided(Direction::Get, target.write(dst)?, strides, pe, target)
    }

    fn strided(
        &self,
        direction: Direction,
        mut lease: Lease<'_>,
        strides: Strides,
        pe: usize,
        target: Target<'_>,
    ) -> Result<()> {
        let (runtime, library) = (self.runtime(), self.runtime().library);
        let (local, remote) = ((lease.ptr(), lease.len()), (self.address, self.len()));
        let (operation, src, dst) = match direction {
            Direction::Put => ("put_strided", local, remote),
            Direction::Get => ("get_strided", remote, local),
        };
        let number = check_pe(pe, runtime.n_pes)?;
        let size = size_of::<T>();
        let from = src.0..src.0 + span(operation, strides.count, strides.src, size, src.1)?;
        let to = dst.0..dst.0 + span(operation, strides.count, strides.dst, size, dst.1)?;
        if !runtime.is_mapped[pe] {
            return Err(Error::NotMapped { operation, pe });
        }
        if pe == runtime.my_pe {
            check_disjoint(operation, &from, &to)?;
        }
        if strides.count == 0 {
            return Ok(());
        }
        let copy = match (direction, size) {
            (Direction::Put, 1) => library.nvshmemx_iput8_on_stream(),
            (Direction::Put, 2) => library.nvshmemx_iput16_on_stream(),
            (Direction::Put, 4) => library.nvshmemx_iput32_on_stream(),
            (Direction::Put, _) => library.nvshmemx_iput64_on_stream(),
            (Direction::Get, 1) => library.nvshmemx_iget8_on_stream(),
            (Direction::Get, 2) => library.nvshmemx_iget16_on_stream(),
            (Direction::Get, 4) => library.nvshmemx_iget32_on_stream(),
            (Direction::Get, _) => library.nvshmemx_iget64_on_stream(),
        }?;
        let Strides { count, src, dst } = strides;
        let (to, from) = (pointer(to.start), pointer(from.start));
        lease.confirm();
        target.enqueue(None, |_| {
            // SAFETY: every element touched lies within its buffer, the PE is mapped, and the
            // lease keeps the local buffer.
            unsafe {
                copy(
                    to,
                    from,
                    dst as isize,
                    src as isize,
                    count,
                    number,
                    target.raw(),
                )
            };
            Ok(())
        })
    }
}

/// The bytes from the first element touched to the end of the last, in a buffer of `len`.
fn span(
    operation: &'static str,
    count: usize,
    stride: usize,
    size: usize,
    len: usize,
) -> Result<u64> {
    if stride == 0 || stride > MAX_PITCH / size {
        let problem = format!("the stride {stride} is not within 1..={}", MAX_PITCH / size);
        return Err(Error::invalid(operation, problem));
    }
    let end = count
        .checked_sub(1)
        .map_or(0, |last| last.saturating_mul(stride).saturating_add(1));
    check_range(..end, len)?;
    Ok((end * size) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_element_must_exist_but_not_the_gap_after_it() {
        assert_eq!(span("put", 3, 4, 2, 9).unwrap(), 18);
        assert!(matches!(
            span("put", 3, 4, 2, 8),
            Err(Error::OutOfRange { end: 9, .. })
        ));
        assert_eq!(span("put", 0, 4, 2, 0).unwrap(), 0);
    }

    #[test]
    fn a_count_or_stride_that_overflows_is_refused() {
        assert!(span("put", usize::MAX, 2, 1, 100).is_err());
        assert!(span("put", 1, usize::MAX, 1, 100).is_err());
        assert!(span("put", 2, 0, 1, 100).is_err());
    }
}
