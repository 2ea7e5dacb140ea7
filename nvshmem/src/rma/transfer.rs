//! Put and get of contiguous ranges and single values.

use std::ffi::c_int;
use std::mem::transmute_copy;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, result, sys};
use gpucomm_buffer::{Buffer, BufferMut, Element, Lease};

use crate::error::{check_disjoint, check_len, check_pe};
use crate::ffi::{pointer, raw};
use crate::runtime::{Calls, Target};
use crate::{Result, Symmetric};

/// One-sided transfers. In each of them `self` names the memory on `pe`, which may be this PE, and
/// the other buffer is local.
///
/// Where `pe` is reached over a network, the local buffer must be symmetric or
/// [registered](crate::World::register).
impl<T: Element> Symmetric<T> {
    /// Writes `src`, of the same length, to these elements on `pe`.
    ///
    /// Stream-ordered: later work on `stream` may reuse `src`. The data is known to have arrived
    /// after a [quiet](crate::World::quiet) or a [barrier](crate::World::barrier_all).
    ///
    /// # Errors
    ///
    /// - [`Error::NoSuchPe`](crate::Error::NoSuchPe) if there is no PE `pe`.
    /// - [`Error::Length`](crate::Error::Length) if the two lengths differ.
    /// - [`Error::Overlap`](crate::Error::Overlap) if `pe` is this PE, and the two buffers overlap.
    /// - [`Error::Unregistered`](crate::Error::Unregistered) if `pe` is reached over a network, and
    ///   the local buffer is neither symmetric nor registered.
    ///
    /// See also the [common errors](crate::World#common-errors).
    ///
    /// # Examples
    ///
    /// Each PE writes to the inbox of the next:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let (outbox, inbox) = (world.alloc::<f32>(2)?, world.alloc::<f32>(2)?);
    /// outbox.copy_from_host(&[[1.0, 2.0], [3.0, 4.0]][world.my_pe()], &stream)?;
    ///
    /// inbox.put(&outbox, (world.my_pe() + 1) % world.n_pes(), &stream)?;
    /// world.barrier_all(&stream)?;
    /// assert_eq!(inbox.to_vec(&stream)?, [[3.0, 4.0], [1.0, 2.0]][world.my_pe()]);
    /// # Ok(()) }
    /// ```
    ///
    /// The element types must agree:
    ///
    /// ```no_run
    /// # use nvshmem::{Symmetric, cudarc::driver::*};
    /// # fn f(inbox: Symmetric<f32>, stream: std::sync::Arc<CudaStream>) -> nvshmem::Result<()> {
    /// inbox.put(&stream.alloc_zeros::<f32>(8)?, 1, &stream)
    /// # }
    /// ```
    ///
    /// ```compile_fail,E0271
    /// # use nvshmem::{Symmetric, cudarc::driver::*};
    /// # fn f(inbox: Symmetric<f32>, stream: std::sync::Arc<CudaStream>) -> nvshmem::Result<()> {
    /// inbox.put(&stream.alloc_zeros::<f64>(8)?, 1, &stream)
    /// # }
    /// ```
    #[doc(alias = "nvshmem_put", alias = "nvshmemx_putmem_on_stream")]
    #[inline]
    pub fn put(
        &self,
        src: &impl Buffer<Element = T>,
        pe: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        self.put_as(self.runtime().enter(stream)?, src, pe, true)
    }

    /// Reads these elements on `pe` into `dst`, of the same length.
    ///
    /// Stream-ordered: later work on `stream` sees the data.
    ///
    /// # Errors
    ///
    /// Fails as [`put`](Symmetric::put) does.
    ///
    /// # Examples
    ///
    /// Look up a row of an embedding table that the other PE holds. That PE makes no call:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let table = world.alloc::<f32>(1000 * 4)?; // 1000 rows of 4 on each PE
    /// let mut row = world.alloc::<f32>(4)?;
    /// table.copy_from_host(&[world.my_pe() as f32; 1000 * 4], &stream)?;
    /// world.barrier_all(&stream)?;
    ///
    /// let (owner, index) = (1 - world.my_pe(), 42);
    /// table.slice(4 * index..4 * (index + 1))?.get(&mut row, owner, &stream)?;
    /// assert_eq!(row.to_vec(&stream)?, [owner as f32; 4]);
    /// # Ok(()) }
    /// ```
    ///
    /// The destination must be writable:
    ///
    /// ```no_run
    /// # use nvshmem::{Symmetric, cudarc::driver::*};
    /// # fn f(data: Symmetric<f32>, mut local: CudaSlice<f32>, stream: std::sync::Arc<CudaStream>) {
    /// data.get(&mut local.as_view_mut(), 1, &stream);
    /// # }
    /// ```
    ///
    /// ```compile_fail,E0277
    /// # use nvshmem::{Symmetric, cudarc::driver::*};
    /// # fn f(data: Symmetric<f32>, mut local: CudaSlice<f32>, stream: std::sync::Arc<CudaStream>) {
    /// data.get(&mut local.as_view(), 1, &stream);
    /// # }
    /// ```
    #[doc(alias = "nvshmem_get", alias = "nvshmemx_getmem_on_stream")]
    #[inline]
    pub fn get(
        &self,
        dst: &mut impl BufferMut<Element = T>,
        pe: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        self.get_as(self.runtime().enter(stream)?, dst, pe, true)
    }

