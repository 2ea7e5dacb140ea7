//! One rank's state in the control plane, shared by the user's threads and the driver.

use std::{
    collections::{BTreeSet, HashMap},
    mem,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use super::{
    ChannelId, Failure, JOB_CHANNEL, Ledger,
    ledger::{Callback, Told},
    message::{Departure, Progress, ToHub, ToMember, Update},
};
use crate::{
    Error,
    process::{self, lock},
};

/// How long the rank at fault stays, so that the others can report it before a launcher sees its
/// exit and ends them.
const CULPRIT_LINGER: Duration = Duration::from_secs(1);

pub(crate) struct Member {
    pub rank: usize,
    pub size: usize,
    pub timeout: Duration,
    pub(super) waker: mio::Waker,
    pub(super) changed: Condvar,
    state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub channels: Vec<Arc<Ledger>>,
    /// News of channels that other members opened sooner than this rank.
    early: HashMap<ChannelId, Vec<ToMember>>,
    pub gone: BTreeSet<usize>,
    /// The hub's rank.
    pub hub: usize,
    /// What has failed the whole job.
    failure: Option<Failure>,
    /// The failure to which this rank may be reacting, should it give up.
    pub cause: Option<Failure>,
    /// The time since the last failed channel was dropped.
    pub recovered_for: Duration,
    /// The ranks that were blamed since all last agreed on something.
    suspects: BTreeSet<usize>,
    /// The waits that this rank's threads are in, the longest first.
    pub waits: Vec<&'static str>,
    /// The port offered in a pending call of `survivors`.
    pub regrouping: Option<u16>,
    pub regrouped: Option<(Vec<usize>, u16)>,
    pub excluded: BTreeSet<usize>,
    /// The time since this rank began to leave.
    pub leaving: Option<Duration>,
    /// The driver has ended.
    pub finished: bool,
    told: ToldOfJob,
}

/// What the current hub has heard.
#[derive(Default)]
struct ToldOfJob {
    failure: bool,
    regrouping: bool,
    goodbye: bool,
}

impl Member {
    pub(super) fn new(rank: usize, size: usize, timeout: Duration, waker: mio::Waker) -> Self {
        Self {
            rank,
            size,
            timeout,
            waker,
            changed: Condvar::new(),
            state: Mutex::default(),
        }
    }

    /// To be locked before a ledger's book, never after.
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub(super) fn channels(&self) -> Vec<Arc<Ledger>> {
        self.state().channels.clone()
    }

    /// Makes the driver look for news.
    pub fn wake(&self) {
        // Should it fail, the next tick does the same.
        let _ = self.waker.wake();
    }

    pub fn open(&self, ledger: Ledger) -> Arc<Ledger> {
        let mut state = self.state();
        if let Some(failure) = &state.failure {
            ledger.failure.get_or_init(|| failure.clone());
        }
        let mut early = state.early.remove(&ledger.id).unwrap_or_default();
        // Departures are entered before the driver can see the channel, or it would write off a
        // rank whose goodbye has just come. They cannot fail it, since nothing is issued yet.
        early.retain(|message| match message {
            ToMember::Left {
                rank, departure, ..
            } => ledger.depart(*rank, departure.clone()).is_err(),
            _ => true,
        });
        let ledger = Arc::new(ledger);
        state.channels.push(Arc::clone(&ledger));
        let gone = state.gone.clone();
        drop(state);
        early.into_iter().for_each(|message| self.receive(message));
        gone.into_iter()
            .for_each(|rank| self.write_off(&ledger, rank));
        ledger
    }

    /// Notes that a rank has said goodbye or is lost.
    pub(super) fn mark_gone(&self, rank: usize) {
        self.state().gone.insert(rank);
        self.channels()
            .iter()
            .for_each(|ledger| self.write_off(ledger, rank));
    }

    /// A rank that is gone without having left a channel never opened it. After closing, though,
    /// this rank no longer hears who leaves.
    fn write_off(&self, ledger: &Ledger, rank: usize) {
        let book = ledger.book();
        let unheard =
            ledger.attached && book.closed.is_none() && !book.departed.contains_key(&rank);
        drop(book);
        if unheard && ledger.members.contains(&rank) {
            let departure = Departure {
                progress: Progress::default(),
                drained: true,
                cause: None,
            };
            self.record_departure(ledger, rank, departure);
        }
    }

    fn record_departure(&self, ledger: &Ledger, rank: usize, departure: Departure) {
        if let Err(failure) = ledger.depart(rank, departure) {
            self.settle(ledger, &failure, true);
        }
    }

    /// The ranks have agreed on a new channel, so they have got over any earlier failure.
    pub fn forget_cause(&self) {
        let mut state = self.state();
        if state.failure.is_none() {
            state.cause = None;
            state.suspects.clear();
        }
    }

    /// Announces that this rank issues nothing more on a channel.
    pub fn close(&self, ledger: &Ledger, drained: bool) {
        let cause = self.state().cause.clone();
        let mut book = ledger.book();
        let progress = ledger.progress(&book);
        book.closed.get_or_insert(Departure {
            progress,
            drained,
            cause,
        });
        self.wake();
    }

    /// Stops listening to a closed channel. It is kept until the hub has heard of the closing.
    pub fn forget(&self, ledger: &Ledger) {
        let mut book = ledger.book();
        book.forgotten = true;
        let callbacks = mem::take(&mut book.callbacks);
        drop(book);
        // These may free GPU memory, which an exit waits for as long as the teardown is there.
        drop(callbacks);
        let teardown = ledger.book().teardown.take();
        drop(teardown);
        self.prune();
    }

    fn prune(&self) {
        self.state().channels.retain(|ledger| {
            let book = ledger.book();
            let is_unheard = ledger.attached && !book.close_was_heard;
            !book.forgotten || is_unheard || book.teardown.is_some()
        });
    }

    /// Fails one channel, unless it has failed before, and gives the error that it now has.
    #[cold]
    pub fn fail_channel(&self, ledger: &Ledger, failure: Failure) -> Error {
        self.settle(ledger, &failure, true);
        self.wake();
        ledger.failure.get().cloned().unwrap_or(failure).into()
    }

    /// Fails every channel, on all ranks.
    pub(super) fn fail_job(&self, failure: Failure) {
        let failure = self.state().failure.get_or_insert(failure).clone();
        for ledger in self.channels() {
            ledger.book().told.failure = true;
            self.settle(&ledger, &failure, true);
        }
        self.changed.notify_all();
        self.wake();
    }

    /// Fails the job because this rank cannot go on. If it is only reacting to an earlier
    /// failure, as with an `unwrap`, the others hear of that one.
    pub fn give_up(&self, failure: Failure) {
        let cause = self.state().cause.clone();
        self.fail_job(cause.unwrap_or(failure));
    }

    pub(super) fn settle(&self, ledger: &Ledger, failure: &Failure, announce: bool) {
        let error = Error::from(failure.clone());
        let mut state = self.state();
        let mut book = ledger.book();
        if book.forgotten || ledger.failure.get().is_some() {
            return;
        }
        let first = state.cause.is_none();
        state.cause.get_or_insert_with(|| failure.clone());
        state.recovered_for = Duration::ZERO;
        state.suspects.extend(failure.suspects());
        let witnesses = ledger.members.iter().filter(|&&rank| {
            Some(rank) != failure.culprit()
                && !state.gone.contains(&rank)
                && !book.departed.contains_key(&rank)
        });
        let speaker = ledger.attached && witnesses.min() == Some(&self.rank);
        ledger.failure.get_or_init(|| failure.clone());
        let callbacks = mem::take(&mut book.callbacks);
        drop((book, state));

        if first && announce {
            // A launcher may end this process before the user's code has seen the error.
            if speaker && !tracing::enabled!(tracing::Level::ERROR) {
                process::tell_user(self.rank, &error);
            }
            tracing::error!(
                rank = self.rank,
                channel = ledger.kind,
                culprit = error.culprit(),
                "{error}"
            );
        }
        ledger.changed.notify_all();
        callbacks
            .into_iter()
            .for_each(|callback| run_callback(callback, error.clone()));
    }

    pub fn on_failure(&self, ledger: &Ledger, callback: Callback) {
        let mut book = ledger.book();
        match ledger.failure.get() {
            Some(failure) => run_callback(callback, failure.clone().into()),
            None => book.callbacks.push(callback),
        }
    }

    /// Offers `port` for a new job of the survivors.
    pub(super) fn ask_to_regroup(&self, port: u16) {
        let mut state = self.state();
        (state.regrouping, state.regrouped, state.told.regrouping) = (Some(port), None, false);
        self.wake();
    }

    /// Closes all channels, says goodbye, and waits for at most `patience` until that is heard.
    pub(super) fn leave(&self, patience: Duration) {
        for ledger in self.channels() {
            self.close(&ledger, ledger.id == JOB_CHANNEL);
            ledger.book().forgotten = true;
        }
        let mut state = self.state();
        state.leaving.get_or_insert(Duration::ZERO);
        self.wake();
        let wait = self
            .changed
            .wait_timeout_while(state, patience, |state| !state.finished);
        drop(wait.unwrap_or_else(PoisonError::into_inner));
    }

    /// Everything that the hub has not heard yet.
    pub(super) fn report(&self, with_progress: bool) -> Vec<ToHub> {
        let mut out = Vec::new();
        let state = &mut *self.state();
        if let Some(failure) = &state.failure
            && !mem::replace(&mut state.told.failure, true)
        {
            out.push(ToHub::Fail(failure.clone()));
        }
        for ledger in state.channels.iter().filter(|ledger| ledger.attached) {
            ledger.report(self.size, with_progress, &mut out);
        }
        if let Some(port) = state.regrouping
            && !mem::replace(&mut state.told.regrouping, true)
        {
            let suspects = state.suspects.iter().copied().collect();
            let excluded = state.excluded.iter().copied().collect();
            out.push(ToHub::Regroup {
                port,
                suspects,
                excluded,
            });
        }
        let at_fault = state.cause.as_ref().and_then(Failure::culprit) == Some(self.rank);
        let lingers = at_fault && state.gone.len() + 1 < self.size;
        if state
            .leaving
            .is_some_and(|time| !lingers || time >= CULPRIT_LINGER)
            && !mem::replace(&mut state.told.goodbye, true)
        {
            out.push(ToHub::Goodbye);
        }
        out
    }

    /// Turns to a new hub, which has heard nothing yet.
    pub(super) fn follow(&self, hub: usize) {
        let mut state = self.state();
        (state.hub, state.told) = (hub, ToldOfJob::default());
        for ledger in &state.channels {
            ledger.book().told = Told::default();
        }
    }

    pub(super) fn receive(&self, message: ToMember) {
        let mut state = self.state();
        let id = message.channel();
        let ledger = state
            .channels
            .iter()
            .find(|ledger| ledger.attached && Some(ledger.id) == id)
            .cloned();
        if let (Some(id), None) = (id, &ledger) {
            return state.early.entry(id).or_default().push(message);
        }
        drop(state);
        match (message, ledger) {
            (ToMember::Gathered { number, values, .. }, Some(ledger)) => {
                let complete = values
                    .as_ref()
                    .map_or(true, |all| all.len() == ledger.members.len());
                if let Some(exchange) = ledger
                    .book()
                    .exchanges
                    .get_mut(&number)
                    .filter(|_| complete)
                {
                    exchange.result = Some(values);
                }
                ledger.changed.notify_all();
            }
            (ToMember::Inquire(_), Some(ledger)) => {
                let waits_in = self.state().waits.first().map(|&what| what.into());
                let mut book = ledger.book();
                let records = book.history();
                book.outbox.push(Update::History { records, waits_in });
            }
            (ToMember::Failed(_, failure), Some(ledger)) => {
                ledger.book().told.failure = true;
                self.settle(&ledger, &failure, true);
            }
            (ToMember::Failed(_, failure), None) => {
                self.state().told.failure = true;
                self.fail_job(failure);
            }
            (ToMember::Left { rank, .. }, Some(ledger)) if rank == self.rank => {
                ledger.book().close_was_heard = true;
                self.prune();
            }
            (
                ToMember::Left {
                    rank, departure, ..
                },
                Some(ledger),
            ) => self.record_departure(&ledger, rank, departure),
            (ToMember::Regrouped { ranks, port }, _) => {
                let mut state = self.state();
                state
                    .excluded
                    .extend((0..self.size).filter(|rank| ranks.binary_search(rank).is_err()));
                (state.regrouping, state.regrouped) = (None, Some((ranks, port)));
                self.changed.notify_all();
            }
            (ToMember::Gone(rank), _) => self.mark_gone(rank),
            _ => {}
        }
    }
}

/// Callbacks may block, so each gets a thread.
fn run_callback(callback: Callback, error: Error) {
    let spawned = thread::Builder::new()
        .name("gpucomm-abort".into())
        .spawn(move || callback(&error));
    if let Err(error) = spawned {
        tracing::error!("cannot start the thread that aborts a failed communicator: {error}");
    }
}
