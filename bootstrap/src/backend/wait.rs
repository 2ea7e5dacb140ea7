//! Waiting for the GPU without hanging.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use super::Channel;
use crate::{Error, net::Backoff, process};

/// A sleep takes at least 50 µs, which would show in waits shorter than this.
const SPIN: Duration = Duration::from_millis(2);

/// A rank that returns an error has exited by now, and so has ended the wait.
const SUSPICIOUS: Duration = Duration::from_secs(4);

impl Channel {
    /// Calls `poll` until it gives a value. Ends early when the channel fails; at the deadline it
    /// fails the channel, with a report of who is behind.
    pub fn wait<T, E: From<Error>>(
        &self,
        what: &'static str,
        timeout: Option<Duration>,
        mut poll: impl FnMut() -> Result<Option<T>, E>,
    ) -> Result<T, E> {
        let timeout = timeout.unwrap_or(self.timeout());
        let (mut clock, mut waiting) = (None, None);
        loop {
            self.check()?;
            let outcome = poll();
            // A release makes a stream finish, with wrong results.
            self.check()?;
            if let Some(value) = outcome? {
                return Ok(value);
            }
            let (started, backoff) = clock
                .get_or_insert_with(|| (Instant::now(), Backoff::up_to(Duration::from_millis(1))));
            match started.elapsed() {
                waited if waited >= timeout => {
                    self.member().expire(&self.state, what, timeout);
                    return Err(self.error().into());
                }
                waited if waited < SPIN / 32 => std::hint::spin_loop(),
                waited if waited < SPIN => thread::yield_now(),
                waited => {
                    if waited >= SUSPICIOUS && self.state.expects_signals.load(Relaxed) {
                        self.member().warn_of_departed(&self.state, what);
                    }
                    waiting.get_or_insert_with(|| self.member().waiting(what));
                    thread::sleep(backoff.pause());
                }
            }
        }
    }

    /// Notes that later waits may be for a signal that any member could send. A long one then warns
    /// of the members that have left.
    #[inline]
    pub fn expect_signals(&self) {
        self.state.expects_signals.store(true, Relaxed);
    }

    /// Marks a C call that cannot be interrupted. If the guard is still held at the end of the
    /// grace that follows a failure or the deadline, the process prints why and exits.
    pub fn uninterruptible(&self, what: &'static str) -> Guard<'_> {
        let ticket = (!process::forked()).then(|| self.state.lock().blocking.start(what));
        Guard {
            channel: self,
            ticket,
        }
    }

    /// [`uninterruptible`](Self::uninterruptible) for the launch of the operation that was begun
    /// last. It takes no lock, so the caller must hold one that keeps this channel's launches apart.
    #[inline]
    pub fn launching(&self) -> Launching<'_> {
        let launching = Launching(&self.state.launches);
        launching.count();
        launching
    }
}

/// See [`Channel::uninterruptible`].
#[derive(Debug)]
#[must_use = "the call is watched only while the guard is held"]
pub struct Guard<'a> {
    channel: &'a Channel,
    ticket: Option<u64>,
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket
            && !process::forked()
        {
            self.channel.state.lock().blocking.stop(ticket);
        }
    }
}

/// See [`Channel::launching`].
#[derive(Debug)]
#[must_use = "the launch is watched only while the guard is held"]
pub struct Launching<'a>(&'a AtomicU64);

impl Launching<'_> {
    #[inline]
    fn count(&self) {
        self.0.store(self.0.load(Relaxed) + 1, Relaxed);
    }
}

impl Drop for Launching<'_> {
    #[inline]
    fn drop(&mut self) {
        self.count();
    }
}
