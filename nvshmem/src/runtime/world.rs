//! The handle to a running NVSHMEM.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};
use gpucomm_bootstrap::Job;
use gpucomm_locate::Version;

use super::{Runtime, init};
use crate::{Error, Options, Result};

/// All the PEs of a job, and NVSHMEM running on them.
///
/// Clones share one world, and every buffer, team and module keeps it alive. The last of them
/// finalizes NVSHMEM, which is collective. It waits 1.5 s for the other PEs; if they come later,
/// all finalize at their next [`init`](World::init) or at exit, and keep their heaps until then. If
/// they do not come by the job's deadline, or during a panic, it fails the job instead.
///
/// A world can be used from any thread. All PEs must make a team's collective calls in the same
/// order and with matching arguments. Calls that differ fail the world.
///
/// # Common errors
///
/// Most calls on a world, and on the buffers, teams and modules that are made from it, can return
/// these errors. The `# Errors` section of each method lists what that method adds.
///
/// - [`Error::Job`] if a PE has failed, a deadline has passed, the PEs were found to make different
///   calls, or this process is the child of a `fork`. [`Error::culprit`] gives the rank at fault.
/// - [`Error::Call`] if NVSHMEM returns an error, and [`Error::Cuda`] if the CUDA driver does.
/// - [`Error::Library`] if the loaded NVSHMEM lacks the function.
///
/// A call that takes a stream can also return these. It has then enqueued nothing, and the world
/// stays usable.
///
/// - [`Error::WrongDevice`] if the stream belongs to another CUDA context than the world, and
///   [`Error::Buffer`] if a local buffer does.
/// - [`Error::Capturing`] if a blocking call's stream is being captured into a CUDA graph, and
///   [`Error::Buffer`] if such a graph [cannot keep a buffer](World::allow_slices_in_graphs).
///
/// # About the examples
///
/// In the examples of this crate, `world` is a world of two PEs, and `stream` is a stream of its
/// [context](World::context). Both PEs run the code that is shown.
#[derive(Clone)]
pub struct World {
    pub(crate) runtime: Arc<Runtime>,
}

impl World {
    /// Starts NVSHMEM on the job's device, with each rank as the PE of that number.
    ///
    /// Collective and blocking. If one PE cannot start, all of them get an error.
    ///
    /// # Errors
    ///
    /// - [`Error::Library`] if NVSHMEM cannot be found or loaded.
    /// - [`Error::Job`] if there is no GPU, a rank has failed, or the deadline passes.
    /// - [`Error::AlreadyInitialized`] if this process still has a world, or its last one has
    ///   failed.
    /// - [`Error::Setting`] if a variable or an option has a value that NVSHMEM cannot work with,
    ///   and [`Error::Mismatch`] if the PEs' settings differ.
    /// - [`Error::Bootstrap`] if the plugin or the launcher that the bootstrap needs is missing,
    ///   and [`Error::WrongIdentity`] if the bootstrap numbers the PEs differently from the job.
    /// - [`Error::Call`], [`Error::NotInitialized`] or [`Error::Cuda`] if NVSHMEM or the driver
    ///   fails during the start.
    /// - [`Error::Peer`] if another PE has met one of these errors.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// let job = nvshmem::Job::from_env()?;
    ///
    /// let world = nvshmem::World::init(&job)?;
    /// assert_eq!((world.my_pe(), world.n_pes()), (job.rank(), job.size()));
    /// let stream = world.context().new_stream()?;
    /// # Ok::<(), nvshmem::Error>(())
    /// ```
    #[doc(alias = "nvshmem_init", alias = "nvshmemx_hostlib_init_attr")]
    pub fn init(job: &Job) -> Result<Self> {
        Self::init_with(job, &Options::default())
    }

    /// Like [`World::init`], with options that must be the same on all PEs.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Setting`] if an earlier world of this process had another transport,
    /// interface or bootstrap. It also fails as [`init`](World::init) does.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(job: &nvshmem::Job) -> nvshmem::Result<()> {
    /// use nvshmem::{Error, Options, World};
    ///
    /// let world = World::init_with(&job, &Options::new().heap_size(64 << 20))?;
    /// assert!(matches!(world.alloc::<u8>(128 << 20), Err(Error::HeapFull { .. })));
    /// # Ok(()) }
    /// ```
    pub fn init_with(job: &Job, options: &Options) -> Result<Self> {
        let runtime = Arc::new(init::init(job, options)?);
        Ok(Self { runtime })
    }

    /// Finalizes NVSHMEM as the last drop would, but waits for the other PEs until the job's
    /// deadline, and reports how that went. If all PEs call it, the heap is free when it returns.
    ///
    /// Collective and blocking.
    ///
    /// # Errors
    ///
    /// Returns [`Error::InvalidArgument`] if another handle, buffer, team or module is still alive;
    /// the last of those then finalizes. See also the [common errors](World#common-errors).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(world: nvshmem::World) -> nvshmem::Result<()> {
    /// let gradients = world.alloc::<f32>(1 << 20)?;
    /// // ... train ...
    ///
    /// drop(gradients); // it would keep the world alive
    /// world.finalize()?;
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_finalize", alias = "nvshmemx_hostlib_finalize")]
    pub fn finalize(self) -> Result<()> {
        if gpucomm_bootstrap::backend::forked() {
            return Ok(self.runtime.channel.check()?);
        }
        gpucomm_bootstrap::backend::let_go_of_graphs_until(|| {
            Arc::strong_count(&self.runtime) == 1
        });
        let problem =
            "other handles are alive; drop all clones, buffers, teams, modules and graphs first";
        let runtime = Arc::into_inner(self.runtime);
        runtime
            .ok_or_else(|| Error::invalid("finalize", problem))?
            .finalize()
    }

