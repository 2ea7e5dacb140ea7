//! A channel whose operations run on a GPU.

use std::{
    mem::ManuallyDrop,
    ops::Deref,
    sync::{Arc, Weak},
};

use cudarc::driver::CudaContext;

use super::Channel;
use crate::{
    Error, Result,
    gpu::{self, GpuUser, TrackedStream},
    process,
};

/// A [`Channel`] whose failure holds its work on the GPU until the program has been told.
#[derive(Debug)]
pub struct GpuChannel {
    user: ManuallyDrop<Arc<GpuUser>>,
    channel: Channel,
}

impl Channel {
    /// Has the channel's work in `context` watched. Unless that work `is_owned`, only another
    /// framework can end it.
    pub fn on_gpu(mut self, context: &Arc<CudaContext>, is_owned: bool) -> Result<GpuChannel> {
        self.gpu = Some(context.ordinal());
        if self.state.compares {
            gpu::pin_counter(&self.state.family.gate, context).map_err(|error| Error::Cuda {
                call: "cuMemHostRegister",
                error,
            })?;
        }
        let user = ManuallyDrop::new(gpu::attach(context, &self.state, &self.session, is_owned)?);
        Ok(GpuChannel {
            user,
            channel: self,
        })
    }
}

impl GpuChannel {
    /// Its work on the GPU.
    #[inline]
    pub fn gpu(&self) -> &GpuUser {
        &self.user
    }

    /// The same for a thread that outlives the channel. It is gone once that work is over.
    pub fn weak_gpu(&self) -> Weak<GpuUser> {
        Arc::downgrade(&self.user)
    }

    /// Keeps later work on `stream` from running until the ranks agree on all calls that were begun
    /// so far, on this channel and those that fail with it. A graph would keep that wait for good, so
    /// during a capture [the host waits](Channel::await_agreement) instead.
    #[inline(always)]
    pub fn hold_until_agreed(&self, stream: &TrackedStream) -> Result<()> {
        match self.state.family.gate.awaited() {
            None => Ok(()),
            Some(ticket) => self.hold_for(ticket, stream),
        }
    }

    #[cold]
    fn hold_for(&self, ticket: u64, stream: &TrackedStream) -> Result<()> {
        match gpu::hold_back(&self.state.family.gate, ticket, stream) {
            Ok(true) => Ok(()),
            Ok(false) => self.await_agreement(),
            Err(error) => Err(Error::Cuda {
                call: "cuStreamWaitValue32",
                error,
            }),
        }
    }

    /// Ends a launch that [`GpuUser::before_launch`] began. It fails if a failure came in between,
    /// since the monitor may have missed the operation, and the program must then be told now.
    #[inline(always)]
    pub fn after_launch(&self, stream: &TrackedStream, team: Option<u32>) -> Result<()> {
        self.user.after_launch(stream, team);
        if gpu::is_any_held()
            && let Some(failure) = gpu::held_failure(self.gpu)
        {
            return Err(self.abandon(failure));
        }
        self.check_own()
    }
}

impl Deref for GpuChannel {
    type Target = Channel;

    #[inline]
    fn deref(&self) -> &Channel {
        &self.channel
    }
}

impl Drop for GpuChannel {
    fn drop(&mut self) {
        if !process::forked() {
            self.channel.leave();
            gpu::detach(&self.user);
            // SAFETY: the user is not touched again.
            unsafe { ManuallyDrop::drop(&mut self.user) };
        }
    }
}
