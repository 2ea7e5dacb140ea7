//! Put and get of contiguous ranges and single values.

use std::ffi::c_int;
use std::mem::transmute_copy;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, result};
use gpucomm_buffer::{Buffer, BufferMut, Element, Lease};

use crate::error::{check_disjoint, check_len, check_pe};
use crate::ffi::{pointer, raw};
use crate::runtime::Calls;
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
        let runtime = self.runtime();
        runtime.enter(stream)?;
        self.transfer("put", &src.lease(stream)?, pe, |_, local, pe| {
            let put = runtime.library.nvshmemx_putmem_on_stream()?;
            // SAFETY: `transfer` has checked both ranges and the PE, and the lease keeps `src`.
            unsafe {
                put(
                    pointer(self.address),
                    pointer(local),
                    self.num_bytes(),
                    pe,
                    raw(stream),
                )
            };
            Ok(())
        })
    }

    /// Reads these elements on `pe` into `dst`, of the same length.
    ///
    /// Stream-ordered: later work on `stream` sees the data.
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
        let runtime = self.runtime();
        runtime.enter(stream)?;
        self.transfer("get", &dst.lease_mut(stream)?, pe, |_, local, pe| {
            let get = runtime.library.nvshmemx_getmem_on_stream()?;
            // SAFETY: `transfer` has checked both ranges and the PE, and the lease keeps `dst`.
            unsafe {
                get(
                    pointer(local),
                    pointer(self.address),
                    self.num_bytes(),
                    pe,
                    raw(stream),
                )
            };
            Ok(())
        })
    }

    /// Starts a [`put`](Symmetric::put) that later work on `stream` does not wait for, until a
    /// [quiet](crate::World::quiet) or a barrier on that stream.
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
        let runtime = self.runtime();
        runtime.enter(stream)?;
        self.transfer("put_nbi", &src.lease(stream)?, pe, |calls, local, pe| {
            let put = runtime.library.nvshmemx_putmem_nbi_on_stream()?;
            calls.start_transfer(runtime.library, stream)?;
            // SAFETY: `transfer` has checked both ranges and the PE. Symmetric memory is freed only
            // after all transfers have finished.
            unsafe {
                put(
                    pointer(self.address),
                    pointer(local),
                    self.num_bytes(),
                    pe,
                    raw(stream),
                )
            };
            Ok(())
        })
    }

    /// Starts a [`get`](Symmetric::get) that later work on `stream` does not wait for, until a
    /// [quiet](crate::World::quiet) or a barrier on that stream.
    #[doc(alias = "nvshmem_get_nbi", alias = "nvshmemx_getmem_nbi_on_stream")]
    pub fn get_nbi(&self, dst: &mut Self, pe: usize, stream: &Arc<CudaStream>) -> Result<()> {
        let runtime = self.runtime();
        runtime.enter(stream)?;
        self.transfer(
            "get_nbi",
            &dst.lease_mut(stream)?,
            pe,
            |calls, local, pe| {
                let get = runtime.library.nvshmemx_getmem_nbi_on_stream()?;
                calls.start_transfer(runtime.library, stream)?;
                // SAFETY: `transfer` has checked both ranges and the PE. Symmetric memory is freed only
                // after all transfers have finished.
                unsafe {
                    get(
                        pointer(local),
                        pointer(self.address),
                        self.num_bytes(),
                        pe,
                        raw(stream),
                    )
                };
                Ok(())
            },
        )
    }

    /// Writes `value` to the element at `index` on `pe`.
    ///
    /// Stream-ordered, as [`put`](Symmetric::put) is.
    #[doc(alias = "nvshmem_p")]
    pub fn put_value(
        &self,
        index: usize,
        value: T,
        pe: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        let runtime = self.runtime();
        let address = self.address_of(index)?;
        let number = check_pe(pe, runtime.n_pes)?;
        runtime.enter(stream)?;
        if runtime.is_mapped[pe] {
            let _calls = runtime.calls.lock();
            // SAFETY: the lock is held, and the element exists on that PE, which is mapped.
            return unsafe { self.store(address, value, number, stream) };
        }
        // For a network NVSHMEM would hand its kernel the address of `value` on the host's stack.
        let mut order = runtime.scratch_order.lock();
        order.enter(stream)?;
        let _calls = runtime.calls.lock();
        let put = runtime.library.nvshmemx_putmem_on_stream()?;
        // SAFETY: the lock is held, `order` makes the scratch word ours, and the element exists.
        unsafe {
            self.store(runtime.scratch, value, runtime.my_pe as c_int, stream)?;
            put(
                pointer(address),
                pointer(runtime.scratch),
                size_of::<T>(),
                number,
                raw(stream),
            );
        }
        Ok(())
    }

    /// Reads the element at `index` on `pe`, after the work on `stream`.
    ///
    /// Blocking, as [`World::synchronize`](crate::World::synchronize) is.
    #[doc(alias = "nvshmem_g")]
    pub fn get_value(&self, index: usize, pe: usize, stream: &Arc<CudaStream>) -> Result<T> {
        let runtime = self.runtime();
        let address = self.address_of(index)?;
        let pe = check_pe(pe, runtime.n_pes)?;
        runtime.synchronize("get_value", stream)?;

        // NVSHMEM's own call exits for a PE that is reached over a network.
        let mut order = runtime.scratch_order.lock();
        order.enter(stream)?;
        let _guard = runtime.world().channel.uninterruptible("get_value");
        let get = runtime.library.nvshmemx_getmem_on_stream()?;
        let mut value = [T::default()];
        // SAFETY: the lock is held for the get, the element exists, and `order` makes the scratch
        // word ours. Any bits are a valid `T`, and `value` outlives the copy.
        unsafe {
            let calls = runtime.calls.lock();
            get(
                pointer(runtime.scratch),
                pointer(address),
                size_of::<T>(),
                pe,
                raw(stream),
            );
            drop(calls);
            result::memcpy_dtoh_async(&mut value, runtime.scratch, stream.cu_stream())?;
            result::stream::synchronize(stream.cu_stream())?;
        }
        order.clear();
        Ok(value[0])
    }

    /// Checks a transfer between all of `self` on `pe` and all of `local`, and takes the library's
    /// lock for `submit`, which an empty transfer skips.
    #[inline]
    pub(crate) fn transfer(
        &self,
        operation: &'static str,
        local: &Lease<'_>,
        pe: usize,
        submit: impl FnOnce(&mut Calls, CUdeviceptr, c_int) -> Result<()>,
    ) -> Result<()> {
        let runtime = self.runtime();
        let number = check_pe(pe, runtime.n_pes)?;
        check_len(operation, "local buffer", self.len(), local.len())?;
        if self.is_empty() {
            return Ok(());
        }
        let addresses = local.ptr()..local.ptr() + local.num_bytes() as u64;
        if pe == runtime.my_pe {
            check_disjoint(operation, &addresses, &self.addresses())?;
        }
        let mut calls = runtime.calls.lock();
        runtime.check_local(operation, &addresses, pe)?;
        submit(&mut calls, local.ptr(), number)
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
