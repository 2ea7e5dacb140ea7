//! Teardowns that a `Drop` starts, and that may need the other ranks.
//!
//! A `Drop` cannot see a `?`. If it waited for as long as it takes, a rank that returns early would
//! stop there, while the others wait for it somewhere else. So it waits briefly, and leaves the
//! rest to the process's exit, whose status tells a rank that has failed from one that has finished.

use std::{
    sync::{Mutex, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::Channel;
use crate::{
    control::{Ending, exit},
    process::{self, lock},
};

/// How long a drop waits.
const PATIENCE: Duration = Duration::from_millis(1500);

/// The same for the drops that follow one which gave up, or their waits would add up.
const SHORT_PATIENCE: Duration = Duration::from_millis(200);

static LAST_GAVE_UP: Mutex<Option<Instant>> = Mutex::new(None);

/// What came of [`wait_in_drop`].
#[derive(Debug)]
#[must_use]
pub enum Waited<T> {
    /// The wait ended in time.
    Done(T),
    /// It goes on.
    Late(Pending<T>),
}

/// A wait that has outlasted its drop. Dropping this does not stop it.
#[derive(Debug)]
pub struct Pending<T>(JoinHandle<Option<T>>);

impl<T> Pending<T> {
    /// Blocks until the wait has ended. `None` if it panicked.
    pub fn join(self) -> Option<T> {
        self.0.join().ok().flatten()
    }
}

/// Runs `wait` on a thread, and gives its result if that comes soon. Otherwise the result passes
/// through `if_late` on that thread. Exactly one of the two gets it.
pub fn wait_in_drop<T: Send + 'static>(
    wait: impl FnOnce() -> T + Clone + Send + 'static,
    if_late: impl FnOnce(T) -> T + Send + 'static,
) -> Waited<T> {
    // With no capacity, a send succeeds only while the drop is still there to receive.
    let (sender, receiver) = mpsc::sync_channel(0);
    let (on_thread, span) = (wait.clone(), tracing::Span::current());
    let work = move || {
        let _span = span.enter();
        sender.send(on_thread()).err().map(|late| if_late(late.0))
    };
    let Ok(thread) = thread::Builder::new()
        .name("gpucomm-drop".into())
        .spawn(work)
    else {
        return Waited::Done(wait());
    };
    let is_hurried = lock(&LAST_GAVE_UP).is_some_and(|time| time.elapsed() < PATIENCE);
    match receiver.recv_timeout(if is_hurried { SHORT_PATIENCE } else { PATIENCE }) {
        Ok(result) => {
            Pending(thread).join();
            Waited::Done(result)
        }
        Err(_) => {
            *lock(&LAST_GAVE_UP) = Some(Instant::now());
            Waited::Late(Pending(thread))
        }
    }
}

impl Channel {
    /// Leaves this channel's teardown to the process's exit, unless the channel is dropped first.
    ///
    /// An exit with status 0 runs `finish`, on a thread of its own. Any other status fails the job
    /// in this rank's name. A later call replaces `finish`.
    pub fn finish_at_exit(&self, finish: impl FnOnce() -> Ending + Send + 'static) {
        if !process::forked() {
            exit::defer(&self.ledger, Box::new(finish));
        }
    }
}
