//! Buffers that a handle owns while a side stream works on them.
//!
//! A [`Lease`] keeps a buffer alive by making its home stream wait, which stops the computation that
//! should overlap. Nobody can free what a handle owns, so here that wait is put off until the handle
//! gives the buffer back.

use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaSlice, CudaStream, DriverError};
use parking_lot::Mutex;

use crate::lease::Claim;
use crate::stream::Marker;
use crate::{Buffer, BufferMut, Dynamic, Element, Error, Lease, RawBuffer, Region, Shared};

/// What an overlapped operation can own.
///
/// That is a `CudaSlice`, a [`Shared`], a [`Dynamic`], a [`RawBuffer`] or symmetric memory, and any
/// other buffer in a `Box`. A buffer in an `Arc` can only be read, which other code may do meanwhile.
/// Several go in a tuple of up to four, or in a `Vec`.
///
/// # Safety
///
/// Only these crates implement it. What is lent stays allocated for as long as its owner exists.
pub unsafe trait Lend: 'static {
    /// The same shape, with a [`Lent`] in place of each buffer. Symmetric memory is lent as `&mut`.
    type Lent<'a>;

    #[doc(hidden)]
    fn lend<'a>(&'a mut self, claims: &'a Claims) -> Self::Lent<'a>;
}

/// The waits that the leases on one side stream have put off.
#[derive(Debug)]
pub struct Claims {
    side: Arc<CudaStream>,
    list: Mutex<Vec<Claim>>,
}

impl Claims {
    /// None so far.
    pub fn on(side: &Arc<CudaStream>) -> Self {
        Self {
            side: side.clone(),
            list: Mutex::default(),
        }
    }

    /// Makes `stream`, and the home of each buffer, wait for `end`.
    ///
    /// # Safety
    ///
    /// The buffers that were lent still exist. `stream` is live, and its context is current.
    pub unsafe fn settle(&self, end: &Marker, stream: CUstream) -> Result<(), DriverError> {
        // SAFETY: the caller vouches for the stream, and the buffers keep their homes and events.
        unsafe {
            end.hold_back(stream)?;
            self.list.lock().iter().try_for_each(|claim| {
                if claim.home != stream {
                    end.hold_back(claim.home)?;
                }
                claim.record()
            })
        }
    }

    fn take_over<'a>(&self, mut lease: Lease<'a>) -> Lease<'a> {
        self.list.lock().extend(lease.put_off());
        lease
    }
}

/// A buffer that an overlapped operation owns. Operations on the side stream take it as they take the
/// buffer itself.
#[derive(Debug)]
pub struct Lent<'a, B> {
    /// Private, so that nothing can be put in the buffer's place.
    buffer: &'a mut B,
    range: Range<usize>,
    claims: &'a Claims,
}

impl<'a, B: Buffer> Lent<'a, B> {
    fn new(buffer: &'a mut B, claims: &'a Claims) -> Self {
        Self {
            range: 0..buffer.element_count(),
            buffer,
            claims,
        }
    }

    /// The elements in `range`.
    ///
    /// # Errors
    ///
    /// Returns [`Error::OutOfRange`] unless `range` lies within the buffer.
    pub fn slice(&mut self, range: impl RangeBounds<usize>) -> Result<Lent<'_, B>, Error> {
        let Range { start, end } = crate::check_range(range, self.range.len())?;
        Ok(Lent {
            buffer: self.buffer,
            range: self.range.start + start..self.range.start + end,
            claims: self.claims,
        })
    }

    /// Another stream would not be ordered against the uses whose waits are put off.
    fn check(&self, stream: &CudaStream) -> Result<(), Error> {
        match *stream == *self.claims.side {
            true => Ok(()),
            false => Err(Error::Lent),
        }
    }
}

// SAFETY: leases and regions are those of the buffer, cut to a range that lies within it. The handle
// keeps the buffer until it has made the waits that `take_over` removes.
unsafe impl<B: Buffer> Buffer for Lent<'_, B> {
    type Element = B::Element;

    fn element_count(&self) -> usize {
        self.range.len()
    }

    fn lease<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        self.check(stream)?;
        let lease = self.claims.take_over(self.buffer.lease(stream)?);
        lease.narrow(self.range.clone())
    }

    fn lease_for_graph<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        let lease = self.buffer.lease_for_graph(stream)?;
        lease.narrow(self.range.clone())
    }

    fn region(&self) -> Option<Region> {
        self.buffer.region()?.narrow(self.range.clone())
    }
}

// SAFETY: as above, and `B` may be overwritten with any bits.
unsafe impl<B: BufferMut> BufferMut for Lent<'_, B> {
    fn lease_mut<'a>(&'a mut self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        self.check(stream)?;
        let lease = self.claims.take_over(self.buffer.lease_mut(stream)?);
        lease.narrow(self.range.clone())
    }
}

macro_rules! lend_itself {
    ($(<$T:ident: $bound:path> $type:ty,)*) => {$(
        // SAFETY: the memory is the buffer's own, or else its maker has vouched for it.
        unsafe impl<$T: $bound + 'static> Lend for $type {
            type Lent<'a> = Lent<'a, Self>;

            fn lend<'a>(&'a mut self, claims: &'a Claims) -> Self::Lent<'a> {
                Lent::new(self, claims)
            }
        }
    )*};
}

lend_itself! {
    <T: Element> CudaSlice<T>,
    <T: Element> Shared<T>,
    <T: Element> RawBuffer<T>,
    <B: Buffer> Dynamic<B>,
    <B: Buffer> Arc<B>,
}

// SAFETY: a lease of any length could be taken of the buffer, so it keeps its memory while it exists.
unsafe impl<B: Buffer + 'static> Lend for Box<B> {
    type Lent<'a> = Lent<'a, B>;

    fn lend<'a>(&'a mut self, claims: &'a Claims) -> Self::Lent<'a> {
        Lent::new(self, claims)
    }
}

// SAFETY: it only passes the call on.
unsafe impl<L: Lend> Lend for Vec<L> {
    type Lent<'a> = Vec<L::Lent<'a>>;

    fn lend<'a>(&'a mut self, claims: &'a Claims) -> Self::Lent<'a> {
        self.iter_mut().map(|each| each.lend(claims)).collect()
    }
}

// SAFETY: nothing is lent.
unsafe impl Lend for () {
    type Lent<'a> = ();

    fn lend(&mut self, _: &Claims) {}
}

macro_rules! lend_tuples {
    ($(($($L:ident $index:tt),*))*) => {$(
        // SAFETY: it only passes the call on.
        unsafe impl<$($L: Lend),*> Lend for ($($L,)*) {
            type Lent<'a> = ($($L::Lent<'a>,)*);

            fn lend<'a>(&'a mut self, claims: &'a Claims) -> Self::Lent<'a> {
                ($(self.$index.lend(claims),)*)
            }
        }
    )*};
}

lend_tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3));
