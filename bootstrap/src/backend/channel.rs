//! The control-plane side of one communicator, world or team.

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Error, Result,
    control::{ChannelState, Failure, Joined, Member, Session, Update},
    environment::LONGEST_TIMEOUT,
    fingerprint::fingerprint,
    operation::{Direction, Operation},
    process,
};

/// Plain data that ranks can [exchange](Channel::exchange).
pub trait Value: Serialize + DeserializeOwned {}

impl<T: Serialize + DeserializeOwned> Value for T {}

/// Numbers the operations of a set of ranks, and tells each when another has failed.
///
/// Exchanges and [`begin`](Self::begin) share one sequence, so all members must make them in the
/// same order. A mismatch, a timeout or [`fail`](Self::fail) ends this channel for good and leaves
/// the job's others alone; the death or the panic of a rank ends them all.
///
/// Dropping it announces how much this rank has issued, so drain the streams first.
pub struct Channel {
    pub(super) state: Arc<ChannelState>,
    session: Arc<Session>,
    rank: usize,
    checked: bool,
    /// How many channels were opened before among each set of members.
    children: Mutex<HashMap<u64, u64>>,
}

impl Channel {
    pub(crate) fn new(session: Arc<Session>, state: Arc<ChannelState>, rank: usize) -> Self {
        Self {
            checked: session.checked,
            state,
            session,
            rank,
            children: Mutex::default(),
        }
    }

    /// Opens a channel among all members. Collective.
    pub(crate) fn duplicate(&self, kind: &'static str) -> Result<Self> {
        self.exchange(kind, &())?;
        self.member().forget_cause();
        tracing::debug!(rank = self.rank, kind, "opened a channel");
        Ok(self.child(kind, self.state.members.clone(), self.rank))
    }

    /// Opens a channel among `members`, which are ranks of this channel in their new order, or
    /// none for an empty list. It does not communicate, and works on a failed channel too. Each of
    /// the members must make the same call; other ranks need not call it.
    pub fn split(&self, members: &[usize]) -> Result<Option<Self>> {
        process::refuse_fork()?;
        let ranks = members
            .iter()
            .map(|&rank| self.job_rank(rank))
            .collect::<Result<Vec<_>>>()?;
        let distinct = BTreeSet::from_iter(members).len() == members.len();
        match members.iter().position(|&rank| rank == self.rank) {
            Some(rank) if distinct => Ok(Some(self.child(self.state.kind, ranks, rank))),
            None if members.is_empty() => Ok(None),
            _ => {
                let problem = format!(
                    "{members:?} must hold rank {}, and no rank twice",
                    self.rank
                );
                Err(Error::setting("split", problem))
            }
        }
    }

    /// A channel without a control plane, for callers who pass the unique id themselves. It has
    /// only fork checks and deadlines.
    pub fn detached(rank: usize, size: usize, timeout: Duration) -> Result<Self> {
        process::watch_forks()?;
        crate::launch::check_size("size", size)?;
        if rank >= size {
            return Err(Error::NoSuchRank { rank, size });
        }
        let (session, _) =
            Session::start(Joined::single_rank(false)?, 0, timeout.min(LONGEST_TIMEOUT))?;
        let channel = ChannelState::new(1, "detached", (0..size).collect(), rank, false);
        let channel = session.member.open(channel);
        Ok(Self::new(session, channel, rank))
    }

    /// Every member derives the same id alone.
    fn child(&self, kind: &'static str, members: Vec<usize>, rank: usize) -> Self {
        let part = fingerprint(members.iter().map(|&rank| rank as u64));
        let nth = *self
            .children
            .lock()
            .entry(part)
            .and_modify(|count| *count += 1)
            .or_default();
        let id = fingerprint([self.state.id, part, nth].into_iter());
        let channel =
            ChannelState::new(id, kind, members, self.state.own_rank, self.state.attached);
        Self::new(Arc::clone(&self.session), self.member().open(channel), rank)
    }

