//! One rank's record of one channel, shared by the user's threads and the driver.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc, Condvar, Mutex, MutexGuard, OnceLock,
        atomic::{AtomicBool, AtomicU64},
    },
    time::Duration,
};

use serde_bytes::ByteBuf;

use super::{
    Call, ChannelId, Failure,
    exit::Teardown,
    message::{Departure, Progress, Record, Step, ToHub, TooLarge, Traffic, Update, VALUE_LIMIT},
};
use crate::{
    Error,
    backend::{Direction, Operation},
    process::lock,
};

/// How many operations are remembered.
const HISTORY: usize = 8;

pub(crate) type Callback = Arc<dyn Fn(&Error) + Send + Sync>;

pub(crate) struct Ledger {
    pub id: ChannelId,
    pub kind: &'static str,
    /// The job's rank for each rank of the channel.
    pub members: Vec<usize>,
    /// This rank, as `members` has it.
    pub own_rank: usize,
    /// Whether the hub hears of this channel.
    pub attached: bool,
    /// Set once, with the book locked.
    pub failure: OnceLock<Failure>,
    /// Signals a finished exchange or a failure.
    pub changed: Condvar,
    /// Counts the starts and the ends of launches, so it is odd during one.
    pub launches: AtomicU64,
    /// Whether a wait may be for a signal whose sender is unknown.
    pub expects_signals: AtomicBool,
    book: Mutex<Book>,
}

#[derive(Default)]
pub(crate) struct Book {
    collectives: u64,
    /// By the peer's rank in the channel.
    traffic: Vec<Traffic>,
    history: VecDeque<(Step, Operation)>,
    /// The members that have left, by their rank in the job.
    pub(super) departed: BTreeMap<usize, Departure>,
    /// The fewest collectives that one of them issued, and its rank.
    ceiling: Option<(u64, usize)>,
    /// A member that exited with the channel open, and the time since.
    pub(super) undrained: Option<(usize, Duration)>,
    /// The user has been told of a long wait for a signal.
    pub(super) has_warned: bool,
    pub exchanges: BTreeMap<u64, Exchange>,
    pub guards: Vec<HeldGuard>,
    tickets: u64,
    /// The count of launches that the driver saw last, and its guard for one that was under way.
    launch: (u64, Option<u64>),
    pub callbacks: Vec<Callback>,
    /// What is left to do when the process exits.
    pub(super) teardown: Option<Teardown>,
    pub(super) overdue: Option<(&'static str, Duration)>,
    pub(super) closed: Option<Departure>,
    pub(super) close_was_heard: bool,
    /// The channel has been dropped, so a failure concerns nobody here.
    pub(super) forgotten: bool,
    /// What to tell the hub besides, and need not be repeated to its successor.
    pub(super) outbox: Vec<Update>,
    pub(super) told: Told,
}

/// What the current hub has heard.
#[derive(Default)]
pub(super) struct Told {
    open: bool,
    exchanges: u64,
    progress: Progress,
    overdue: bool,
    pub failure: bool,
    closed: bool,
}

pub(crate) struct Exchange {
    call: Call,
    value: Result<ByteBuf, TooLarge>,
    pub result: Option<Result<Vec<ByteBuf>, TooLarge>>,
}

/// A C call in progress that cannot be interrupted.
pub(crate) struct HeldGuard {
    ticket: u64,
    pub what: &'static str,
    pub held: Duration,
    pub held_since_failure: Duration,
}

impl Ledger {
    pub fn new(
        id: ChannelId,
        kind: &'static str,
        members: Vec<usize>,
        own_rank: usize,
        attached: bool,
    ) -> Self {
        let book = Book {
            traffic: vec![Traffic::default(); members.len()],
            history: VecDeque::with_capacity(HISTORY),
            guards: Vec::with_capacity(8),
            ..Book::default()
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
            book: Mutex::new(book),
        }
    }

    #[inline]
    pub fn book(&self) -> MutexGuard<'_, Book> {
        lock(&self.book)
    }

