//! The state of one channel on one rank.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64},
    },
    time::Duration,
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use serde_bytes::ByteBuf;

use super::{blocking::BlockingCalls, counts::Counts};
use crate::{
    Error,
    control::{
        Failure,
        message::{Call, ChannelId, Departure, Progress, TooLarge, Update, VALUE_LIMIT},
    },
    operation::Operation,
    process::Ending,
};

pub(crate) type Callback = Arc<dyn Fn(&Error) + Send + Sync>;
pub(crate) type Teardown = Box<dyn FnOnce() -> Ending + Send>;

pub(crate) struct ChannelState {
    pub id: ChannelId,
    pub kind: &'static str,
    /// The job's rank for each rank of the channel.
    pub members: Vec<usize>,
    /// This rank, as `members` has it.
    pub own_rank: usize,
    /// Whether the hub hears of this channel.
    pub attached: bool,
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

/// What the current hub has heard.
#[derive(Default)]
pub(crate) struct Reported {
    pub open: bool,
    pub exchanges: u64,
    pub progress: Progress,
    pub overdue: bool,
    pub failure: bool,
    pub closed: bool,
}

/// The part of a [`ChannelState`] that its lock guards.
pub(crate) struct Locked {
    pub counts: Counts,
    pub blocking: BlockingCalls,
    pub exchanges: BTreeMap<u64, Exchange>,
    pub callbacks: Vec<Callback>,
    /// A member that exited with the channel open, and the time since.
    pub undrained: Option<(usize, Duration)>,
    /// The user has been warned of a long wait for a signal.
    pub has_warned: bool,
    /// A wait that has reached its deadline.
    pub overdue: Option<(&'static str, Duration)>,
    pub closing: Closing,
    /// What to send the hub besides, and need not be repeated to its successor.
    pub outbox: Vec<Update>,
    pub reported: Reported,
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

pub(crate) struct Exchange {
    pub call: Call,
    pub value: Result<ByteBuf, TooLarge>,
    pub result: Option<Result<Vec<ByteBuf>, TooLarge>>,
}

impl ChannelState {
    pub fn new(
        id: ChannelId,
        kind: &'static str,
        members: Vec<usize>,
        own_rank: usize,
        attached: bool,
    ) -> Self {
        let locked = Locked {
            counts: Counts::new(kind, &members, own_rank),
            blocking: BlockingCalls::default(),
            exchanges: BTreeMap::new(),
            callbacks: Vec::new(),
            undrained: None,
            has_warned: false,
            overdue: None,
            closing: Closing::default(),
            outbox: Vec::new(),
            reported: Reported::default(),
        };
        Self {
            id,
            kind,
            members,
            own_rank,
            attached,
            failure: OnceLock::new(),
            changed: Condvar::new(),
            launches: AtomicU64::new(0),
            expects_signals: AtomicBool::new(false),
            locked: Mutex::new(locked),
        }
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Locked> {
        self.locked.lock()
    }

    /// Numbers a collective that goes through the hub.
    pub fn contribute(&self, operation: Operation, value: &[u8]) -> Result<u64, Failure> {
        let value = match value.len() {
            ..=VALUE_LIMIT => Ok(ByteBuf::from(value)),
            bytes => Err(TooLarge {
                bytes,
                limit: VALUE_LIMIT,
            }),
        };
        let mut locked = self.lock();
        let number = locked.counts.collective(operation)?;
        let result = (self.members.len() == 1).then(|| value.clone().map(|value| vec![value]));
        let call = operation.into();
        locked.exchanges.insert(
            number,
            Exchange {
                call,
                value,
                result,
            },
        );
        Ok(number)
    }

    /// Notes that a member has left. Fails if this rank has issued what it never matched.
    pub fn depart(&self, rank: usize, departure: Departure) -> Result<(), Failure> {
        let mut locked = self.lock();
        if !departure.drained {
            locked.undrained.get_or_insert((rank, Duration::ZERO));
        }
        locked.counts.depart(rank, departure)
    }
}
