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
    let is_deferred = |ledger: &Arc<Ledger>| ledger.book().teardown.is_some();
    if !members()
        .iter()
        .any(|member| member.channels().iter().any(is_deferred))
    {
        return;
    }
    // This thread's thread-locals are gone, and tracing's subscribers panic without theirs.
    let ending = match thread::Builder::new().spawn(move || wind_up(status)) {
        Ok(thread) => thread.join().unwrap_or(Ending::Failed),
        Err(_) => Ending::Failed,
    };
    match (ending, status) {
        (Ending::Clean, _) => {}
        (Ending::Failed, 0) => process::cut_exit_short(1),
        _ => process::cut_exit_short(status),
    }
}

fn wind_up(status: i32) -> Ending {
    let mut teardowns = Vec::new();
    for member in members() {
        for ledger in member.channels() {
            let teardown = ledger.book().teardown.take();
            match teardown {
                Some(_) if status != 0 => {
                    let reason = format!("left early, and exited with status {status}");
                    member.give_up(Failure::rank(ledger.own_rank, reason));
                }
                Some(teardown) => teardowns.push(teardown),
                // The ranks that a teardown waits for may be waiting for this one here.
                None if status == 0 => member.close(&ledger, ledger.id == JOB_CHANNEL),
                None => {}
            }
        }
    }
    if status != 0 {
        return Ending::Unfinished;
    }
    let endings = teardowns.into_iter().map(|teardown| teardown());
    endings.max().unwrap_or(Ending::Clean)
}
