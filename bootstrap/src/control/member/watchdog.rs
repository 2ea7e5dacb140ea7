//! Deadlines: the verdict on a wait that has run out, and the last resort for a process that
//! stays stuck after a failure.

use std::{
    mem,
    sync::{Arc, atomic::Ordering},
    thread,
    time::Duration,
};

use super::{Member, failing::RECOVERY};
use crate::{
    control::{
        Failure,
        channel::ChannelState,
        failure::Overdue,
        message::{INQUIRY, Record},
    },
    process,
    ranks::Ranks,
};

/// How long a channel stays usable after a member has exited with it open. That member's work may
/// have been complete, as when a program keeps its communicator in a static.
const UNDRAINED_GRACE: Duration = Duration::from_secs(1);

/// How long the hub has to explain a timeout.
const VERDICT: Duration = INQUIRY.saturating_add(Duration::from_secs(1));

/// How long a process that is ended waits for its goodbye to be heard.
const LAST_GOODBYE: Duration = Duration::from_millis(500);

const UNTOLD: &str = "a failure holds its GPU work, and no call has returned the error";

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
        process::warn_user(self.rank, message);
    }

    /// Asks the hub to explain a wait that has run out. Returns for how long to await its report,
    /// which comes as the channel's failure.
    #[cold]
    pub fn inquire(&self, channel: &ChannelState, what: &'static str, after: Duration) -> Duration {
        if !channel.attached {
            return Duration::ZERO;
        }
        channel.lock().overdue.get_or_insert((what, after));
        self.wake();
        VERDICT
    }

    /// Fails a channel because a wait has run out, and the hub has not said why.
    #[cold]
    pub fn expire(&self, channel: &ChannelState, what: &'static str, after: Duration) {
        self.fail_channel(channel, self.unexplained(channel, what, after), true);
    }

    fn unexplained(&self, channel: &ChannelState, what: &str, after: Duration) -> Failure {
        let (behind, verdict) = match channel.attached && self.rank != 0 {
            true => (vec![0], "no answer from rank 0".into()),
            false => (Vec::new(), "nothing is known of the other ranks".into()),
        };
        let history = Record::list(&channel.lock().counts.history());
        let (what, history) = (what.into(), format!("\nlast operations here: {history}"));
        Overdue { what, after }.blame(behind, verdict, history)
    }

    /// Advances the clocks of all channels. Runs on the control loop, so it must not block.
    pub fn watch(self: &Arc<Self>, elapsed: Duration) {
        for channel in self.channels() {
            self.watch_undrained(&channel, elapsed);
            self.watch_stuck_work(&channel, elapsed);
        }
        let mut state = self.state();
        state.leaving = state.leaving.map(|time| time + elapsed);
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
            self.fail_channel(channel, failure, false);
        }
    }

    fn watch_stuck_work(self: &Arc<Self>, channel: &ChannelState, elapsed: Duration) {
        let failure = channel.failure.get();
        let mut locked = channel.lock();
        let launch = locked.counts.last_name();
        locked
            .blocking
            .follow(channel.launches.load(Ordering::Relaxed), launch);
        for call in &mut locked.blocking.calls {
            call.age += elapsed;
            call.age_since_failure += failure.map_or(Duration::ZERO, |_| elapsed);
        }
        let oldest = locked.blocking.calls.first();
        let oldest = oldest.map(|call| (call.what, call.age, call.age_since_failure));
        if failure.is_none() {
            let timeout = channel.timeout_or(self.timeout);
            if let Some((what, age, _)) = oldest.filter(|&(_, age, _)| age >= timeout) {
                locked.overdue.get_or_insert((what, timeout));
                drop(locked);
                if !channel.attached || age >= timeout + VERDICT {
                    self.expire(channel, what, timeout);
                }
            }
            return;
        }

        let mut grace = process::grace(self.timeout);
        let mut why = None;
        if let Some(gpu) = &mut locked.gpu {
            if let Some(time) = &mut gpu.untold_for {
                *time += elapsed;
                why = (*time >= grace).then(|| UNTOLD.to_owned());
            }
            // The ranks that have yet to agree have a grace of their own.
            grace = grace.saturating_mul(1 + u32::from(gpu.awaits_release));
        }
        let stuck = oldest.filter(|&(.., since_failure)| since_failure >= grace);
        let why = why.or(stuck.map(|(what, ..)| format!("{what} cannot be interrupted")));
        if let Some(why) = why
            && !mem::replace(&mut locked.is_stuck, true)
        {
            drop(locked);
            self.give_up_on_process(channel, why);
        }
    }

    fn give_up_on_process(self: &Arc<Self>, channel: &ChannelState, why: String) {
        let Some(failure) = channel.failure_as_seen_here() else {
            return;
        };
        let (member, rank) = (Arc::clone(self), channel.own_rank);
        let work = move || {
            process::give_up_on_process(rank, &why, failure.clone().into(), || {
                member.give_up(failure);
                member.leave(LAST_GOODBYE);
            });
        };
        // Leaving waits for the control loop to pass the news on, so it needs another thread.
        if thread::Builder::new().spawn(work.clone()).is_err() {
            work();
        }
    }
}
