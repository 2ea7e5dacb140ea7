//! What happens to this PE when the job fails.
//!
//! NVSHMEM has no abort. A kernel that waits for a dead peer spins for ever, and so does every
//! thread that synchronizes with it, even inside cudarc. The only way out is to end the process.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cudarc::driver::CudaContext;
use gpucomm_bootstrap::Error as JobError;
use gpucomm_bootstrap::backend::Channel;

use crate::Result;

/// How long queued GPU work may take to finish after a failure.
const GRACE: Duration = Duration::from_secs(2);

/// Collects the first failure of any team.
#[derive(Debug)]
pub(crate) struct Health {
    /// Carries no operations, so it can serve init and finalize while the teams come and go.
    pub channel: Channel,
    context: Arc<CudaContext>,
    failure: OnceLock<JobError>,
    /// The world has ended here and its work has finished, so a busy GPU is none of its doing.
    is_drained: AtomicBool,
}

impl Health {
    pub fn new(channel: Channel, context: Arc<CudaContext>) -> Arc<Self> {
        let failure = OnceLock::new();
        let health = Arc::new(Self {
            channel,
            context,
            failure,
            is_drained: AtomicBool::new(false),
        });
        health.watch(&health.channel);
        health
    }

    /// Makes a failure of `channel` a failure of the whole world.
    pub fn watch(self: &Arc<Self>, channel: &Channel) {
        let health = Arc::downgrade(self);
        channel.on_failure(move |error| {
            if let Some(health) = health.upgrade() {
                health.report(error);
            }
        });
    }

    /// Fails after a failure or a fork.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.failure.get() {
            None => Ok(self.channel.check()?),
            Some(error) => Err(error.clone().into()),
        }
    }

    /// Notes that no work of this PE's can be stuck any more.
    pub fn mark_drained(&self) {
        self.is_drained.store(true, Ordering::Relaxed);
    }

    /// Records a failure, and ends the process if that leaves the GPU stuck.
    pub fn report(self: &Arc<Self>, error: &JobError) {
        if self.failure.set(error.clone()).is_err() {
            return;
        }
        tracing::error!(%error, "NVSHMEM's job has failed");
        if self.is_drained.load(Ordering::Relaxed) {
            return;
        }
        let (drained, outcome) = mpsc::channel();
        let context = self.context.clone();
        spawn(move || drained.send(context.synchronize()).unwrap_or(()));
        let (health, error) = (self.clone(), error.clone());
        spawn(move || {
            if let Err(RecvTimeoutError::Timeout) = outcome.recv_timeout(GRACE) {
                health.channel.exit(&error);
            }
        });
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) {
    let thread = std::thread::Builder::new().name("nvshmem-failure".into());
    if let Err(error) = thread.spawn(work) {
        tracing::error!(%error, "cannot watch for stuck NVSHMEM work");
    }
}
