//! Failing one channel, or the whole job.

use std::{mem, thread, time::Duration};

use super::Member;
use crate::{
    Error,
    control::{
        Failure,
        channel::{Callback, ChannelState},
    },
    process,
};

impl Member {
    /// The ranks have agreed on a new channel, so they have got over any earlier failure.
    pub fn forget_cause(&self) {
        let mut state = self.state();
        if state.failure.is_none() {
            state.cause = None;
            state.suspects.clear();
        }
    }

    /// Fails one channel, unless it has failed before, and gives the error that it now has.
    #[cold]
    pub fn fail_channel(&self, channel: &ChannelState, failure: Failure) -> Error {
        self.record_failure(channel, &failure, true);
        self.wake();
        channel.failure.get().cloned().unwrap_or(failure).into()
    }

    /// Fails every channel, on all ranks.
    pub fn fail_job(&self, failure: Failure) {
        let failure = self.state().failure.get_or_insert(failure).clone();
        for channel in self.channels() {
            channel.lock().reported.failure = true;
            self.record_failure(&channel, &failure, true);
        }
        self.changed.notify_all();
        self.wake();
    }

    /// Fails the job because this rank cannot go on. If it is only reacting to an earlier
    /// failure, as with an `unwrap`, the others hear of that one.
    pub fn give_up(&self, failure: Failure) {
        let cause = self.state().cause.clone();
        self.fail_job(cause.unwrap_or(failure));
    }

    pub fn record_failure(&self, channel: &ChannelState, failure: &Failure, announce: bool) {
        let error = Error::from(failure.clone());
        let mut state = self.state();
        let mut locked = channel.lock();
        if locked.closing.is_dropped || channel.failure.get().is_some() {
            return;
        }
        let first = state.cause.is_none();
        state.cause.get_or_insert_with(|| failure.clone());
        state.recovered_for = Duration::ZERO;
        state.suspects.extend(failure.suspects());
        let witnesses = channel.members.iter().filter(|&&rank| {
            Some(rank) != failure.culprit()
                && !state.gone.contains(&rank)
                && !locked.counts.departed.contains_key(&rank)
        });
        let speaker = channel.attached && witnesses.min() == Some(&self.rank);
        channel.failure.get_or_init(|| failure.clone());
        let callbacks = mem::take(&mut locked.callbacks);
        drop((locked, state));

        if first && announce {
            // A launcher may end this process before the user's code has seen the error.
            if speaker && !tracing::enabled!(tracing::Level::ERROR) {
                process::tell_user(self.rank, &error);
            }
            tracing::error!(
                rank = self.rank,
                channel = channel.kind,
                culprit = error.culprit(),
                "{error}"
            );
        }
        channel.changed.notify_all();
        callbacks
            .into_iter()
            .for_each(|callback| run_callback(callback, error.clone()));
    }

    pub fn on_failure(&self, channel: &ChannelState, callback: Callback) {
        let mut locked = channel.lock();
        match channel.failure.get() {
            Some(failure) => run_callback(callback, failure.clone().into()),
            None => locked.callbacks.push(callback),
        }
    }
}

/// Callbacks may block, so each gets a thread.
fn run_callback(callback: Callback, error: Error) {
    let spawned = thread::Builder::new()
        .name("gpucomm-abort".into())
        .spawn(move || callback(&error));
    if let Err(error) = spawned {
        tracing::error!("cannot start the thread that aborts a failed communicator: {error}");
    }
}
