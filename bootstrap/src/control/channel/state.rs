//! The state of one channel on one rank.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64},
    },
    thread::Thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use serde_bytes::ByteBuf;

use super::{Gate, blocking::BlockingCalls, counts::Counts, series::AllSeries};
use crate::{
    control::{
        Failure, Waiter,
        failure::Cause,
        message::{ChannelId, Departure, JOB_CHANNEL, Progress, TooLarge, Update, VALUE_LIMIT},
    },
    operation::Operation,
    process::Ending,
};

pub(crate) type Teardown = Box<dyn FnOnce() -> Ending + Send>;

#[derive(Default)]
pub(crate) struct ChannelState {
    pub id: ChannelId,
    pub kind: &'static str,
    /// The job's rank for each rank of the channel.
    pub members: Vec<usize>,
    /// This rank, as `members` has it.
    pub own_rank: usize,
    /// Whether the hub hears of this channel.
    pub attached: bool,
    /// Whether its calls are compared across the members.
    pub compares: bool,
    pub family: Arc<Family>,
    /// Its deadline, if that is not the job's.
    pub timeout: OnceLock<Duration>,
    /// Set once, under the lock.
    pub failure: OnceLock<Failure>,
    /// Signals a finished exchange or a failure.
    pub changed: Condvar,
    /// Counts the starts and the ends of launches, so it is odd during one.
    pub launches: AtomicU64,
    /// Whether a wait may be for a signal whose sender is unknown.
    pub expects_signals: AtomicBool,
    locked: Mutex<Locked>,
}

/// What the hub has heard.
#[derive(Default)]
pub(crate) struct Reported {
    pub open: bool,
    pub progress: Progress,
    pub overdue: bool,
    pub failure: bool,
    pub closed: bool,
}

/// The part of a [`ChannelState`] that its lock guards.
#[derive(Default)]
pub(crate) struct Locked {
    pub counts: Counts,
    pub series: AllSeries,
    pub blocking: BlockingCalls,
    /// What the hub has yet to get for exchanges and for comparing.
    pub contributions: Vec<Update>,
    /// The exchanges that are awaited, by number, each with its result once that has come.
    pub results: BTreeMap<u64, Option<Result<Vec<ByteBuf>, TooLarge>>>,
    /// The deadlines of the waits in progress that allow more time than the channel does.
    pub long_waits: Vec<Duration>,
    /// What messages call the channel.
    pub name: String,
    /// Present if operations on the channel run on a GPU.
    pub gpu: Option<GpuWork>,
    /// This rank has issued an operation that a departed member never matched.
    pub has_lost_work: bool,
    /// A member that exited with the channel open, and the time since.
    pub undrained: Option<(usize, Duration)>,
    /// The user has been warned of a long wait for a signal.
    pub has_warned: bool,
    /// The grace after a failure has run out.
    pub is_stuck: bool,
    /// A wait that has reached its deadline.
    pub overdue: Option<(&'static str, Duration)>,
    pub closing: Closing,
    /// What to send the hub besides.
    pub outbox: Vec<Update>,
    pub reported: Reported,
}

/// Channels that fail together, such as the teams of one world.
#[derive(Default)]
pub(crate) struct Family {
    /// Whether a call on one of them has given the program the error.
    pub is_told: AtomicBool,
    pub gate: Gate,
}

/// What the control loop knows of a channel's work on the GPU.
pub(crate) struct GpuWork {
    /// The thread that watches the GPU.
    pub monitor: Thread,
    /// Whether any thread that has used a GPU is still running. One that calls `exit` is not.
    pub has_callers: fn() -> bool,
    /// If the channel has failed, the time for which that may have held work of which the program
    /// has not been told. `None` once the monitor has found that it does not.
    pub untold_for: Option<Duration>,
    /// Whether held work only waits for the other ranks to agree to its release.
    pub awaits_release: bool,
}

/// How far this rank has come in leaving the channel.
#[derive(Default)]
pub(crate) struct Closing {
    pub departure: Option<Departure>,
    pub was_heard: bool,
    /// The channel has been dropped, so a failure concerns nobody here.
    pub is_dropped: bool,
    /// What is left to do when the process exits.
    pub teardown: Option<Teardown>,
}

impl ChannelState {
    pub fn new(
        id: ChannelId,
        kind: &'static str,
        name: String,
        members: Vec<usize>,
        own_rank: usize,
        attached: bool,
    ) -> Self {
        let locked = Locked {
            counts: Counts::new(kind, own_rank),
            name,
            ..Locked::default()
        };
        Self {
            id,
            kind,
            members,
            own_rank,
            attached,
            locked: Mutex::new(locked),
            ..Self::default()
        }
    }

