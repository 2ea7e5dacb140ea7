//! Failing one channel, or the whole job.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::Member;
use crate::control::{
    ChannelId, Failure, Waiter,
    channel::ChannelState,
    message::{HERALDED, JOB_CHANNEL},
};

/// A rank that gives up this long after dropping a failed channel has a reason of its own.
pub(super) const RECOVERY: Duration = Duration::from_secs(5);

impl Member {
    /// The ranks have agreed on a new channel, so they have got over any earlier failure.
    pub fn forget_cause(&self) {
        let mut state = self.state();
        if state.failure.is_none() {
            state.cause = None;
            state.suspects.clear();
        }
    }

    /// Fails one channel and its family, unless it has failed before.
    #[cold]
    pub fn fail_channel(&self, channel: &ChannelState, failure: Failure, announce: bool) {
        let failure = failure.began_on(channel.id);
        self.record_failure(channel, &failure, announce);
        // An earlier failure may be on its way to the family, and must not be overtaken.
        let failure = channel.failure.get().unwrap_or(&failure);
        for other in self.channels() {
            if Arc::ptr_eq(&other.family, &channel.family) {
                self.record_failure(&other, failure, announce);
            }
        }
        self.wake();
    }

    /// Fails every channel, on all ranks. Some come with the chain by which they are held up.
    pub fn fail_job(&self, failure: Failure, chains: &[(ChannelId, Vec<Waiter>)]) {
        let mut state = self.state();
        state.was_heard &= state.failure.is_some();
        let failure = failure.began_on(JOB_CHANNEL);
        let failure = state.failure.get_or_insert(failure).clone();
        drop(state);
        for channel in self.channels() {
            channel.lock().reported.failure = true;
            let mut failure = failure.clone();
            if let Some((_, chain)) = chains.iter().find(|(id, _)| *id == channel.id) {
                failure.chain.clone_from(chain);
            }
            self.record_failure(&channel, &failure, true);
        }
        self.changed.notify_all();
        self.wake();
    }

    /// Fails the job because this rank cannot go on. If it is only reacting to an earlier
    /// failure, as with an `unwrap`, the others hear of that one.
    pub fn give_up(&self, failure: Failure) {
        let cause = self.state().cause.clone();
        self.fail_job(cause.unwrap_or(failure), &[]);
    }

    /// Fails the job with the failure that this rank has met, if any, so that no rank waits for it.
    pub fn spread_cause(&self) {
        let cause = self.state().cause.clone();
        cause.into_iter().for_each(|it| self.fail_job(it, &[]));
    }

    /// The failure that this rank has only just met, and so is probably reacting to.
    pub fn recent_cause(&self) -> Option<Failure> {
        let state = self.state();
        state
            .cause
            .clone()
            .filter(|_| state.failed_at.is_some_and(|at| at.elapsed() < RECOVERY))
    }

    fn record_failure(&self, channel: &ChannelState, failure: &Failure, announce: bool) {
        let mut state = self.state();
        let locked = channel.lock();
        if locked.closing.is_dropped || channel.failure.get().is_some() {
            return;
        }
        let first = state.cause.is_none();
        // Passing it on later is a new incident, of which nobody has been told.
        state.cause.get_or_insert_with(|| Failure {
            origin: None,
            ..failure.clone()
        });
        state.failed_at = Some(Instant::now());
        state.recovered_for = Duration::ZERO;
        state.suspects.extend(failure.suspects());
        // Before any thread can see the failure, so that an exit waits for the message.
        if first && announce {
            let (departed, culprit) = (&locked.counts.departed, failure.culprit());
            let is_witness =
                |rank: &&usize| Some(**rank) != culprit && !departed.contains_key(rank);
            let lowest = channel.members.iter().filter(is_witness).min();
            // A rank that has not heard of every departure cannot tell who else is there to speak.
            let is_speaker = lowest == Some(&self.rank) || departed.len() >= HERALDED;
            // A launcher may end this process before the user's code has seen the error.
            let (name, error) = (locked.name.clone(), failure.clone().into());
            (self.outside).announce(self.rank, name, error, channel.attached && is_speaker);
        }
        channel.failure.get_or_init(|| failure.clone());
        locked.gpu.as_ref().inspect(|gpu| gpu.monitor.unpark());
        channel.changed.notify_all();
    }
}
