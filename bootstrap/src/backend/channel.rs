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
    control::{ChannelState, Failure, Joined, Locked, Member, Session, Update},
    environment::LONGEST_TIMEOUT,
    fingerprint::fingerprint,
    gpu,
    operation::{Direction, Operation},
    process,
    ranks::abbreviate,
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
    pub(super) session: Arc<Session>,
    /// The GPU that its operations run on, if that is known.
    pub(super) gpu: Option<usize>,
    rank: usize,
    /// How many channels were opened before among each set of members.
    children: Mutex<HashMap<u64, u64>>,
}

impl Channel {
    pub(crate) fn new(session: Arc<Session>, state: Arc<ChannelState>, rank: usize) -> Self {
        Self {
            state,
            session,
            gpu: None,
            rank,
            children: Mutex::default(),
        }
    }

    /// Opens a channel among all members. Collective.
    pub(crate) fn duplicate(&self, kind: &'static str) -> Result<Self> {
        self.exchange(kind, &())?;
        self.member().forget_cause();
        tracing::debug!(rank = self.rank, kind, "opened a channel");
        Ok(self.child(
            kind,
            kind.into(),
            self.state.members.clone(),
            self.rank,
            false,
        ))
    }

    /// Opens a channel among `members`, which are ranks of this channel in their new order, or
    /// none for an empty list. It does not communicate, and works on a failed channel too. Each of
    /// the members must make the same call; other ranks need not call it.
    pub fn split(&self, members: &[usize]) -> Result<Option<Self>> {
        self.split_as(self.state.kind, members, false)
    }

    /// As [`split`](Self::split), for another `kind` of channel. If it `fails_together` with this
    /// one, a failure of either is one of both.
    pub fn split_as(
        &self,
        kind: &'static str,
        members: &[usize],
        fails_together: bool,
    ) -> Result<Option<Self>> {
        process::refuse_fork()?;
        let ranks = members
            .iter()
            .map(|&rank| self.job_rank(rank))
            .collect::<Result<Vec<_>>>()?;
        let distinct = BTreeSet::from_iter(members).len() == members.len();
        match members.iter().position(|&rank| rank == self.rank) {
            Some(rank) if distinct => {
                let parent = self.name();
                let root = parent.split('[').next().unwrap_or_default();
                let name = format!("{root}[{}]", abbreviate(&ranks));
                Ok(Some(self.child(kind, name, ranks, rank, fails_together)))
            }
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
        process::start()?;
        crate::launch::check_size("size", size)?;
        if rank >= size {
            return Err(Error::NoSuchRank { rank, size });
        }
        let (session, _) = Session::start(
            Joined::single_rank(false)?,
            0,
            timeout.min(LONGEST_TIMEOUT),
            None,
        )?;
        let channel = ChannelState::new(
            1,
            "detached",
            "detached".into(),
            (0..size).collect(),
            rank,
            false,
        );
        let channel = session.member.open(channel);
        Ok(Self::new(session, channel, rank))
    }

    /// Every member derives the same id alone.
    fn child(
        &self,
        kind: &'static str,
        mut name: String,
        members: Vec<usize>,
        rank: usize,
        fails_together: bool,
    ) -> Self {
        let ranks = members.iter().map(|&rank| rank as u64);
        let part = fingerprint(kind.bytes().map(u64::from).chain(ranks));
        let nth = *self
            .children
            .lock()
            .entry(part)
            .and_modify(|count| *count += 1)
            .or_insert(1);
        if nth > 1 {
            name = format!("{name}#{nth}");
        }
        let id = fingerprint([self.state.id, part, nth].into_iter());
        let mut state = ChannelState::new(
            id,
            kind,
            name,
            members,
            self.state.own_rank,
            self.state.attached,
        );
        state.compares = self.is_checked() && state.attached && state.members.len() > 1;
        if fails_together {
            state.family = Arc::clone(&self.state.family);
        }
        Self::new(Arc::clone(&self.session), self.member().open(state), rank)
    }

    /// What messages call the channel.
    pub fn name(&self) -> String {
        // In the child of a fork, a thread that does not exist may hold the lock.
        if process::forked() {
            self.state.kind.into()
        } else {
            self.state.lock().name.clone()
        }
    }

    /// Changes that, on this rank and in the hub's reports.
    pub fn set_name(&self, name: &str) {
        if !process::forked() {
            let mut locked = self.state.lock();
            locked.name = name.into();
            if self.state.attached {
                locked.outbox.push(Update::Rename(name.into()));
            }
        }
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

    /// Whether the job compares operations across ranks.
    pub(crate) fn is_checked(&self) -> bool {
        self.session.roster.checked
    }

    /// Whether the channel has no control plane.
    pub fn is_detached(&self) -> bool {
        !self.state.attached
    }

    /// Fails after a fork or a failure. It also fails once on each thread while the failure of
    /// another channel holds work on the GPU; this channel stays usable then.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.is_healthy() && !gpu::is_any_held() {
            Ok(())
        } else {
            self.explain()
        }
    }

    /// Whether there has been no fork, and no failure of this channel.
    #[inline]
    pub fn is_healthy(&self) -> bool {
        !process::forked() && self.state.failure.get().is_none()
    }

    #[cold]
    fn explain(&self) -> Result<()> {
        self.check_own()?;
        gpu::held_failure(self.gpu).map_or(Ok(()), |failure| Err(failure.into()))
    }

    /// Fails after a fork, or a failure of this channel.
    #[inline]
    pub fn check_own(&self) -> Result<()> {
        if self.is_healthy() {
            Ok(())
        } else {
            Err(self.error())
        }
    }