    /// The channel of the job's own collectives.
    pub fn of_job(rank: usize, size: usize) -> Self {
        let everyone = (0..size).collect();
        Self::new(JOB_CHANNEL, "job", "job".into(), everyone, rank, true)
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Locked> {
        self.locked.lock()
    }

    /// The deadline of a wait that sets none.
    pub fn timeout_or(&self, of_job: Duration) -> Duration {
        self.timeout.get().copied().unwrap_or(of_job)
    }

    /// Tells the hub for how long this rank lets another stay behind, after `change` to its waits.
    pub fn report_patience(&self, change: impl FnOnce(&mut Vec<Duration>)) {
        let mut locked = self.lock();
        change(&mut locked.long_waits);
        if self.attached {
            let longest = locked.long_waits.iter().chain(self.timeout.get()).max();
            let update = Update::Patience(longest.copied());
            locked.outbox.push(update);
        }
    }

    /// The failure, with this rank's wait on this channel as the first step of its chain.
    pub fn failure_as_seen_here(&self) -> Option<Failure> {
        let failure = self.failure.get()?;
        // A timeout or a mismatch that began here reads the same on every member.
        let is_plain = failure.chain.is_empty() && !matches!(failure.cause, Cause::Rank { .. });
        Some(if is_plain || self.id == JOB_CHANNEL {
            failure.clone()
        } else {
            self.passed_on(failure)
        })
    }

    /// `failure` for the channels that this rank's wait on this one holds up.
    pub fn passed_on(&self, failure: &Failure) -> Failure {
        let (rank, channel) = (self.own_rank, self.lock().name.clone());
        failure.seen_by(Waiter { rank, channel }, &self.members)
    }

    /// Whether a failure may hold GPU work of which the program has not been told.
    pub fn is_untold(&self) -> bool {
        let is_unseen = |gpu: &GpuWork| gpu.untold_for.is_some();
        self.failure.get().is_some() && self.lock().gpu.as_ref().is_some_and(is_unseen)
    }

    /// Whether it has failed, or has been dropped and no longer can.
    pub fn is_over(&self) -> bool {
        self.failure.get().is_some() || self.lock().closing.is_dropped
    }

    /// Numbers a collective that goes through the hub.
    pub fn contribute(&self, operation: Operation, value: &[u8]) -> Result<u64, Box<Failure>> {
        let value = TooLarge::check(value.len(), VALUE_LIMIT).map(|()| ByteBuf::from(value));
        let mut locked = self.lock();
        let number = locked.counts.collective(operation)?;
        if self.compares {
            locked.series.collectives.add(&operation);
        }
        if self.members.len() == 1 {
            locked
                .results
                .insert(number, Some(value.map(|value| vec![value])));
        } else {
            locked.results.insert(number, None);
            let call = operation.into();
            locked.contributions.push(Update::Contribute {
                number,
                call,
                value,
            });
        }
        Ok(number)
    }

    /// Notes that a member has left. Fails if this rank has issued what it never matched.
    pub fn depart(&self, rank: usize, departure: Departure) -> Result<(), Box<Failure>> {
        let mut locked = self.lock();
        if !departure.drained {
            locked.undrained.get_or_insert((rank, Duration::ZERO));
        }
        let departed = locked.counts.depart(rank, departure);
        // After a failure a rank that is gone counts as having matched nothing.
        locked.has_lost_work |= departed.is_err() && self.failure.get().is_none();
        departed
    }
}
