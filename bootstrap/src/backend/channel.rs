//! The control-plane side of one communicator, world or team.

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;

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

    /// Takes the next place among the channels of all members. The result opens that channel, once an
    /// exchange has shown that all members do.
    pub(crate) fn duplicate(&self, kind: &'static str) -> impl FnOnce() -> Self + Send + use<> {
        let state = self.child(kind, kind.into(), self.state.members.clone(), false);
        let (session, rank) = (Arc::clone(&self.session), self.rank);
        move || {
            session.member.forget_cause();
            tracing::debug!(rank, kind, "opened a channel");
            Self::open(&session, state, rank)
        }
    }

    fn open(session: &Arc<Session>, state: ChannelState, rank: usize) -> Self {
        Self::new(Arc::clone(session), session.member.open(state), rank)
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
                let state = self.child(kind, name, ranks, fails_together);
                Ok(Some(Self::open(&self.session, state, rank)))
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
        Ok(Self::open(&session, channel, rank))
    }

    /// Every member derives the same id alone.
    fn child(
        &self,
        kind: &'static str,
        mut name: String,
        members: Vec<usize>,
        fails_together: bool,
    ) -> ChannelState {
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
        state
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
        self.state.timeout_or(self.member().timeout)
    }

    /// Gives a new channel a deadline of its own.
    pub fn set_timeout(&self, timeout: Duration) {
        self.state
            .timeout
            .get_or_init(|| timeout.min(LONGEST_TIMEOUT));
        self.state.report_patience(|_| {});
    }

    /// Notes that each kind of call has run, so that none waits for the whole GPU any more.
    pub fn set_warm(&self) {
        self.state.family.gate.set_warm();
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
    pub fn begin(&self, operation: &Operation) -> Result<()> {
        self.record(
            #[inline(always)]
            |state, locked| {
                locked.counts.collective(*operation)?;
                Ok(state.compares && state.compare_collective(locked, operation))
            },
        )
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