    /// Starts a [`put`](Symmetric::put) that later work on `stream` does not wait for, until a
    /// [quiet](crate::World::quiet) or a barrier on that stream.
    ///
    /// # Errors
    ///
    /// Fails as [`put`](Symmetric::put) does.
    ///
    /// # Examples
    ///
    /// Start a transfer to every PE, and complete them all with one barrier:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let me = world.my_pe();
    /// let (shard, layer) = (world.alloc::<f32>(2)?, world.alloc::<f32>(2 * world.n_pes())?);
    /// shard.copy_from_host(&[me as f32; 2], &stream)?;
    ///
    /// let own_part = layer.slice(2 * me..2 * (me + 1))?;
    /// for pe in 0..world.n_pes() {
    ///     own_part.put_nbi(&shard, pe, &stream)?;
    /// }
    /// world.barrier_all(&stream)?;
    /// assert_eq!(layer.to_vec(&stream)?, [0.0, 0.0, 1.0, 1.0]);
    /// # Ok(()) }
    /// ```
    ///
    /// The source must be symmetric, because cudarc could free a slice while the transfer runs:
    ///
    /// ```no_run
    /// # use nvshmem::{Symmetric, World, cudarc::driver::*};
    /// # fn f(world: World, inbox: Symmetric<f32>, stream: std::sync::Arc<CudaStream>) -> nvshmem::Result<()> {
    /// inbox.put_nbi(&world.alloc(8)?, 1, &stream)
    /// # }
    /// ```
    ///
    /// ```compile_fail,E0308
    /// # use nvshmem::{Symmetric, World, cudarc::driver::*};
    /// # fn f(world: World, inbox: Symmetric<f32>, stream: std::sync::Arc<CudaStream>) -> nvshmem::Result<()> {
    /// inbox.put_nbi(&stream.alloc_zeros(8)?, 1, &stream)
    /// # }
    /// ```
    #[doc(alias = "nvshmem_put_nbi", alias = "nvshmemx_putmem_nbi_on_stream")]
    pub fn put_nbi(&self, src: &Self, pe: usize, stream: &Arc<CudaStream>) -> Result<()> {
        let target = self.runtime().enter(stream)?;
        self.put_as(target, src, pe, target.capture.is_some())
    }

    /// Starts a [`get`](Symmetric::get) that later work on `stream` does not wait for, until a
    /// [quiet](crate::World::quiet) or a barrier on that stream.
    ///
    /// # Errors
    ///
    /// Fails as [`put`](Symmetric::put) does.
    ///
    /// # Examples
    ///
    /// Fetch the next layer's weights while this layer is computed:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let (weights, mut prefetched) = (world.alloc::<f32>(256)?, world.alloc::<f32>(256)?);
    /// weights.copy_from_host(&[world.my_pe() as f32; 256], &stream)?;
    /// world.barrier_all(&stream)?;
    ///
    /// let owner = 1 - world.my_pe();
    /// weights.get_nbi(&mut prefetched, owner, &stream)?;
    /// // ... compute this layer on `stream` ...
    /// world.quiet(&stream)?;
    /// assert_eq!(prefetched.to_vec(&stream)?, [owner as f32; 256]);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_get_nbi", alias = "nvshmemx_getmem_nbi_on_stream")]
    pub fn get_nbi(&self, dst: &mut Self, pe: usize, stream: &Arc<CudaStream>) -> Result<()> {
        let target = self.runtime().enter(stream)?;
        self.get_as(target, dst, pe, target.capture.is_some())
    }

