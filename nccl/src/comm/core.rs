//! What all handles of one communicator share: its place in the job, and whether it can be used.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use cudarc::driver::{CudaContext, CudaSlice};
use gpucomm_bootstrap::backend::{self, Channel, GpuChannel, StreamOrder};
use parking_lot::Mutex;

use super::sharing::Sharing;
use super::{RawComm, State, Stop};
use crate::error::check_rank;
use crate::{Config, Error, Result};

pub(crate) struct Core {
    pub(crate) raw: Arc<RawComm>,
    pub(crate) context: Arc<CudaContext>,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// Each member's rank in the job's first launch, if there is a job.
    pub(crate) members: Option<Vec<usize>>,
    pub(crate) config: Config,
    pub(crate) sharing: Sharing,
    /// Mirrors `State::Suspended`, so that operations are refused before peers hear of them.
    pub(crate) is_suspended: AtomicBool,
    /// The byte that barriers reduce, on the stream of the last one.
    pub(crate) scratch: Mutex<Option<CudaSlice<u8>>>,
    /// Held while the ranks agree on their windows and change them.
    pub(crate) windows: Mutex<()>,
    /// Whether a buffer or a window has ever been registered.
    pub(crate) has_registered: AtomicBool,
    /// Where the last kernel of a substitute went.
    pub(crate) order: Mutex<StreamOrder>,
    /// The layout of each live `Buckets`, and its number among those of that layout.
    pub(crate) buckets: Mutex<Vec<Weak<(u64, u32)>>>,
    /// Last, because an exit waits for a teardown only as long as its channel exists.
    pub(crate) channel: GpuChannel,
}

impl Core {
    pub(crate) fn new(
        raw: Arc<RawComm>,
        channel: Channel,
        context: &Arc<CudaContext>,
        members: Option<Vec<usize>>,
        config: Config,
        sharing: Sharing,
    ) -> Result<Arc<Self>> {
        raw.is_nonblocking
            .fetch_or(config.nonblocking, Ordering::Relaxed);
        let channel = channel.on_gpu(context, raw.is_owned)?;
        config
            .name
            .as_deref()
            .inspect(|name| channel.set_name(name));
        config.timeout.inspect(|&it| channel.set_timeout(it));
        if raw.is_owned {
            let failed = raw.clone();
            channel
                .gpu()
                .when_released(move || failed.stop(Stop::Operations));
        }
        let (rank, size) = (channel.rank(), channel.size());
        tracing::info!(
            rank,
            size,
            device = context.ordinal(),
            "NCCL communicator ready"
        );
        Ok(Arc::new(Self {
            raw,
            channel,
            context: context.clone(),
            rank,
            size,
            members,
            config,
            sharing,
            is_suspended: AtomicBool::new(false),
            scratch: Mutex::default(),
            windows: Mutex::default(),
            has_registered: AtomicBool::new(false),
            order: Mutex::default(),
            buckets: Mutex::default(),
        }))
    }

    /// Fails in a forked child, and once the communicator or a peer has failed.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.check_own()?;
        Ok(self.channel.check()?)
    }

    /// As [`Core::check`], but without regard to other communicators.
    #[inline]
    pub(crate) fn check_own(&self) -> Result<()> {
        // The channel comes first, since that is how the job learns that the program was told.
        let failure = self.channel.check_own();
        match self.raw.reason.get() {
            Some(reason) => Err(reason.clone()),
            None => Ok(failure?),
        }
    }

    /// As [`Core::check`], and fails while the communicator is suspended.
    #[inline]
    pub(crate) fn check_ready(&self, name: &'static str) -> Result<()> {
        if self.is_suspended.load(Ordering::Relaxed) || self.raw.reason.get().is_some() {
            return Err(self.refusal(name, State::Suspended));
        }
        Ok(self.channel.check()?)
    }

    /// Fails in a forked child, where locks may be held by threads that do not exist.
    pub(crate) fn check_process(&self) -> Result<()> {
        if backend::forked() {
            Ok(self.channel.check()?)
        } else {
            Ok(())
        }
    }

    #[inline]
    pub(crate) fn check_state(
        &self,
        name: &'static str,
        state: State,
        allowed: &[State],
    ) -> Result<()> {
        if allowed.contains(&state) {
            Ok(())
        } else {
            Err(self.refusal(name, state))
        }
    }

    #[inline]
    pub(crate) fn check_rank(&self, operation: &'static str, rank: usize) -> Result<usize> {
        check_rank(operation, rank, self.size)
    }

    /// Why a call is refused: a failure, or else `state`.
    #[cold]
    fn refusal(&self, name: &'static str, state: State) -> Error {
        self.check_own().err().unwrap_or_else(|| match state {
            State::Suspended => {
                Error::usage(name, "the communicator is suspended; resume it first")
            }
            State::Active => Error::usage(name, "the communicator is not suspended"),
            State::Revoked => Error::Aborted { how: "revoked" },
            State::Closed => Error::Aborted { how: "finalized" },
        })
    }
}
