//! Teardowns that a `Drop` starts, and that may need the other ranks.
//!
//! A `Drop` cannot see a `?`. If it waited for as long as it takes, a rank that returns early would
//! stop there, while the others wait for it somewhere else. So it waits briefly, and leaves the
//! rest to the process's exit, whose status tells a rank that has failed from one that has finished.

use std::{
    sync::mpsc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::Channel;
use crate::{
    gpu::unseen,
    process::{self, Ending},
};

/// How long a drop waits.
const PATIENCE: Duration = Duration::from_millis(1500);

/// For this long after a drop has given up, those that follow count as part of the same return.
const STREAK: Duration = Duration::from_secs(5);

static IMPATIENCE: Mutex<Impatience> = Mutex::new(Impatience(None));

/// When the first drop of a streak gave up, and how long the next one waits.
struct Impatience(Option<(Instant, Duration)>);

impl Impatience {
    fn streak(&self, now: Instant) -> (Instant, Duration) {
        let current = self.0.filter(|&(since, _)| now - since < STREAK);
        current.unwrap_or((now, PATIENCE))
    }

    /// Shortens the next wait, so that any number of them take 2 s together.
    fn give_up(&mut self, now: Instant) {
        let (since, patience) = self.streak(now);
        self.0 = Some((since, patience / 4));
    }
}

/// What came of [`wait_in_drop`].
#[derive(Debug)]
#[must_use]
pub enum Waited<T> {
    /// The wait ended in time.
    Done(T),
    /// It goes on.
    Late(LateWait<T>),
}

/// A wait that has outlasted its drop. Dropping this does not stop it.
#[derive(Debug)]
pub struct LateWait<T>(JoinHandle<Option<T>>);

impl<T> LateWait<T> {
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
        unseen(|| sender.send(on_thread()).err().map(|late| if_late(late.0)))
    };
    let Ok(thread) = thread::Builder::new()
        .name("gpucomm-drop".into())
        .spawn(work)
    else {
        return Waited::Done(unseen(wait));
    };
    let (_, patience) = IMPATIENCE.lock().streak(Instant::now());
    match receiver.recv_timeout(patience) {
        Ok(result) => {
            LateWait(thread).join();
            Waited::Done(result)
        }
        Err(_) => {
            IMPATIENCE.lock().give_up(Instant::now());
            Waited::Late(LateWait(thread))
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
            self.state.finish_at_exit(Box::new(|| unseen(finish)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With the 2 s that a stuck GPU is given afterwards, a failure then takes under 5 s.
    #[test]
    fn any_number_of_drops_in_a_row_wait_two_seconds_together() {
        let (mut impatience, start) = (Impatience(None), Instant::now());
        let mut now = start;
        for _ in 0..1000 {
            now += impatience.streak(now).1;
            impatience.give_up(now);
        }
        assert!(now - start <= Duration::from_secs(2), "{:?}", now - start);
        assert_eq!(impatience.streak(now + STREAK).1, PATIENCE);
    }
}
