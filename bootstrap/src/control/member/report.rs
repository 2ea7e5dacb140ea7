//! What the hub has yet to hear from this rank.

use std::{mem, time::Duration};

use super::{Member, state::Releases};
use crate::control::{
    Failure,
    channel::ChannelState,
    message::{ToHub, Update},
};

/// How long the rank at fault stays, so that the others can report it before a launcher sees its
/// exit and ends them.
const CULPRIT_LINGER: Duration = Duration::from_secs(1);

impl Member {
    /// Everything that the hub has not heard yet.
    pub fn report(&self, with_progress: bool) -> Vec<ToHub> {
        let mut out = Vec::new();
        let state = &mut *self.state();
        if let Some(failure) = &state.failure
            && !mem::replace(&mut state.reported.failure, true)
        {
            out.push(ToHub::Fail(failure.clone()));
        }
        // Asked first, since the failures that the monitor adds must precede the acknowledgement.
        let is_untold = state.is_untold();
        // The hub takes progress that follows an acknowledgement for work that follows the failure.
        let with_progress =
            with_progress || state.reported.acknowledged != state.releases.failures_heard;
        // The latest first, so that a departure precedes a later exchange of the job's.
        for channel in state
            .channels
            .iter()
            .rev()
            .filter(|channel| channel.attached)
        {
            channel.report(self.size, with_progress, &mut out);
        }
        let Releases {
            failures_heard,
            asked,
            granted,
        } = state.releases;
        if !is_untold
            && !state.is_exposed
            && mem::replace(&mut state.reported.acknowledged, failures_heard) != failures_heard
        {
            out.push(ToHub::Acknowledge(failures_heard));
        }
        if asked > granted && mem::replace(&mut state.reported.request, asked) != asked {
            out.push(ToHub::AskRelease(asked));
        }
        let at_fault = state.cause.as_ref().and_then(Failure::culprit) == Some(self.rank);
        let lingers = at_fault && self.size > 1;
        if state
            .leaving
            .is_some_and(|time| !lingers || time >= CULPRIT_LINGER)
            && !mem::replace(&mut state.reported.goodbye, true)
        {
            let is_exposed = state.is_exposed;
            out.push(ToHub::Goodbye { is_exposed });
        }
        out
    }

    /// Asks to release the work of a failed channel. Gives the number that the hub will grant.
    pub fn ask_release(&self, channel: &ChannelState) -> u64 {
        let mut state = self.state();
        // The other members must hear of the failure from the hub, which then waits for them.
        let failure = channel.failure.get().filter(|_| channel.attached).cloned();
        channel.lock().outbox.extend(failure.map(Update::Fail));
        state.releases.asked += 1;
        self.wake();
        state.releases.asked
    }
}
