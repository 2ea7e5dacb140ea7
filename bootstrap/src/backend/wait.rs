//! Waiting for the GPU without hanging.

use std::{
    ops::ControlFlow::{self, Break, Continue},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    task::Poll,
    thread,
    time::{Duration, Instant},
};

use futures_timer::Delay;

use super::Channel;
use crate::{Error, control::Waiting, net::Backoff, process};

/// A sleep takes at least 50 µs, which would show in waits shorter than this.
const SPIN: Duration = Duration::from_millis(2);

/// A thread that has slept goes on up to a millisecond late, and at first more slowly. That would show
/// in waits shorter than this, such as those for the slowest rank of a step.
const AWAKE: Duration = Duration::from_millis(100);

/// A rank that returns an error has exited by now, and so has ended the wait.
const SUSPICIOUS: Duration = Duration::from_secs(4);

/// The pauses of a thread or a task that polls.
#[derive(Debug, Default)]
pub struct Pace(Option<(Instant, Backoff)>);

impl Pace {
    /// The time since the first pause, and how long to sleep now. At first that is not at all.
    fn next(&mut self) -> (Duration, Duration) {
        let start = || (Instant::now(), Backoff::up_to(Duration::from_millis(1)));
        let (started, backoff) = self.0.get_or_insert_with(start);
        let waited = started.elapsed();
        match waited {
            _ if waited < SPIN / 32 => std::hint::spin_loop(),
            _ if waited < SPIN => thread::yield_now(),
            _ => return (waited, backoff.pause()),
        }
        (waited, Duration::ZERO)
    }

    /// Spends a thread's pause. While it stays awake it polls sooner, but not all the time, since a poll
    /// takes locks that other threads' launches need.
    fn rest(&self, pause: Duration) {
        let now = Instant::now();
        match self.0 {
            Some((started, _)) if now - started < AWAKE => {
                while now.elapsed() < pause / 16 {
                    thread::yield_now();
                }
            }
            _ => thread::sleep(pause),
        }
    }

    /// Lets the executor run its other tasks.
    pub async fn pause(&mut self) {
        sleep(self.next().1).await;
    }
}

/// With no time to sleep the task wakes itself, since a wake from another thread would take longer
/// than a short operation does.
async fn sleep(time: Duration) {
    if !time.is_zero() {
        return Delay::new(time).await;
    }
    let mut has_yielded = false;
    std::future::poll_fn(|task| match std::mem::replace(&mut has_yielded, true) {
        true => Poll::Ready(()),
        false => {
            task.waker().wake_by_ref();
            Poll::Pending
        }
    })
    .await;
}

/// One wait, of a thread or of a task.
struct Wait<'a> {
    channel: &'a Channel,
    what: &'static str,
    timeout: Duration,
    pace: Pace,
    /// Present once it has lasted long enough for the job to be told.
    noted: Option<Waiting<'a>>,
    /// Once the deadline has passed, the time until which the hub may explain that.
    verdict_due: Option<Duration>,
}

impl<'a> Wait<'a> {
    fn new(channel: &'a Channel, what: &'static str, timeout: Option<Duration>) -> Self {
        Self {
            channel,
            what,
            timeout: timeout.unwrap_or(channel.timeout()),
            pace: Pace::default(),
            noted: None,
            verdict_due: None,
        }
    }

    /// Polls once, and gives the value or the time to sleep.
    #[inline]
    fn step<T, E: From<Error>>(
        &mut self,
        poll: impl FnOnce() -> Result<Option<T>, E>,
    ) -> Result<ControlFlow<T, Duration>, E> {
        self.channel.check()?;
        if self.verdict_due.is_none() {
            let outcome = poll();
            // A release makes a stream finish, with wrong results.
            self.channel.check()?;
            if let Some(value) = outcome? {
                return Ok(Break(value));
            }
        }
        Ok(Continue(self.pause()?))
    }

    fn pause(&mut self) -> Result<Duration, Error> {
        let (member, state) = (self.channel.member(), &*self.channel.state);
        let (waited, pause) = self.pace.next();
        if !pause.is_zero() && self.noted.is_none() {
            self.noted = Some(member.waiting(self.what));
            if self.is_long() {
                state.report_patience(|waits| waits.push(self.timeout));
            }
        }
        if waited >= SUSPICIOUS && state.expects_signals.load(Relaxed) {
            member.warn_of_departed(state, self.what);
        }
        if waited >= self.timeout {
            let inquire = || waited + member.inquire(state, self.what, self.timeout);
            if waited >= *self.verdict_due.get_or_insert_with(inquire) {
                member.expire(state, self.what, self.timeout);
                return Err(self.channel.error());
            }
        }
        Ok(pause)
    }

    /// Whether the hub, which finds stalls by itself, would give up first.
    fn is_long(&self) -> bool {
        self.timeout > self.channel.timeout()
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        if self.noted.is_some() && self.is_long() {
            self.channel.state.report_patience(|waits| {
                let own = waits.iter().position(|&it| it == self.timeout);
                own.into_iter().for_each(|at| _ = waits.swap_remove(at));
            });
        }
    }
}

impl Channel {
    /// Calls `poll` until it gives a value. Ends early when the channel fails; at the deadline it
    /// fails the channel, with a report of who is behind.
    pub fn wait<T, E: From<Error>>(
        &self,
        what: &'static str,
        timeout: Option<Duration>,
        mut poll: impl FnMut() -> Result<Option<T>, E>,
    ) -> Result<T, E> {
        let mut wait = Wait::new(self, what, timeout);
        loop {
            match wait.step(&mut poll)? {
                Break(value) => return Ok(value),
                Continue(Duration::ZERO) => {}
                Continue(pause) => wait.pace.rest(pause),
            }
        }
    }

    /// As [`wait`](Self::wait), for a task.
    pub async fn wait_async<T, E: From<Error>>(
        &self,
        what: &'static str,
        mut poll: impl FnMut() -> Result<Option<T>, E>,
    ) -> Result<T, E> {
        let mut wait = Wait::new(self, what, None);
        loop {
            let pause = match wait.step(&mut poll)? {
                Break(value) => return Ok(value),
                Continue(pause) => pause,
            };
            sleep(pause).await;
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
