//! This rank's departure from a channel, and from the job.

use std::time::Duration;

use super::{Member, state::State};
use crate::control::{
    channel::{ChannelState, GpuWork},
    message::{Departure, JOB_CHANNEL},
};

/// How long a rank that leaves waits to be heard.
pub(crate) const FAREWELL: Duration = Duration::from_secs(2);

impl Member {
    /// Announces that this rank issues nothing more on a channel.
    pub fn close(&self, channel: &ChannelState, drained: bool) {
        let mut state = self.state();
        state.has_dropped_job |= channel.id == JOB_CHANNEL;
        let cause = state.cause.clone();
        let mut locked = channel.lock();
        let progress = locked.counts.progress();
        locked.closing.departure.get_or_insert(Departure {
            progress,
            drained,
            cause,
        });
        self.wake();
    }

    /// Stops listening to a closed channel. It is kept until the hub has heard of the closing.
    pub fn forget(&self, channel: &ChannelState) {
        channel.lock().closing.is_dropped = true;
        let teardown = channel.lock().closing.teardown.take();
        drop(teardown);
        self.prune();
    }

    pub fn prune(&self) {
        self.state().channels.retain(|channel| {
            let locked = channel.lock();
            let is_unheard = channel.attached && !locked.closing.was_heard;
            !locked.closing.is_dropped
                || is_unheard
                || locked.closing.teardown.is_some()
                || locked.series.claims > 0 && channel.failure.get().is_none()
                || locked.gpu.is_some()
        });
    }

    /// Closes all channels, says goodbye, and waits for at most `patience` until that is heard.
    pub fn leave(&self, patience: Duration) {
        let channels = self.channels();
        channels.iter().for_each(|it| it.lock().counts.close());
        let has_callers = |gpu: &GpuWork| (gpu.has_callers)();
        let is_exposed =
            (channels.iter()).any(|it| it.lock().gpu.as_ref().is_some_and(has_callers));
        self.state().is_exposed |= is_exposed;
        for channel in channels {
            self.close(&channel, channel.id == JOB_CHANNEL);
            channel.lock().closing.is_dropped = true;
        }
        let mut state = self.state();
        state.leaving.get_or_insert(Duration::ZERO);
        self.wake();
        let is_unheard = |state: &mut State| !state.finished && !state.was_heard;
        self.changed
            .wait_while_for(&mut state, is_unheard, patience);
    }
}
