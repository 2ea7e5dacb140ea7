//! Messages for the user.
//!
//! User code can hold the lock of standard error, or sit in a `tracing` subscriber, while it waits
//! for a GPU that only we can release. So each message gets a thread, and nothing waits long for it.

use std::{fmt::Display, sync::mpsc, thread, time::Duration};

use parking_lot::{Condvar, Mutex};
use tracing::{Dispatch, dispatcher};

use super::Effect;

/// How long a subscriber has to take a message before it is printed too.
const SUBSCRIBER_PATIENCE: Duration = Duration::from_millis(500);

static UNSENT: Mutex<usize> = Mutex::new(0);
static SENT: Condvar = Condvar::new();

/// Has `log` offer a message to `tracing`. Unless that returns true in time, `line` is printed.
pub(crate) fn report(
    rank: usize,
    line: Option<String>,
    log: impl FnOnce() -> bool + Send + 'static,
) {
    let subscriber = dispatcher::get_default(Dispatch::clone);
    *UNSENT.lock() += 1;
    let finish = move |was_logged: bool| {
        if let Some(line) = line.filter(|_| !was_logged) {
            print(rank, line);
        }
        *UNSENT.lock() -= 1;
        SENT.notify_all();
    };
    let on_thread = finish.clone();
    let spawned = thread::Builder::new().spawn(move || {
        let (sender, logged) = mpsc::channel();
        let log = move || sender.send(dispatcher::with_default(&subscriber, log));
        drop(thread::Builder::new().spawn(log));
        on_thread(logged.recv_timeout(SUBSCRIBER_PATIENCE) == Ok(true));
    });
    if spawned.is_err() {
        finish(false);
    }
}

/// Logs a warning, or prints it if no subscriber does.
pub(crate) fn warn_user(rank: usize, message: String) {
    report(rank, Some(message.clone()), move || {
        tracing::warn!(rank, "{message}");
        tracing::enabled!(tracing::Level::WARN)
    });
}

/// Prints an error that no call can return, and logs it too.
pub fn tell_user(rank: usize, message: impl Display) {
    let message = message.to_string();
    print(rank, &message);
    report(rank, None, move || {
        tracing::error!(rank, "{message}");
        true
    });
}

/// Gives the messages that are on their way a moment to come out.
pub(crate) fn flush_messages() {
    SENT.wait_while_for(
        &mut UNSENT.lock(),
        |unsent| *unsent > 0,
        2 * SUBSCRIBER_PATIENCE,
    );
}

/// Writes a line in one piece, so that ranks do not interleave, and takes no lock.
fn print(rank: usize, message: impl Display) {
    if Effect::Stderr.is_enabled() {
        let line = format!("gpucomm[{rank}]: {message}\n");
        // There is nowhere left to report a failure to write.
        let _ = rustix::io::write(rustix::stdio::stderr(), line.as_bytes());
    }
}