    /// Numbers a collective. Fails if a member has left without issuing it.
    #[inline(always)]
    pub fn issue(&self, book: &mut Book, operation: Operation) -> Result<u64, Failure> {
        book.collectives += 1;
        book.remember(Step::Collective(book.collectives), operation);
        match book.ceiling {
            Some((ceiling, rank)) if book.collectives > ceiling => Err(self.abandoned(book, rank)),
            _ => Ok(book.collectives),
        }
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
        let mut book = self.book();
        let number = self.issue(&mut book, operation)?;
        let result = (self.members.len() == 1).then(|| value.clone().map(|value| vec![value]));
        book.exchanges.insert(
            number,
            Exchange {
                call: operation.into(),
                value,
                result,
            },
        );
        Ok(number)
    }

    /// Counts a transfer with a rank of the channel, and has the hub compare it if `checked`.
    #[inline]
    pub fn transfer(
        &self,
        operation: Operation,
        index: usize,
        direction: Direction,
        checked: bool,
    ) -> Result<(), Failure> {
        let peer = self.members[index];
        let mut book = self.book();
        book.remember(Step::Transfer(direction, peer), operation);
        let traffic = &mut book.traffic[index];
        let counter = match direction {
            Direction::Send => &mut traffic.sent,
            Direction::Receive => &mut traffic.received,
        };
        *counter += 1;
        let (index, traffic) = (*counter, *traffic);
        if checked {
            book.outbox.push(Update::Transfer {
                peer,
                direction,
                index,
                call: operation.into(),
            });
        }
        self.check_peer(&book, peer, traffic)
    }

    /// Counts the `operation.count` signals that go to a rank of the channel, or are to come.
    pub fn signals(
        &self,
        operation: Operation,
        index: usize,
        direction: Direction,
    ) -> Result<(), Failure> {
        let peer = self.members[index];
        let mut book = self.book();
        book.remember(Step::Transfer(direction, peer), operation);
        let traffic = &mut book.traffic[index];
        *match direction {
            Direction::Send => &mut traffic.signalled,
            Direction::Receive => &mut traffic.awaited,
        } += operation.count as u64;
        self.check_peer(&book, peer, book.traffic[index])
    }

    /// Fails if `peer` has left without matching `traffic`.
    #[inline]
    fn check_peer(&self, book: &Book, peer: usize, traffic: Traffic) -> Result<(), Failure> {
        match book.departed.get(&peer) {
            Some(gone) if traffic.exceeds(gone.progress.with(self.own_rank)) => {
                Err(self.abandoned(book, peer))
            }
            _ => Ok(()),
        }
    }

    /// Notes that a member has left. Fails if this rank has issued what it never matched.
    pub(super) fn depart(&self, rank: usize, departure: Departure) -> Result<(), Failure> {
        let mut book = self.book();
        let issued = departure.progress.collectives;
        let index = self.members.iter().position(|&member| member == rank);
        let traffic = index.map(|index| book.traffic[index]).unwrap_or_default();
        let unmatched =
            book.collectives > issued || traffic.exceeds(departure.progress.with(self.own_rank));
        if book.ceiling.is_none_or(|(ceiling, _)| issued < ceiling) {
            book.ceiling = Some((issued, rank));
        }
        if !departure.drained {
            book.undrained.get_or_insert((rank, Duration::ZERO));
        }
        book.departed.insert(rank, departure);
        if unmatched {
            Err(self.abandoned(&book, rank))
        } else {
            Ok(())
        }
    }

    #[cold]
    fn abandoned(&self, book: &Book, rank: usize) -> Failure {
        let Departure {
            progress,
            drained,
            cause,
        } = &book.departed[&rank];
        if let Some(cause) = cause {
            return cause.clone();
        }
        let left = if *drained { "left early" } else { "exited" };
        let kind = self.kind;
        let missed = match progress.collectives + 1 {
            next if next > book.collectives => format!("a {kind} transfer or signal"),
            next => match book
                .history
                .iter()
                .find(|(step, _)| *step == Step::Collective(next))
            {
                Some((_, operation)) => format!("{kind} operation {next} ({})", operation.name),
                None => format!("{kind} operation {next}"),
            },
        };
        Failure::rank(rank, format!("{left}, without taking part in {missed}"))
    }

