//! Local buffers that a network transport may use.

use cudarc::driver::sys::{CUdeviceptr, CUmemoryPool, CUpointer_attribute, cuPointerGetAttribute};
use gpucomm_buffer::{Buffer, Region};

use crate::error::check;
use crate::ffi::pointer;
use crate::runtime::Release;
use crate::{Error, Result, World};

/// Keeps a local buffer allocated and registered with NVSHMEM's transports.
///
/// Dropping it unregisters the buffer once the GPU is idle. If that takes over 1.5 s, the world's
/// next registration or allocation does so, or its end.
#[derive(Debug)]
#[must_use = "the buffer is unregistered when this is dropped"]
pub struct Registration {
    /// `None` if there was nothing to register.
    region: Option<Region>,
    world: World,
}

impl World {
    /// Lets `buffer` be the local side of transfers with PEs that are reached over a network.
    ///
    /// Local and blocking. The buffer must be reference-counted, such as a [`Shared`](crate::Shared).
    /// Symmetric memory needs no registration, and neither do transfers with mapped PEs.
    ///
    /// RDMA cannot use the memory pools that cudarc allocates from. Take the buffer from
    /// `nccl::Communicator::alloc` or `gdrcopy::alloc`.
    ///
    /// # Errors
    ///
    /// Returns [`Error::InvalidArgument`] if `buffer` is not reference-counted, belongs to another
    /// CUDA context, or overlaps a buffer that is registered already; or if it comes from a pool,
    /// and a PE is reached over a network. See also the [common errors](World#common-errors).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World, mut activations: nvshmem::Shared<f32>) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let inbox = world.alloc::<f32>(1024)?;
    /// stream.memcpy_htod(&[1.0; 1024], &mut activations)?;
    /// let registration = world.register(&activations)?;
    ///
    /// inbox.put(&activations, 1 - world.my_pe(), &stream)?; // works across a network too
    /// world.barrier_all(&stream)?;
    /// assert_eq!(inbox.to_vec(&stream)?, [1.0; 1024]);
    /// # Ok(()) }
    /// ```
    #[doc(
        alias = "nvshmemx_buffer_register",
        alias = "nvshmemx_buffer_unregister"
    )]
    pub fn register(&self, buffer: &impl Buffer) -> Result<Registration> {
        let runtime = &self.runtime;
        runtime.bind()?;
        let refuse = |problem| Error::invalid("register", problem);
        let region = buffer.region().ok_or_else(|| {
            refuse("the buffer could be freed while it is registered; wrap it with Shared::new")
        })?;
        if region.context().cu_ctx() != runtime.context.cu_ctx() {
            return Err(refuse(
                "the buffer belongs to another context; use World::context",
            ));
        }
        let range = region.ptr()..region.ptr() + region.num_bytes() as u64;
        if range.is_empty() || runtime.heap.lock().contains(&range) {
            return Ok(Registration {
                region: None,
                world: self.clone(),
            });
        }

        if runtime.is_mapped.contains(&false) && is_from_a_pool(range.start) {
            return Err(refuse(
                "RDMA cannot use memory from a pool, such as cudarc's; use symmetric memory, \
                 nccl::Communicator::alloc or gdrcopy::alloc",
            ));
        }

        // The library may still know of this buffer.
        if !runtime.releases.lock().is_empty() {
            runtime.drain(&runtime.world().channel)?;
        }
        let _guard = runtime
            .world()
            .channel
            .uninterruptible("nvshmemx_buffer_register");
        let _calls = runtime.calls.lock();
        if runtime.registry.lock().overlaps(&range) {
            return Err(refuse(
                "part of the buffer is registered; drop that registration first",
            ));
        }
        let register = runtime.library.nvshmemx_buffer_register()?;
        // SAFETY: this is device memory, which the region keeps until it has been unregistered.
        let status = unsafe { register(pointer(range.start), region.num_bytes()) };
        check("nvshmemx_buffer_register", status)?;
        runtime.registry.lock().0.push(range);
        Ok(Registration {
            region: Some(region),
            world: self.clone(),
        })
    }
}

fn is_from_a_pool(address: CUdeviceptr) -> bool {
    let mut pool: CUmemoryPool = std::ptr::null_mut();
    let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE;
    // SAFETY: this attribute is a pool's handle, and any address may be asked about.
    let status = unsafe { cuPointerGetAttribute((&raw mut pool).cast(), attribute, address) };
    status.result().is_ok() && !pool.is_null()
}

impl Drop for Registration {
    fn drop(&mut self) {
        let Some(region) = self.region.take() else {
            return;
        };
        let runtime = &self.world.runtime;
        if !gpucomm_bootstrap::backend::forked() {
            // From here on no transfer is admitted, so the drain below covers them all.
            let _calls = runtime.calls.lock();
            runtime
                .registry
                .lock()
                .0
                .retain(|known| known.start != region.ptr());
        }
        runtime.release(Release::Buffer(region));
    }
}
