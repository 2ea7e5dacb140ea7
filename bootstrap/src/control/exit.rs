//! What a process that exits owes to its jobs: the teardowns that it has put off, and a goodbye.

use std::{
    sync::{Arc, Mutex, Once, Weak},
    thread,
};

use super::{Failure, JOB_CHANNEL, Ledger, Member, driver::FAREWELL};
use crate::process::{self, lock};

static MEMBERS: Mutex<Vec<Weak<Member>>> = Mutex::new(Vec::new());

/// How a teardown that was left to the exit has ended, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    /// The exit goes on.
    Clean,
    /// The library is still running. Its exit handlers may crash its own threads or wait for a
    /// stuck GPU, so the process ends without them.
    Unfinished,
    /// The same, and with status 1.
    Failed,
}

pub(super) type Teardown = Box<dyn FnOnce() -> Ending + Send>;

/// Has `member` say goodbye if the process exits without dropping it.
pub(super) fn enrol(member: &Arc<Member>) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| process::at_exit(leave_all));
    let mut members = lock(&MEMBERS);
    members.retain(|member| member.strong_count() > 0);
    members.push(Arc::downgrade(member));
}

fn members() -> Vec<Arc<Member>> {
    lock(&MEMBERS).iter().filter_map(Weak::upgrade).collect()
}

/// Every channel of every job, with this process's membership of that job.
fn channels() -> impl Iterator<Item = (Arc<Member>, Arc<Ledger>)> {
    members().into_iter().flat_map(|member| {
        let ledgers = member.channels().into_iter();
        ledgers.map(move |ledger| (Arc::clone(&member), ledger))
    })
}

fn deferred() -> impl Iterator<Item = (Arc<Member>, Arc<Ledger>)> {
    channels().filter(|(_, ledger)| ledger.book().teardown.is_some())
}

fn leave_all() {
    members().iter().for_each(|member| member.leave(FAREWELL));
}

pub(crate) fn defer(ledger: &Ledger, teardown: Teardown) {
    let replaced = ledger.book().teardown.replace(teardown);
    drop(replaced);
    // Each time anew, to come before the handlers of every library that has started since.
    process::at_exit_with_status(on_exit);
}

fn on_exit(status: i32) {
    if deferred().next().is_none() {
        return;
    }
    let wind_up = move || match status {
        0 => finish_teardowns(),
        _ => fail_jobs(status),
    };
    // This thread's thread-locals are gone, and tracing's subscribers panic without theirs.
    let ending = match thread::Builder::new().spawn(wind_up) {
        Ok(thread) => thread.join().unwrap_or(Ending::Failed),
        Err(_) => Ending::Failed,
    };
    match (ending, status) {
        (Ending::Clean, _) => {}
        (Ending::Failed, 0) => process::cut_exit_short(1),
        _ => process::cut_exit_short(status),
    }
}

fn fail_jobs(status: i32) -> Ending {
    for (member, ledger) in deferred() {
        let reason = format!("left early, and exited with status {status}");
        member.give_up(Failure::rank(ledger.own_rank, reason));
    }
    Ending::Unfinished
}

fn finish_teardowns() -> Ending {
    let mut teardowns = Vec::new();
    for (member, ledger) in channels() {
        let teardown = ledger.book().teardown.take();
        match teardown {
            Some(teardown) => teardowns.push(teardown),
            // The ranks that a teardown waits for may be waiting for this one here.
            None => member.close(&ledger, ledger.id == JOB_CHANNEL),
        }
    }
    let endings = teardowns.into_iter().map(|teardown| teardown());
    endings.max().unwrap_or(Ending::Clean)
}
