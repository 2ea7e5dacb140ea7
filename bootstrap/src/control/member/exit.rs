//! What a process that exits owes to its jobs: the teardowns that it has put off, and a goodbye.

use std::sync::{Arc, Once, Weak};

use parking_lot::Mutex;

use super::{FAREWELL, Member};
use crate::{
    control::{
        Failure,
        channel::{ChannelState, Teardown},
        message::JOB_CHANNEL,
    },
    process::{self, Ending},
};

static MEMBERS: Mutex<Vec<Weak<Member>>> = Mutex::new(Vec::new());

impl Member {
    /// Has this rank say goodbye if the process exits without dropping its job.
    pub fn leave_at_exit(self: &Arc<Self>) {
        static TASK: Once = Once::new();
        TASK.call_once(|| process::at_exit(leave_jobs));
        let mut members = MEMBERS.lock();
        members.retain(|member| member.strong_count() > 0);
        members.push(Arc::downgrade(self));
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

fn leave_jobs() {
    members().iter().for_each(|member| member.leave(FAREWELL));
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
        let reason = format!("left early, and exited with status {status}");
        member.give_up(Failure::rank(channel.own_rank, reason));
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