    /// The error of a channel that is not healthy. The program counts as told from here on.
    #[cold]
    pub(super) fn error(&self) -> Error {
        if process::forked() {
            return Error::Forked;
        }
        gpu::tell(self.member(), &self.state);
        let failure = self.state.failure_as_seen_here();
        // Only an exit ends a channel without a failure.
        failure
            .unwrap_or_else(|| Failure::rank(self.state.own_rank, "has left the job"))
            .into()
    }

    /// Records a collective that is about to be issued, and has it compared. It never blocks, so the
    /// launch must [wait for the agreement](super::GpuChannel::hold_until_agreed).
    #[inline(always)]
    pub fn begin(&self, operation: Operation) -> Result<()> {
        self.record(|state, locked| {
            locked.counts.collective(operation)?;
            Ok(state.compares && state.compare_collective(locked, &operation))
        })
    }

    /// As [`begin`](Self::begin), for a collective that the library turns into transfers, which it
    /// pairs with any others. Each is with a member, and has a count if those differ between members.
    pub fn begin_with_parts(
        &self,
        operation: Operation,
        parts: impl IntoIterator<Item = (usize, Direction, usize)>,
    ) -> Result<()> {
        self.record(|state, locked| {
            locked.counts.collective(operation)?;
            Ok(state.compares
                && state.compare_collective(locked, &operation)
                    | state.compare_transfers(locked, Operation::PART, parts))
        })
    }

    /// As [`begin`](Self::begin), for a send or a receive.
    #[inline]
    pub fn begin_transfer(
        &self,
        operation: Operation,
        member: usize,
        direction: Direction,
    ) -> Result<()> {
        let peer = (member, self.job_rank(member)?);
        self.record(|state, locked| {
            (locked.counts).transfer(operation, peer, direction, |traffic| match direction {
                Direction::Send => traffic.sent += 1,
                Direction::Receive => traffic.received += 1,
            })?;
            let half = (member, direction, operation.count);
            Ok(state.compares && state.compare_transfers(locked, operation, [half]))
        })
    }

    /// Runs `record`, which returns whether there is news for the hub, and fails the channel with it.
    #[inline(always)]
    fn record(
        &self,
        record: impl FnOnce(&ChannelState, &mut Locked) -> Result<bool, Box<Failure>>,
    ) -> Result<()> {
        self.check_own()?;
        let has_news = record(&self.state, &mut self.state.lock());
        if has_news.map_err(|failure| self.abandon(*failure))? {
            self.member().wake();
        }
        Ok(())
    }

    /// Blocks until no call that was begun so far can meet a different one. That takes an answer from
    /// each peer's process, but no call from its program.
    #[inline]
    pub fn await_agreement(&self) -> Result<()> {
        let gate = &self.state.family.gate;
        let Some(ticket) = gate.awaited() else {
            return Ok(());
        };
        self.wait("comparing calls", None, || {
            Ok(gate.is_open_for(ticket).then_some(()))
        })
    }

    /// Records that `operation.count` one-sided signals are about to be sent or waited for. It
    /// fails if the peer has left without sending them.
    pub fn begin_signals(
        &self,
        operation: Operation,
        peer: usize,
        direction: Direction,
    ) -> Result<()> {
        let peer = (peer, self.job_rank(peer)?);
        self.record(|_, locked| {
            (locked.counts).transfer(operation, peer, direction, |traffic| match direction {
                Direction::Send => traffic.signalled += operation.count as u64,
                Direction::Receive => traffic.awaited += operation.count as u64,
            })?;
            Ok(false)
        })
    }

    /// Fails if `peer` has left, since the memory that a put writes may have gone with it.
    pub fn require_present(&self, peer: usize) -> Result<()> {
        let peer = self.job_rank(peer)?;
        self.record(|_, locked| locked.counts.require_present(peer).map(|()| false))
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

    /// A barrier that the failure of no other channel interrupts.
    pub(crate) fn meet(&self, label: &'static str) -> Result<()> {
        self.compare(Operation::named(label), &[]).map(drop)
    }

    pub(crate) fn gather(&self, operation: Operation, value: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.check()?;
        self.compare(operation, value)
    }

    fn compare(&self, operation: Operation, value: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.check_own()?;
        if self.is_detached() && self.size() > 1 {
            return Err(Error::Detached {
                what: operation.name,
            });
        }
        let channel = &*self.state;
        let number = channel
            .contribute(operation, value)
            .map_err(|failure| self.abandon(*failure))?;
        self.member().wake();
        let _waiting = self.member().waiting(operation.name);
        let mut locked = channel.lock();
        channel.changed.wait_while_for(
            &mut locked,
            |locked| !locked.results.contains_key(&number) && channel.failure.get().is_none(),
            self.timeout(),
        );
        // A result counts even if a failure has followed it.
        let result = locked.results.remove(&number);
        drop(locked);
        match result {
            Some(Ok(values)) => Ok(values.into_iter().map(|value| value.into_vec()).collect()),
            Some(Err(excess)) => Err(Error::TooLarge {
                bytes: excess.bytes,
                limit: excess.limit,
            }),
            None => {
                self.member()
                    .expire(channel, operation.name, self.timeout());
                Err(self.error())
            }
        }
    }

    /// Tells every member that this rank has failed: "rank N failed: `reason`". If it is only
    /// reacting to another failure, they hear of that one.
    pub fn fail(&self, reason: &str) {
        if !process::forked() {
            let own = || Failure::rank(self.state.own_rank, format!("failed: {reason}"));
            self.abandon(self.member().recent_cause().unwrap_or_else(own));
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
            gpu::tell(self.member(), &self.state);
        }
        self.member().close(&self.state, true);
    }

    #[cold]
    pub(super) fn abandon(&self, failure: Failure) -> Error {
        self.member().fail_channel(&self.state, failure, true);
        self.error()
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