    /// Writes `value` to the element at `index` on `pe`.
    ///
    /// Stream-ordered, as [`put`](Symmetric::put) is.
    ///
    /// # Errors
    ///
    /// Returns [`Error::OutOfRange`](crate::Error::OutOfRange) if there is no element `index`, and
    /// [`Error::NoSuchPe`](crate::Error::NoSuchPe) if there is no PE `pe`. See also the
    /// [common errors](crate::World#common-errors).
    ///
    /// # Examples
    ///
    /// Tell each expert how many tokens this PE will send it:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let to_send = [[5, 9], [2, 7]][world.my_pe()];
    /// let to_receive = world.alloc::<u32>(world.n_pes())?;
    ///
    /// for (expert, count) in to_send.into_iter().enumerate() {
    ///     to_receive.put_value(world.my_pe(), count, expert, &stream)?;
    /// }
    /// world.barrier_all(&stream)?;
    /// assert_eq!(to_receive.to_vec(&stream)?, [[5, 2], [9, 7]][world.my_pe()]);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_p")]
    pub fn put_value(
        &self,
        index: usize,
        value: T,
        pe: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        let runtime = self.runtime();
        let number = check_pe(pe, runtime.n_pes)?;
        let (element, target) = (self.slice(index..=index)?, runtime.enter(stream)?);
        let _own = element.use_at(pe, target, true)?;
        // NVSHMEM would hand a graph, or its kernel for a network, the address of `value` on the stack.
        if target.capture.is_some() || !runtime.is_mapped[pe] {
            return element.put_through_word(value, number, target);
        }
        // SAFETY: the lock is held, and the element exists on that PE, which is mapped.
        target.enqueue(None, |_| unsafe {
            self.store(element.address, value, number, stream)
        })
    }

    /// Reads the element at `index` on `pe`, after the work on `stream`.
    ///
    /// Blocking, as [`World::synchronize`](crate::World::synchronize) is.
    ///
    /// # Errors
    ///
    /// Returns [`Error::OutOfRange`](crate::Error::OutOfRange) if there is no element `index`, and
    /// [`Error::NoSuchPe`](crate::Error::NoSuchPe) if there is no PE `pe`. See also the
    /// [common errors](crate::World#common-errors).
    ///
    /// # Examples
    ///
    /// Every PE reads the learning rate that PE 0 has chosen:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let learning_rate = world.alloc::<f32>(1)?;
    /// if world.my_pe() == 0 {
    ///     learning_rate.copy_from_host(&[3e-4], &stream)?;
    /// }
    /// world.barrier_all(&stream)?;
    ///
    /// assert_eq!(learning_rate.get_value(0, 0, &stream)?, 3e-4);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_g")]
    pub fn get_value(&self, index: usize, pe: usize, stream: &Arc<CudaStream>) -> Result<T> {
        let runtime = self.runtime();
        let pe = check_pe(pe, runtime.n_pes)?;
        let element = self.slice(index..=index)?;
        let address = element.address;
        let target = runtime.enter_blocking(stream)?;
        let _own = element.use_at(pe as usize, target, false)?;
        // NVSHMEM's own call exits for a PE that is reached over a network.
        let get = runtime.library.nvshmemx_getmem_on_stream()?;
        let mut value = [T::default()];
        target.with_word(|word| {
            target.enqueue(None, |_| {
                // SAFETY: the lock is held, the element exists, and the word is this stream's.
                unsafe {
                    get(
                        pointer(word),
                        pointer(address),
                        size_of::<T>(),
                        pe,
                        raw(stream),
                    )
                };
                Ok(())
            })?;
            // SAFETY: any bits are a valid `T`, and `copy` waits until `value` has been written.
            self.copy("get_value", stream, || unsafe {
                result::memcpy_dtoh_async(&mut value, word, stream.cu_stream())
            })
        })?;
        Ok(value[0])
    }

    /// Writes `value` to this single element on `pe`, which exists. No host memory is read later.
    pub(crate) fn put_through_word(&self, value: T, pe: c_int, target: Target<'_>) -> Result<()> {
        let (put, mut halves) = (
            target.runtime.library.nvshmemx_putmem_on_stream()?,
            [0u32; 2],
        );
        // SAFETY: an element has at most eight bytes, and no padding.
        unsafe { halves.as_mut_ptr().cast::<T>().write_unaligned(value) };
        target.with_word(|word| {
            // SAFETY: the lock is held, the word is this stream's, and the element exists.
            target.enqueue(None, |_| unsafe {
                for (at, half) in [word, word + 4].into_iter().zip(halves) {
                    sys::cuMemsetD32Async(at, half, 1, target.stream.cu_stream()).result()?;
                }
                put(
                    pointer(self.address),
                    pointer(word),
                    size_of::<T>(),
                    pe,
                    target.raw(),
                );
                Ok(())
            })
        })
    }

