//! Waiting for other PEs to write to symmetric integers.

use std::ffi::c_int;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpucomm_buffer::{Buffer, Element};
use nvshmem_sys::{Library, cudaStream_t};

use crate::error::check_len;
use crate::ffi::pointer;
use crate::runtime::{SIGNALS, Target};
use crate::{Result, Symmetric};

/// How a word in memory must compare with a given value for a wait to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Compare {
    /// The word equals the value.
    Eq = 0,
    /// The word differs from the value.
    Ne = 1,
    /// The word is greater than the value.
    Gt = 2,
    /// The word is at most the value.
    Le = 3,
    /// The word is less than the value.
    Lt = 4,
    /// The word is at least the value.
    Ge = 5,
}

/// The elements, their number, a mask, the comparison, what to compare with, and the stream.
type Wait<T, With> = unsafe extern "C" fn(*mut T, usize, *const c_int, c_int, With, cudaStream_t);

mod sealed {
    use super::{Library, Result, Wait};

    pub trait Sealed: Sized {
        fn all(library: &Library) -> Result<Wait<Self, Self>>;
        fn each(library: &Library) -> Result<Wait<Self, *mut Self>>;
    }
}

/// An integer of 16, 32 or 64 bits, which NVSHMEM can wait on.
pub trait Waitable: Element + sealed::Sealed {}

macro_rules! waitable {
    ($($type:ty: $all:ident $each:ident,)*) => {$(
        impl Waitable for $type {}
        impl sealed::Sealed for $type {
            fn all(library: &Library) -> Result<Wait<Self, Self>> {
                Ok(library.$all()?)
            }
            fn each(library: &Library) -> Result<Wait<Self, *mut Self>> {
                Ok(library.$each()?)
            }
        }
    )*};
}

waitable! {
    i16: nvshmemx_short_wait_until_all_on_stream nvshmemx_short_wait_until_all_vector_on_stream,
    u16: nvshmemx_ushort_wait_until_all_on_stream nvshmemx_ushort_wait_until_all_vector_on_stream,
    i32: nvshmemx_int32_wait_until_all_on_stream nvshmemx_int32_wait_until_all_vector_on_stream,
    u32: nvshmemx_uint32_wait_until_all_on_stream nvshmemx_uint32_wait_until_all_vector_on_stream,
    i64: nvshmemx_int64_wait_until_all_on_stream nvshmemx_int64_wait_until_all_vector_on_stream,
    u64: nvshmemx_uint64_wait_until_all_on_stream nvshmemx_uint64_wait_until_all_vector_on_stream,
}

impl<T: Waitable> Symmetric<T> {
    /// Holds `stream` back until each of this PE's elements compares so with `value`.
    ///
    /// Stream-ordered. Follow it with [`World::synchronize`](crate::World::synchronize) to wait
    /// with a deadline.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NeedsMps`](crate::Error::NeedsMps) if PEs share a GPU without MPS. See also
    /// the [common errors](crate::World#common-errors).
    ///
    /// # Examples
    ///
    /// PE 0 has a flag for each PE, and waits until all are raised:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let flags = world.alloc::<u32>(world.n_pes())?;
    ///
    /// flags.put_value(world.my_pe(), 1, 0, &stream)?;
    /// if world.my_pe() == 0 {
    ///     flags.wait_until(nvshmem::Compare::Ne, 0, &stream)?;
    ///     assert_eq!(flags.to_vec(&stream)?, [1, 1]);
    /// }
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_wait_until", alias = "nvshmem_wait_until_all")]
    pub fn wait_until(&self, compare: Compare, value: T, stream: &Arc<CudaStream>) -> Result<()> {
        let target = self.runtime().enter(stream)?;
        self.wait(T::all(self.runtime().library)?, compare, value, target)
    }

    /// Like [`wait_until`](Symmetric::wait_until), with a value of its own for each element.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Length`](crate::Error::Length) unless there is one value for each element,
    /// and [`Error::NeedsMps`](crate::Error::NeedsMps) if PEs share a GPU without MPS. See also the
    /// [common errors](crate::World#common-errors).
    ///
    /// # Examples
    ///
    /// PE 0 waits until it has counted 3 messages of its own, and 5 of PE 1:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let counters = world.alloc::<u64>(world.n_pes())?;
    /// let own_counter = counters.signal(world.my_pe())?;
    /// for _ in 0..[3, 5][world.my_pe()] {
    ///     own_counter.update(nvshmem::SignalOp::Add(1), 0, &stream)?;
    /// }
    ///
    /// if world.my_pe() == 0 {
    ///     let expected = stream.clone_htod(&[3u64, 5])?;
    ///     counters.wait_until_each(nvshmem::Compare::Ge, &expected, &stream)?;
    ///     assert_eq!(counters.to_vec(&stream)?, [3, 5]);
    /// }
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_wait_until_all_vector")]
    pub fn wait_until_each(
        &self,
        compare: Compare,
        values: &impl Buffer<Element = T>,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        let target = self.runtime().enter(stream)?;
        let mut values = target.read(values)?;
        check_len(
            "wait_until_each",
            "list of values",
            self.len(),
            values.len(),
        )?;
        self.runtime().require_mps("wait_until")?;
        values.confirm();
        self.wait(
            T::each(self.runtime().library)?,
            compare,
            pointer(values.ptr()),
            target,
        )
    }

    fn wait<With>(
        &self,
        wait: Wait<T, With>,
        compare: Compare,
        with: With,
        target: Target<'_>,
    ) -> Result<()> {
        self.runtime().require_mps("wait_until")?;
        if self.is_empty() {
            return Ok(());
        }
        let (elements, no_mask) = (pointer(self.address), std::ptr::null());
        self.runtime().world().channel.expect_signals();
        self.name_on(target)?;
        target.enqueue(SIGNALS, |_| {
            // SAFETY: the elements are symmetric, and the run is not limited. A list of values has
            // the same length, and the caller's lease keeps it.
            unsafe {
                wait(
                    elements,
                    self.len(),
                    no_mask,
                    compare as c_int,
                    with,
                    target.raw(),
                )
            };
            Ok(())
        })
    }
}
