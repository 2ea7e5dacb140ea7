//! What the hub has yet to hear from this rank.

use std::{mem, time::Duration};

use super::{Member, state::ReportedOfJob};
use crate::control::{Failure, channel::Reported, message::ToHub};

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
        for channel in state.channels.iter().filter(|channel| channel.attached) {
            channel.report(self.size, with_progress, &mut out);
        }
        if let Some(port) = state.regrouping
            && !mem::replace(&mut state.reported.regrouping, true)
        {
            let suspects = state.suspects.iter().copied().collect();
            let excluded = state.excluded.iter().copied().collect();
            out.push(ToHub::Regroup {
                port,
                suspects,
                excluded,
            });
        }
        let at_fault = state.cause.as_ref().and_then(Failure::culprit) == Some(self.rank);
        let lingers = at_fault && state.gone.len() + 1 < self.size;
        if state
            .leaving
            .is_some_and(|time| !lingers || time >= CULPRIT_LINGER)
            && !mem::replace(&mut state.reported.goodbye, true)
        {
            out.push(ToHub::Goodbye);
        }
        out
    }

    /// Offers `port` for a new job of the survivors.
    pub fn ask_to_regroup(&self, port: u16) {
        let mut state = self.state();
        (state.regrouping, state.regrouped, state.reported.regrouping) = (Some(port), None, false);
        self.wake();
    }

    /// Turns to a new hub, which has heard nothing yet.
    pub fn follow(&self, hub: usize) {
        let mut state = self.state();
        (state.hub, state.reported) = (hub, ReportedOfJob::default());
        for channel in &state.channels {
            channel.lock().reported = Reported::default();
        }
    }
}
