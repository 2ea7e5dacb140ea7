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
/// order and with matching arguments; `GPUCOMM_CHECK=1` verifies that.
#[derive(Clone)]
pub struct World {
    pub(crate) runtime: Arc<Runtime>,
}

impl World {
    /// Starts NVSHMEM on the job's device, with each rank as the PE of that number.
    ///
    /// Collective and blocking. If one PE cannot start, all of them get an error.
    #[doc(alias = "nvshmem_init", alias = "nvshmemx_hostlib_init_attr")]
    pub fn init(job: &Job) -> Result<Self> {
        Self::init_with(job, &Options::default())
    }

    /// Like [`World::init`], with options that must be the same on all PEs.
    pub fn init_with(job: &Job, options: &Options) -> Result<Self> {
        let runtime = Arc::new(init::init(job, options)?);
        Ok(Self { runtime })
    }

    /// Finalizes NVSHMEM as the last drop would, but waits for the other PEs until the job's
    /// deadline, and reports how that went. If all PEs call it, the heap is free when it returns.
    ///
    /// Collective and blocking. Fails if another handle, buffer, team or module is still alive;
    /// the last of those then finalizes.
    #[doc(alias = "nvshmem_finalize", alias = "nvshmemx_hostlib_finalize")]
    pub fn finalize(self) -> Result<()> {
        if gpucomm_bootstrap::backend::forked() {
            return self.runtime.health.check();
        }
        let problem = "other handles are alive; drop all clones, buffers, teams and modules first";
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
    #[doc(alias = "nvshmem_quiet", alias = "nvshmemx_quiet_on_stream")]
    pub fn quiet(&self, stream: &Arc<CudaStream>) -> Result<()> {
        self.runtime.enter(stream)?;
        self.runtime
            .calls
            .lock()
            .quiet(self.runtime.library, stream)
    }

    /// Makes earlier puts on `stream` arrive before later ones.
    ///
    /// Stream-ordered. NVSHMEM's own fence does not cover streams, so this costs a
    /// [`quiet`](World::quiet).
    #[doc(alias = "nvshmem_fence")]
    pub fn fence(&self, stream: &Arc<CudaStream>) -> Result<()> {
        self.quiet(stream)
    }

    /// Blocks until `stream` has finished its work.
    ///
    /// Unlike cudarc's own `synchronize`, it returns an error when a PE fails or the job's deadline
    /// passes. If the GPU is then stuck waiting for that PE, the process ends two seconds later.
    pub fn synchronize(&self, stream: &Arc<CudaStream>) -> Result<()> {
        self.runtime.synchronize("synchronize", stream)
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