    /// Unless it `is_blocking`, the local buffer is symmetric. Nobody would know to complete a transfer
    /// that a graph has left in flight, so one that is captured always is.
    #[inline(always)]
    fn put_as(
        &self,
        target: Target<'_>,
        src: &impl Buffer<Element = T>,
        pe: usize,
        is_blocking: bool,
    ) -> Result<()> {
        let library = target.runtime.library;
        let (name, put) = match is_blocking {
            true => ("put", library.nvshmemx_putmem_on_stream()?),
            false => ("put_nbi", library.nvshmemx_putmem_nbi_on_stream()?),
        };
        let _own = self.use_at(pe, target, true)?;
        self.transfer(name, target.read(src)?, pe, target, |calls, local, pe| {
            if !is_blocking {
                calls.start_transfer(library, target.stream)?;
            }
            let (to, from) = (pointer(self.address), pointer(local));
            // SAFETY: `transfer` has checked both ranges and the PE. The lease keeps the local buffer of
            // a blocking transfer, and symmetric memory is freed only after all have finished.
            unsafe { put(to, from, self.num_bytes(), pe, target.raw()) };
            Ok(())
        })
    }

    /// As [`put_as`](Self::put_as).
    #[inline(always)]
    fn get_as(
        &self,
        target: Target<'_>,
        dst: &mut impl BufferMut<Element = T>,
        pe: usize,
        is_blocking: bool,
    ) -> Result<()> {
        let library = target.runtime.library;
        let (name, get) = match is_blocking {
            true => ("get", library.nvshmemx_getmem_on_stream()?),
            false => ("get_nbi", library.nvshmemx_getmem_nbi_on_stream()?),
        };
        let _own = self.use_at(pe, target, false)?;
        self.transfer(name, target.write(dst)?, pe, target, |calls, local, pe| {
            if !is_blocking {
                calls.start_transfer(library, target.stream)?;
            }
            let (to, from) = (pointer(local), pointer(self.address));
            // SAFETY: `transfer` has checked both ranges and the PE. The lease keeps the local buffer of
            // a blocking transfer, and symmetric memory is freed only after all have finished.
            unsafe { get(to, from, self.num_bytes(), pe, target.raw()) };
            Ok(())
        })
    }

    /// Checks a transfer between all of `self` on `pe` and all of `local`, and takes the library's
    /// lock for `submit`, which an empty transfer skips.
    #[inline]
    pub(crate) fn transfer(
        &self,
        operation: &'static str,
        mut local: Lease<'_>,
        pe: usize,
        target: Target<'_>,
        submit: impl FnOnce(&mut Calls, CUdeviceptr, c_int) -> Result<()>,
    ) -> Result<()> {
        let runtime = target.runtime;
        let number = check_pe(pe, runtime.n_pes)?;
        check_len(operation, "local buffer", self.len(), local.len())?;
        if self.is_empty() {
            return Ok(());
        }
        let addresses = local.ptr()..local.ptr() + local.num_bytes() as u64;
        if pe == runtime.my_pe {
            check_disjoint(operation, &addresses, &self.addresses())?;
        }
        target.enqueue(None, |calls| {
            runtime.check_local(operation, &addresses, pe, target.capture.is_some())?;
            local.confirm();
            submit(calls, local.ptr(), number)
        })
    }

    /// # Safety
    ///
    /// The caller holds the library's lock, and `to` is a symmetric `T` on a mapped PE.
    unsafe fn store(&self, to: u64, value: T, pe: c_int, stream: &CudaStream) -> Result<()> {
        let (library, stream) = (self.runtime().library, raw(stream));
        // SAFETY: the caller vouches for the target. An element has one of these sizes, and its
        // bits are those of an integer.
        unsafe {
            match size_of::<T>() {
                1 => library.nvshmemx_uint8_p_on_stream()?(
                    pointer(to),
                    transmute_copy(&value),
                    pe,
                    stream,
                ),
                2 => library.nvshmemx_uint16_p_on_stream()?(
                    pointer(to),
                    transmute_copy(&value),
                    pe,
                    stream,
                ),
                4 => library.nvshmemx_uint32_p_on_stream()?(
                    pointer(to),
                    transmute_copy(&value),
                    pe,
                    stream,
                ),
                _ => library.nvshmemx_uint64_p_on_stream()?(
                    pointer(to),
                    transmute_copy(&value),
                    pe,
                    stream,
                ),
            }
        }
        Ok(())
    }
}
