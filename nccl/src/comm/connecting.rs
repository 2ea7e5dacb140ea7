//! A communicator whose setup runs in the background.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpucomm_bootstrap::backend::Channel;

use super::init::{Init, check_context};
use super::thread::Background;
use super::unclaimed::Unclaimed;
use super::{Communicator, OpStream};
use crate::{Config, Result};

const WHAT: &str = "connecting NCCL";

/// A communicator whose setup is under way; see [`Communicator::start`]. A task can `.await` it.
#[must_use = "the other ranks wait for this one to finish connecting"]
pub struct Connecting {
    made: Background<Unclaimed>,
    channel: Channel,
    op_stream: OpStream,
    members: Option<Vec<usize>>,
    config: Config,
}

impl Connecting {
    /// Runs `init` on a thread of its own, since nothing can interrupt it when a peer is missing.
    pub(crate) fn start(
        channel: Channel,
        stream: &Arc<CudaStream>,
        members: Option<Vec<usize>>,
        config: &Config,
        init: Result<Init>,
    ) -> Result<Self> {
        gpucomm_bootstrap::backend::let_go_of_graphs();
        let context = stream.context().clone();
        let made = init.and_then(|(name, init)| {
            check_context(&context)?;
            let library = nccl_sys::load()?;
            Background::start(move || {
                context.bind_to_thread()?;
                // SAFETY: `init` is one of NCCL's constructors.
                unsafe { Unclaimed::make(library, name, init) }
            })
        });
        let made = made.inspect_err(|error| channel.fail(&error.to_string()))?;
        Ok(Self {
            made,
            channel,
            op_stream: OpStream::new(stream),
            members,
            config: config.clone(),
        })
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        self.made.thread.is_finished() || !self.channel.is_healthy()
    }

    /// Blocks until the communicator is ready, a peer fails or the deadline passes.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Job`](crate::Error::Job) if a peer fails or the deadline passes, and
    /// [`Error::Nccl`](crate::Error::Nccl) or [`Error::Cuda`](crate::Error::Cuda) if the setup
    /// fails on this rank.
    pub fn wait(self) -> Result<Communicator> {
        let made = self.channel.wait(WHAT, None, || self.made.poll());
        self.finish(made)
    }

    fn finish(self, made: Result<Unclaimed>) -> Result<Communicator> {
        let made = made.inspect_err(|error| self.channel.fail(&error.to_string()))?;
        made.claim(
            self.channel,
            self.op_stream,
            self.members,
            self.config,
            None,
        )
    }
}

impl IntoFuture for Connecting {
    type Output = Result<Communicator>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(mut self) -> Self::IntoFuture {
        Box::pin(async move {
            // The thread's result cannot be shared between threads, but it can be sent.
            let background = &mut self.made;
            let made = self
                .channel
                .wait_async(WHAT, move || background.poll())
                .await;
            self.finish(made)
        })
    }
}

impl fmt::Debug for Connecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connecting")
            .field("is_ready", &self.is_ready())
            .finish_non_exhaustive()
    }
}
