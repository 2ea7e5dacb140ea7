//! What a process that exits owes to its jobs: the teardowns that it has put off, and a goodbye.

use std::{
    sync::{Arc, Once, Weak},
    time::Duration,
};

use parking_lot::Mutex;

use super::{FAREWELL, Member, state::State};
use crate::{
    control::{
        Failure,
        channel::{ChannelState, Teardown},
        message::JOB_CHANNEL,
    },
    process::{self, Ending},
};

/// How long a rank 0 that exits with an error waits for the others to leave by themselves.
const FAILED_HUB_LINGER: Duration = Duration::from_secs(1);

static MEMBERS: Mutex<Vec<Weak<Member>>> = Mutex::new(Vec::new());

impl Member {
    /// Has this rank say goodbye if the process exits without dropping its job.
    pub fn leave_at_exit(self: &Arc<Self>) {
        static TASK: Once = Once::new();
        TASK.call_once(|| process::at_exit_with_status(leave_jobs));
        let mut members = MEMBERS.lock();
        members.retain(|member| member.strong_count() > 0);
        members.push(Arc::downgrade(self));
    }

    /// A process that succeeds stays for as long as a healthy job needs it: rank 0 until all have
    /// left, and another rank until its goodbye has come through. Rank 0 gives up if a release waits
    /// for its end.
    fn see_out(&self, status: i32) {
        let is_needed = |state: &mut State| !state.finished && state.failure.is_none();
        let mut state = self.state();
        if status == 0 {
            self.changed.wait_while(&mut state, |state| {
                let releases = &state.releases;
                let holds_peers =
                    state.is_exposed && releases.failures_heard > state.reported.acknowledged;
                is_needed(state) && !(self.rank == 0 && holds_peers)
            });
        } else if self.rank == 0 {
            (self.changed).wait_while_for(&mut state, is_needed, FAILED_HUB_LINGER);
        }
        let abandons_job = self.rank == 0 && is_needed(&mut state);
        drop(state);
        if abandons_job {
            self.give_up(exited_with(0, status));
        }
        self.leave(FAREWELL);
    }
}

impl ChannelState {
    pub fn finish_at_exit(&self, teardown: Teardown) {
        let replaced = self.lock().closing.teardown.replace(teardown);
        drop(replaced);
        process::at_exit_with_status(wind_up);
    }
}

fn members() -> Vec<Arc<Member>> {
    MEMBERS.lock().iter().filter_map(Weak::upgrade).collect()
}

/// Every channel of every job, with this process's membership of that job.
fn channels() -> impl Iterator<Item = (Arc<Member>, Arc<ChannelState>)> {
    members().into_iter().flat_map(|member| {
        let channels = member.channels().into_iter();
        channels.map(move |channel| (Arc::clone(&member), channel))
    })
}

fn deferred() -> impl Iterator<Item = (Arc<Member>, Arc<ChannelState>)> {
    channels().filter(|(_, channel)| channel.lock().closing.teardown.is_some())
}

fn leave_jobs(status: i32) -> Ending {
    // All goodbyes come first, since two processes may each be rank 0 of a job with the other.
    let members = members();
    members.iter().for_each(|it| it.leave(Duration::ZERO));
    members.iter().for_each(|it| it.see_out(status));
    Ending::Clean
}

fn exited_with(rank: usize, status: i32) -> Failure {
    Failure::rank(rank, format!("left early, and exited with status {status}"))
}

fn wind_up(status: i32) -> Ending {
    match status {
        _ if deferred().next().is_none() => Ending::Clean,
        0 => finish_teardowns(),
        _ => fail_jobs(status),
    }
}

fn fail_jobs(status: i32) -> Ending {
    for (member, channel) in deferred() {
        member.give_up(exited_with(channel.own_rank, status));
    }
    Ending::Unfinished
}

fn finish_teardowns() -> Ending {
    let mut teardowns = Vec::new();
    for (member, channel) in channels() {
        let teardown = channel.lock().closing.teardown.take();
        match teardown {
            Some(teardown) => teardowns.push(teardown),
            // The ranks that a teardown waits for may be waiting for this one here.
            None => member.close(&channel, channel.id == JOB_CHANNEL),
        }
    }
    let endings = teardowns.into_iter().map(|teardown| teardown());
    endings.max().unwrap_or(Ending::Clean)
}
