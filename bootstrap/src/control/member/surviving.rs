//! What the program and the recovery protocol tell each other.

use std::time::Duration;

use super::{Member, state::State};
use crate::recovery::{Situation, Verdict};

/// What the protocol may take besides its deadlines: leases, and leaders that fail in turn.
const SLACK: Duration = Duration::from_secs(600);

impl Member {
    /// Asks to go on with the survivors, listening on `port`.
    pub fn ask_to_survive(&self, port: u16) {
        self.state().offered_port = Some(port);
        self.wake();
    }

    /// Waits for the answer. Only a network that keeps changing can withhold it.
    pub fn await_verdict(&self) -> Verdict {
        let mut state = self.state();
        let is_open = |state: &mut State| state.verdict.is_none() && !state.finished;
        (self.changed).wait_while_for(&mut state, is_open, 4 * self.timeout + SLACK);
        state.offered_port = None;
        let alone = Verdict::Minority(vec![self.rank]);
        state.verdict.take().unwrap_or(alone)
    }

    pub fn situation(&self) -> Situation {
        let state = self.state();
        let suspects = || state.suspects.iter().copied().collect();
        let (has_failed, is_leaving) = (state.failure.is_some(), state.leaving.is_some());
        // The job's failure comes first, and that of each channel a moment later.
        let has_spread = || (state.channels.iter()).all(|it| it.is_over());
        Situation {
            request: state.offered_port.map(|port| (port, suspects())),
            has_left: state.has_dropped_job,
            is_leaving,
            has_failed,
            is_settled: !state.is_exposed
                && (is_leaving || has_failed && has_spread() && !state.is_untold()),
        }
    }

    /// Takes the protocol's results. All that this rank has reported has been sent by now.
    pub fn conclude(&self, verdict: Option<Verdict>, is_released: bool, is_done: bool) {
        let state = &mut *self.state();
        if is_released {
            state.releases.granted = u64::MAX;
        }
        if verdict.is_some() && state.offered_port.take().is_some() {
            state.verdict = verdict;
        }
        state.was_heard = state.got_farewell && state.reported.failure == state.failure.is_some();
        state.finished = is_done;
        if state.verdict.is_some() || state.was_heard || is_done {
            self.changed.notify_all();
        }
    }
}
