//! Deadlines: the verdict on a wait that has run out, and the last resort for a call that cannot
//! be interrupted.

use std::{
    mem,
    sync::{Arc, atomic::Ordering},
    thread,
    time::Duration,
};

use super::Member;
use crate::{
    Error,
    control::{
        Failure,
        channel::ChannelState,
        message::{INQUIRY, Record},
    },
    process,
    ranks::Ranks,
};

/// How long an uninterruptible call may go on after its channel has failed.
const BLOCKING_GRACE: Duration = Duration::from_secs(2);

/// How long a channel stays usable after a member has exited with it open. That member's work may
/// have been complete, as when a program keeps its communicator in a static.
const UNDRAINED_GRACE: Duration = Duration::from_secs(1);

/// A rank that gives up this long after dropping a failed channel has a reason of its own.
const RECOVERY: Duration = Duration::from_secs(5);

/// How long the hub has to explain a timeout.
const VERDICT: Duration = INQUIRY.saturating_add(Duration::from_secs(1));

/// See [`Member::waiting`].
pub(crate) struct Waiting<'a>(&'a Member, &'static str);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let waits = &mut self.0.state().waits;
        if let Some(at) = waits.iter().rposition(|&what| what == self.1) {
            waits.remove(at);
        }
    }
}

impl Member {
    /// Notes a wait for as long as the guard is held, for the report of a timeout.
    pub fn waiting(&self, what: &'static str) -> Waiting<'_> {
        self.state().waits.push(what);
        Waiting(self, what)
    }

    /// Says once that a long wait may be for a signal from a rank that has finished. It is no
    /// failure, since any thread or kernel of the ranks that remain may still send that signal.
    #[cold]
    pub fn warn_of_departed(&self, channel: &ChannelState, what: &str) {
        let mut locked = channel.lock();
        if locked.counts.departed.is_empty() || mem::replace(&mut locked.has_warned, true) {
            return;
        }
        let departed: Vec<_> = locked.counts.departed.keys().copied().collect();
        drop(locked);
        let message = format!(
            "{what} is still waiting, and {} left the {}. A wait for a signal from there ends only \
             at the deadline (GPUCOMM_TIMEOUT)",
            Ranks(&departed),
            channel.kind
        );
        process::warn_user(self.rank, &message);
    }

    /// Fails a channel because a wait has run out, with the hub's report if it gives one.
    #[cold]
    pub fn expire(&self, channel: &ChannelState, what: &'static str, after: Duration) -> Error {
        if channel.attached && channel.failure.get().is_none() {
            let mut locked = channel.lock();
            locked.overdue.get_or_insert((what, after));
            self.wake();
            channel.changed.wait_while_for(
                &mut locked,
                |_| channel.failure.get().is_none(),
                VERDICT,
            );
        }
        self.fail_channel(channel, self.unexplained(channel, what, after))
    }

    fn unexplained(&self, channel: &ChannelState, what: &str, after: Duration) -> Failure {
        let hub = self.state().hub;
        let (behind, verdict) = match channel.attached && hub != self.rank {
            true => (vec![hub], format!("no answer from rank {hub}")),
            false => (Vec::new(), "nothing is known of the other ranks".into()),
        };
        let history: Vec<_> = channel
            .lock()
            .counts
            .history()
            .iter()
            .map(Record::to_string)
            .collect();
        let history = if history.is_empty() {
            "none".into()
        } else {
            history.join(", ")
        };
        let report = format!(
            "{verdict} (GPUCOMM_TIMEOUT sets the deadline)\nlast operations here: {history}"
        );
        Failure::Timeout {
            what: what.into(),
            after,
            behind,
            report,
        }
    }

    /// Prints `error`, passes it on to the other ranks and ends the process.
    pub fn exit(&self, rank: usize, error: &Error, stuck_in: Option<&str>) -> ! {
        let action = match stuck_in {
            Some(what) => format!("ending this process, because {what} cannot be interrupted"),
            None => "ending this process".into(),
        };
        process::tell_user(rank, format_args!("{action}: {error}"));
        if !process::forked() {
            tracing::error!(rank, culprit = error.culprit(), "{action}: {error}");
            self.give_up(Failure::rank(rank, format!("failed: {error}")));
            self.leave(Duration::from_millis(500));
        }
        process::exit_now()
    }

    /// Advances the clocks of all channels. Runs on the control loop, so it must not block.
    pub fn watch(self: &Arc<Self>, elapsed: Duration) {
        for channel in self.channels() {
            self.watch_undrained(&channel, elapsed);
            self.watch_blocking_calls(&channel, elapsed);
        }
        let mut state = self.state();
        if state
            .channels
            .iter()
            .any(|channel| channel.failure.get().is_some())
        {
            state.recovered_for = Duration::ZERO;
        } else if state.leaving.is_none() {
            state.recovered_for += elapsed;
            if state.recovered_for >= RECOVERY {
                state.cause = None;
            }
        }
    }

    fn watch_undrained(&self, channel: &ChannelState, elapsed: Duration) {
        let mut locked = channel.lock();
        let Some((rank, time)) = &mut locked.undrained else {
            return;
        };
        *time += elapsed;
        if *time >= UNDRAINED_GRACE {
            let reason = format!("exited while its {} communicator was open", channel.kind);
            let failure = Failure::rank(*rank, reason);
            // Each member finds this out alone, and one that makes no further call has no error.
            (locked.undrained, locked.reported.failure) = (None, true);
            drop(locked);
            self.record_failure(channel, &failure, false);
        }
    }

    fn watch_blocking_calls(self: &Arc<Self>, channel: &ChannelState, elapsed: Duration) {
        let failure = channel.failure.get();
        let mut locked = channel.lock();
        let launch = locked.counts.last_name();
        locked
            .blocking
            .follow(channel.launches.load(Ordering::Relaxed), launch);
        for call in &mut locked.blocking.calls {
            call.age += elapsed;
            call.age_since_failure += if failure.is_some() {
                elapsed
            } else {
                Duration::ZERO
            };
        }
        let Some(oldest) = locked.blocking.calls.first() else {
            return;
        };
        let (what, held) = (oldest.what, oldest.age);
        match failure {
            Some(failure) if oldest.age_since_failure >= BLOCKING_GRACE => {
                locked.blocking.calls.clear();
                let (member, error) = (Arc::clone(self), Error::from(failure.clone()));
                let rank = channel.own_rank;
                // `exit` waits for the control loop to pass the news on, so it needs another thread.
                if thread::Builder::new()
                    .spawn(move || member.exit(rank, &error, Some(what)))
                    .is_err()
                {
                    process::tell_user(rank, Error::from(failure.clone()));
                    process::exit_now();
                }
            }
            None if held >= self.timeout => {
                locked.overdue.get_or_insert((what, self.timeout));
                drop(locked);
                if !channel.attached || held >= self.timeout + VERDICT {
                    self.record_failure(
                        channel,
                        &self.unexplained(channel, what, self.timeout),
                        true,
                    );
                }
            }
            _ => {}
        }
    }
}