    /// This rank's number in the channel.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.state.members.len()
    }

    /// A member's rank in the job, which is what messages call it.
    #[inline]
    pub fn job_rank(&self, rank: usize) -> Result<usize> {
        match self.state.members.get(rank) {
            Some(&rank) => Ok(rank),
            None => Err(Error::NoSuchRank {
                rank,
                size: self.size(),
            }),
        }
    }

    /// The deadline of a wait that sets none.
    pub fn timeout(&self) -> Duration {
        self.member().timeout
    }

    /// Whether operations are compared across members.
    #[inline]
    pub fn is_checked(&self) -> bool {
        self.checked
    }

    /// Whether the channel has no control plane.
    pub fn is_detached(&self) -> bool {
        !self.state.attached
    }

    /// Fails after a fork or a failure.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.is_healthy() {
            Ok(())
        } else {
            self.explain()
        }
    }

    /// Whether [`check`](Self::check) succeeds.
    #[inline]
    pub fn is_healthy(&self) -> bool {
        !process::forked() && self.state.failure.get().is_none()
    }

    #[cold]
    fn explain(&self) -> Result<()> {
        process::refuse_fork()?;
        let failure = self.state.failure.get();
        failure.map_or(Ok(()), |failure| Err(failure.clone().into()))
    }

    /// Records a collective that is about to be issued. In checked mode it waits for all members
    /// and compares; otherwise it neither allocates nor makes a system call.
    #[inline(always)]
    pub fn begin(&self, operation: Operation) -> Result<()> {
        if self.checked && self.size() > 1 {
            return self.gather(operation, &[]).map(drop);
        }
        self.check()?;
        let issued = self.state.lock().counts.collective(operation);
        issued.map(drop).map_err(|failure| self.abandon(failure))
    }

    /// Records a send or a receive that is about to be issued. It never blocks: in checked mode a
    /// different count or type at the peer fails the channel a moment later.
    #[inline]
    pub fn begin_transfer(
        &self,
        operation: Operation,
        peer: usize,
        direction: Direction,
    ) -> Result<()> {
        self.check()?;
        self.job_rank(peer)?;
        let mut locked = self.state.lock();
        let index = locked
            .counts
            .transfer(operation, peer, direction, |traffic| {
                let counter = match direction {
                    Direction::Send => &mut traffic.sent,
                    Direction::Receive => &mut traffic.received,
                };
                *counter += 1;
                *counter
            });
        if let Ok(index) = index
            && self.checked
            && self.size() > 1
        {
            let (peer, call) = (self.state.members[peer], operation.into());
            locked.outbox.push(Update::Transfer {
                peer,
                direction,
                index,
                call,
            });
            self.member().wake();
        }
        drop(locked);
        index.map(drop).map_err(|failure| self.abandon(failure))
    }

    /// Records that `operation.count` one-sided signals are about to be sent or waited for. It
    /// fails if the peer has left without sending them.
    pub fn begin_signals(
        &self,
        operation: Operation,
        peer: usize,
        direction: Direction,
    ) -> Result<()> {
        self.check()?;
        self.job_rank(peer)?;
        let issued = self
            .state
            .lock()
            .counts
            .transfer(operation, peer, direction, |traffic| match direction {
                Direction::Send => traffic.signalled += operation.count as u64,
                Direction::Receive => traffic.awaited += operation.count as u64,
            });
        issued.map_err(|failure| self.abandon(failure))
    }

    /// Gives every member the values of all, in rank order. Collective and blocking.
    pub fn exchange<T: Value>(&self, label: &'static str, value: &T) -> Result<Vec<T>> {
        let bytes = postcard::to_stdvec(value).expect("values are plain data");
        let all = self.gather(Operation::named(label), &bytes)?;
        let decode = |(bytes, &rank): (&Vec<u8>, _)| {
            let malformed = |_| Failure::rank(rank, format!("is out of step in {label}"));
            Ok(postcard::from_bytes(bytes).map_err(malformed)?)
        };
        all.iter().zip(&self.state.members).map(decode).collect()
    }

    /// Whether every member votes yes. Collective and blocking.
    pub fn all_agree(&self, label: &'static str, vote: bool) -> Result<bool> {
        Ok(!self.exchange(label, &vote)?.contains(&false))
    }

    pub(crate) fn gather(&self, operation: Operation, value: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.check()?;
        if self.is_detached() && self.size() > 1 {
            return Err(Error::Detached {
                what: operation.name,
            });
        }
        let channel = &*self.state;
        let number = channel
            .contribute(operation, value)
            .map_err(|failure| self.abandon(failure))?;
        self.member().wake();
        let _waiting = self.member().waiting(operation.name);
        let mut locked = channel.lock();
        channel.changed.wait_while_for(
            &mut locked,
            |locked| locked.exchanges[&number].result.is_none() && channel.failure.get().is_none(),
            self.timeout(),
        );
        // A result counts even if a failure has followed it. Without one, the contribution stays,
        // or a new hub would think that this rank had skipped the exchange.
        let result = locked
            .exchanges
            .get_mut(&number)
            .and_then(|exchange| exchange.result.take());
        if result.is_some() {
            locked.exchanges.remove(&number);
        }
        drop(locked);
        match result {
            Some(Ok(values)) => Ok(values.into_iter().map(|value| value.into_vec()).collect()),
            Some(Err(excess)) => Err(Error::TooLarge {
                bytes: excess.bytes,
                limit: excess.limit,
            }),
            None => Err(self
                .member()
                .expire(channel, operation.name, self.timeout())),
        }
    }

    /// Tells every member that this rank has failed: "rank N failed: `reason`".
    pub fn fail(&self, reason: &str) {
        if !process::forked() {
            self.abandon(Failure::rank(
                self.state.own_rank,
                format!("failed: {reason}"),
            ));
        }
    }

    /// Announces the departure, as dropping does. Failures are still heard afterwards, so that a
    /// teardown which blocks on the peers can be waited for.
    pub fn leave(&self) {
        if process::forked() {
            return;
        }
        if std::thread::panicking() {
            self.member()
                .give_up(Failure::rank(self.state.own_rank, "panicked"));
        }
        self.member().close(&self.state, true);
    }

    /// Runs `callback` once when the channel fails, or now if it has, on a thread that may block.
    /// Dropping the channel drops a callback that has not started, and waits for none that has.
    pub fn on_failure(&self, callback: impl Fn(&Error) + Send + Sync + 'static) {
        if !process::forked() {
            self.member().on_failure(&self.state, Arc::new(callback));
        }
    }

    /// Prints `error`, tells the other ranks and ends the process with status 1.
    pub fn exit(&self, error: &Error) -> ! {
        self.member().exit(self.state.own_rank, error, None)
    }

    #[cold]
    fn abandon(&self, failure: Failure) -> Error {
        self.member().fail_channel(&self.state, failure)
    }

    pub(crate) fn session(&self) -> &Session {
        &self.session
    }

    pub(super) fn member(&self) -> &Member {
        &self.session.member
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if !process::forked() {
            self.leave();
            self.member().forget(&self.state);
        }
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel")
            .field("kind", &self.state.kind)
            .field("rank", &self.rank)
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