    /// This PE's number, which is its rank in the job.
    #[doc(alias = "nvshmem_my_pe")]
    #[inline]
    pub fn my_pe(&self) -> usize {
        self.runtime.my_pe
    }

    /// The number of PEs.
    #[doc(alias = "nvshmem_n_pes")]
    #[inline]
    pub fn n_pes(&self) -> usize {
        self.runtime.n_pes
    }

    /// The CUDA context that NVSHMEM runs in. Streams and local buffers must belong to it.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.runtime.context
    }

    /// The version of the loaded library.
    #[doc(alias = "nvshmemx_vendor_get_version_info")]
    pub fn version(&self) -> Version {
        self.runtime.library.version()
    }

    /// Whether PEs share a GPU without MPS.
    ///
    /// Allocation, transfers, signal updates, the world's barriers and kernels work then. Waits,
    /// other teams and the collectives that move data return [`Error::NeedsMps`].
    #[doc(alias = "nvshmemx_init_status")]
    pub fn is_limited(&self) -> bool {
        self.runtime.is_limited
    }

    /// Completes this PE's earlier transfers on `stream`, the non-blocking ones included.
    ///
    /// Stream-ordered.
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](World#common-errors).
    ///
    /// # Examples
    ///
    /// Finish a non-blocking put before its source is overwritten:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// let (mut outbox, inbox) = (world.alloc::<f32>(1024)?, world.alloc::<f32>(1024)?);
    /// inbox.put_nbi(&outbox, 1 - world.my_pe(), &stream)?;
    ///
    /// world.quiet(&stream)?;
    /// stream.memset_zeros(&mut outbox)?;
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_quiet", alias = "nvshmemx_quiet_on_stream")]
    pub fn quiet(&self, stream: &Arc<CudaStream>) -> Result<()> {
        let target = self.runtime.enter(stream)?;
        target.enqueue(None, |calls| calls.quiet(self.runtime.library, stream))
    }

    /// Makes earlier puts on `stream` arrive before later ones.
    ///
    /// Stream-ordered. NVSHMEM's own fence does not cover streams, so this costs a
    /// [`quiet`](World::quiet).
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](World#common-errors).
    ///
    /// # Examples
    ///
    /// Send two buffers, and then one signal that cannot overtake them:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// use nvshmem::{Compare, SignalOp};
    ///
    /// # let (own_keys, own_values) = (world.alloc::<f32>(64)?, world.alloc::<f32>(64)?);
    /// let (keys, values) = (world.alloc::<f32>(64)?, world.alloc::<f32>(64)?);
    /// let arrived = world.alloc::<u64>(1)?.signal(0)?;
    /// let peer = 1 - world.my_pe();
    ///
    /// keys.put(&own_keys, peer, &stream)?;
    /// values.put(&own_values, peer, &stream)?;
    /// world.fence(&stream)?;
    /// arrived.update(SignalOp::Set(1), peer, &stream)?;
    ///
    /// arrived.wait_until(Compare::Eq, 1, &stream)?; // later work sees both of the peer's puts
    /// # Ok(()) }
    /// ```
    #[doc(alias = "nvshmem_fence")]
    pub fn fence(&self, stream: &Arc<CudaStream>) -> Result<()> {
        self.quiet(stream)
    }

    /// Blocks until `stream` has finished its work.
    ///
    /// Unlike cudarc's own `synchronize`, it returns an error when a PE fails or the job's deadline
    /// passes. If the GPU is then stuck waiting for that PE, the process ends after a
    /// [grace period](crate::process::set_grace).
    ///
    /// # Errors
    ///
    /// Returns [`Error::Job`] in those two cases. See also the
    /// [common errors](World#common-errors).
    ///
    /// # Examples
    ///
    /// A barrier only holds the stream, so the host waits for the stream before it goes on:
    ///
    /// ```no_run
    /// # fn example(world: &nvshmem::World) -> nvshmem::Result<()> {
    /// # let stream = world.context().new_stream()?;
    /// # let read_checkpoint = || {};
    /// world.barrier_all(&stream)?;
    /// world.synchronize(&stream)?; // every PE has now reached the barrier
    /// read_checkpoint();
    /// # Ok(()) }
    /// ```
    pub fn synchronize(&self, stream: &Arc<CudaStream>) -> Result<()> {
        self.runtime.synchronize("synchronize", stream)?;
        gpucomm_bootstrap::backend::let_go_of_graphs();
        Ok(())
    }

    /// Lets this world's operations on cudarc's slices and views be captured in a framework's graph.
    /// Reference-counted buffers need no such promise, since the graph keeps them alive.
    ///
    /// As in any capture of cudarc's slices, its event tracking must be off.
    ///
    /// # Safety
    ///
    /// Each slice that is captured from now on stays allocated until the last replay of that graph has
    /// run.
    pub unsafe fn allow_slices_in_graphs(&self) {
        (self.runtime.allows_slices).store(true, std::sync::atomic::Ordering::Relaxed);
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World")
            .field("my_pe", &self.my_pe())
            .field("n_pes", &self.n_pes())
            .finish_non_exhaustive()
    }
}
