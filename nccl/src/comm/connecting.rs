//! A communicator whose setup runs in the background.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpucomm_bootstrap::backend::Channel;

use super::init::{Init, check_context};
use super::thread::Background;
use super::unclaimed::Unclaimed;
use super::{Communicator, OpStream};
use crate::{Config, Result};

/// A communicator whose setup is under way; see [`Communicator::start`].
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
        let Self {
            made,
            channel,
            op_stream,
            members,
            config,
        } = self;
        let made = channel.wait("connecting NCCL", None, || made.poll());
        let made = made.inspect_err(|error| channel.fail(&error.to_string()))?;
        made.claim(channel, op_stream, members, config, None)
    }
}

impl fmt::Debug for Connecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connecting")
            .field("is_ready", &self.is_ready())
            .finish_non_exhaustive()
    }
}