    pub(super) fn progress(&self, book: &Book) -> Progress {
        let transfers = self
            .members
            .iter()
            .copied()
            .zip(book.traffic.iter().copied());
        Progress {
            collectives: book.collectives,
            transfers: transfers
                .filter(|(_, traffic)| *traffic != Traffic::default())
                .collect(),
        }
    }

    /// Appends what the hub has not heard yet. Contributions precede the progress that counts
    /// them, or the hub would think that they were skipped.
    pub(super) fn report(&self, job_size: usize, with_progress: bool, out: &mut Vec<ToHub>) {
        use std::mem::replace;
        let book = &mut *self.book();
        if book.told.closed || book.close_was_heard {
            if let Some((what, after)) = book.overdue
                && !replace(&mut book.told.overdue, true)
            {
                out.push(ToHub::About(
                    self.id,
                    Update::Overdue {
                        what: what.into(),
                        after,
                    },
                ));
            }
            return;
        }
        if !replace(&mut book.told.open, true) {
            let everyone = self.members.iter().copied().eq(0..job_size);
            out.push(ToHub::Open {
                channel: self.id,
                kind: self.kind.into(),
                members: (!everyone).then(|| self.members.clone()),
                departed: book.departed.keys().copied().collect(),
            });
        }
        let mut tell = |update| out.push(ToHub::About(self.id, update));
        for (&number, exchange) in book.exchanges.range(book.told.exchanges + 1..) {
            if exchange.result.is_none() {
                let (call, value) = (exchange.call.clone(), exchange.value.clone());
                tell(Update::Contribute {
                    number,
                    call,
                    value,
                });
            }
            book.told.exchanges = number;
        }
        if with_progress || !book.outbox.is_empty() {
            let progress = self.progress(book);
            if progress != book.told.progress {
                tell(Update::Progress(progress.clone()));
                book.told.progress = progress;
            }
        }
        book.outbox.drain(..).for_each(&mut tell);
        if let Some(failure) = self.failure.get() {
            if !replace(&mut book.told.failure, true) {
                tell(Update::Fail(failure.clone()));
            }
        } else if let Some((what, after)) = book.overdue
            && !replace(&mut book.told.overdue, true)
        {
            tell(Update::Overdue {
                what: what.into(),
                after,
            });
        }
        if let Some(departure) = &book.closed {
            tell(Update::Leave(departure.clone()));
            book.told.closed = true;
        }
    }
}

impl Book {
    /// Starts the clocks of a call that cannot be interrupted. The ticket stops them.
    pub fn hold(&mut self, what: &'static str) -> u64 {
        self.tickets += 1;
        self.guards.push(HeldGuard {
            ticket: self.tickets,
            what,
            held: Duration::ZERO,
            held_since_failure: Duration::ZERO,
        });
        self.tickets
    }

    pub fn release(&mut self, ticket: u64) {
        self.guards.retain(|guard| guard.ticket != ticket);
    }

    /// Keeps a guard for the launch that `launches` shows to be under way.
    pub(super) fn follow(&mut self, launches: u64) {
        let (seen, ticket) = self.launch;
        if launches != seen {
            ticket.into_iter().for_each(|ticket| self.release(ticket));
            let what = self.history.back().map_or("a launch", |last| last.1.name);
            self.launch = (launches, (launches % 2 == 1).then(|| self.hold(what)));
        }
    }

    #[inline(always)]
    fn remember(&mut self, step: Step, operation: Operation) {
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        self.history.push_back((step, operation));
    }

    pub(super) fn history(&self) -> Vec<Record> {
        let records = self.history.iter();
        records
            .map(|&(step, operation)| Record {
                step,
                call: operation.into(),
            })
            .collect()
    }
}
