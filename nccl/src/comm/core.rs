//! What all handles of one communicator share: its place in the job, and whether it can be used.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::CudaContext;
use gpucomm_bootstrap::backend::{self, Channel};
use gpucomm_buffer::Shared;
use parking_lot::Mutex;

use super::streams::Streams;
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
    pub(crate) streams: Streams,
    /// Mirrors `State::Suspended`, so that operations are refused before peers hear of them.
    pub(crate) is_suspended: AtomicBool,
    /// The byte that barriers reduce, allocated by the first one.
    pub(crate) scratch: Mutex<Option<Shared<u8>>>,
    /// Held while the ranks agree on their windows and change them.
    pub(crate) windows: Mutex<()>,
    /// Last, because an exit waits for a teardown only as long as its channel exists.
    pub(crate) channel: Channel,
}

impl Core {
    pub(crate) fn new(
        raw: Arc<RawComm>,
        channel: Channel,
        context: &Arc<CudaContext>,
        members: Option<Vec<usize>>,
        config: Config,
    ) -> Arc<Self> {
        raw.is_nonblocking
            .fetch_or(config.nonblocking, Ordering::Relaxed);
        let failed = raw.clone();
        channel.on_failure(move |error| {
            failed.stop(error.clone().into(), Stop::Operations);
        });
        let (rank, size) = (channel.rank(), channel.size());
        tracing::info!(
            rank,
            size,
            device = context.ordinal(),
            "NCCL communicator ready"
        );
        Arc::new(Self {
            raw,
            channel,
            context: context.clone(),
            rank,
            size,
            members,
            config,
            streams: Streams::default(),
            is_suspended: AtomicBool::new(false),
            scratch: Mutex::default(),
            windows: Mutex::default(),
        })
    }

    /// Fails in a forked child, and once the communicator or a peer has failed.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.raw.check()?;
        Ok(self.channel.check()?)
    }

    /// As [`Core::check`], and fails while the communicator is suspended.
    #[inline]
    pub(crate) fn check_ready(&self, name: &'static str) -> Result<()> {
        let is_ready = !self.is_suspended.load(Ordering::Relaxed)
            && self.raw.reason.get().is_none()
            && self.channel.is_healthy();
        if is_ready {
            Ok(())
        } else {
            Err(self.refusal(name, State::Suspended))
        }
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
        self.check().err().unwrap_or_else(|| match state {
            State::Suspended => {
                Error::usage(name, "the communicator is suspended; resume it first")
            }
            State::Active => Error::usage(name, "the communicator is not suspended"),
            State::Revoked => Error::Aborted { how: "revoked" },
            State::Closed => Error::Aborted { how: "finalized" },
        })
    }
}
