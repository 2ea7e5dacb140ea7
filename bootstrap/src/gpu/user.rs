//! One user of a GPU: an NCCL communicator, or NVSHMEM's world with all its teams.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
};

use cudarc::driver::{CudaContext, CudaStream, DriverError, sys::CUstream};
use gpucomm_buffer::stream::{Marker, is_created, thread_key};
use parking_lot::Mutex;

use super::{
    ForeignGraph,
    sides::Sides,
    streams::{CAPTURING, Owner, TrackedStream, is_of},
    told::{Caller, Incident},
};
use crate::control::{ChannelState, Failure, Member, Session};

/// Ends operations that a failure holds. It may block.
type Action = Box<dyn FnOnce() + Send>;

/// Tells why a kernel has stopped and holds its stream, if one has. It does not block.
type Probe = Box<dyn Fn() -> Option<String> + Send>;

/// Tracks the work that one communicator or world has on the GPU.
pub struct GpuUser {
    id: Owner,
    pub(super) context: Arc<CudaContext>,
    pub(super) channel: Arc<ChannelState>,
    /// Held work keeps the rank in its job, since the release needs the other ranks.
    session: Arc<Session>,
    /// Whether this process can end its operations. Otherwise they are another framework's.
    pub(super) is_owned: bool,
    has_uncounted_work: AtomicBool,
    has_closed_streams: AtomicBool,
    /// The thread that entered the library last, and its key.
    pub(super) caller: Mutex<Caller>,
    caller_key: AtomicUsize,
    /// What the release runs. `None` once it has.
    pub(super) actions: Mutex<Option<Vec<Action>>>,
    probes: Mutex<Vec<Probe>>,
    streams: Mutex<Vec<Arc<TrackedStream>>>,
    sides: Sides,
    /// Each operation in a framework's graph has a reference.
    graphs: Arc<()>,
}

impl GpuUser {
    pub(super) fn new(
        context: &Arc<CudaContext>,
        channel: Arc<ChannelState>,
        session: Arc<Session>,
        is_owned: bool,
    ) -> Self {
        static USERS: AtomicU32 = AtomicU32::new(1);
        Self {
            id: Owner::from(USERS.fetch_add(1, Relaxed)) << 32,
            context: Arc::clone(context),
            channel,
            session,
            is_owned,
            has_uncounted_work: AtomicBool::new(false),
            has_closed_streams: AtomicBool::new(false),
            caller: Mutex::default(),
            caller_key: AtomicUsize::new(0),
            actions: Mutex::new(Some(Vec::new())),
            probes: Mutex::default(),
            streams: Mutex::default(),
            sides: Sides::default(),
            graphs: Arc::default(),
        }
    }

    pub(super) fn member(&self) -> &Member {
        &self.session.member
    }

    pub(super) fn incident(&self) -> Option<Incident> {
        Some((self.member().id, self.channel.failure.get()?.origin))
    }

    /// Starts to track a stream, which may be borrowed from another framework as `raw`.
    ///
    /// # Safety
    ///
    /// `raw` is a stream of the same context as `stream`, and lives until this user's streams are
    /// [closed](Self::close_streams).
    pub unsafe fn stream(&self, stream: &Arc<CudaStream>, raw: CUstream) -> Arc<TrackedStream> {
        let mut streams = self.streams.lock();
        if let Some(known) = streams.iter().find(|known| known.is(stream, raw)) {
            return Arc::clone(known);
        }
        // Default streams have many owners, so their count of references proves nothing.
        let is_spent = |known: &mut Arc<TrackedStream>| {
            let ends = || known.ends(|owner| is_of(owner, self.id));
            !known.is_borrowed()
                && is_created(known.raw())
                && Arc::strong_count(known.stream()) == 1
                && !ends().iter().any(|(end, _)| is_ahead(end))
        };
        streams
            .extract_if(.., is_spent)
            .for_each(|spent| spent.forget(self.id));
        // SAFETY: the caller's promise is the same.
        let new = unsafe { TrackedStream::find(stream, raw) };
        streams.push(Arc::clone(&new));
        new
    }

    /// The stream for the work that overlaps with `origin`.
    pub fn side_of(
        &self,
        origin: &TrackedStream,
        has_priority: bool,
    ) -> Result<Arc<CudaStream>, DriverError> {
        self.sides.of(&self.context, origin.raw(), has_priority)
    }

    /// If `stream` is the per-thread one, makes this thread's wait for this user's work on those of
    /// other threads.
    #[inline(always)]
    pub fn follow_other_threads(&self, stream: &TrackedStream) -> Result<(), DriverError> {
        match stream.is_per_thread() {
            true => stream.follow_other_threads(self.id),
            false => Ok(()),
        }
    }

    /// Notes that `team` is about to launch on `stream`. Work that waits for no peer names no team.
    #[inline(always)]
    pub fn before_launch(&self, stream: &TrackedStream, team: Option<u32>) {
        self.note(stream, stream.last_here(), team, true);
    }

    /// Notes it again, since another thread may have marked the stream meanwhile. Unless the stream is
    /// the per-thread one, the caller has kept this user's other launches out.
    #[inline(always)]
    pub fn after_launch(&self, stream: &TrackedStream, team: Option<u32>) {
        self.note(stream, stream.last(), team, false);
    }

    #[inline(always)]
    fn note(&self, stream: &TrackedStream, last: Owner, team: Option<u32>, is_before: bool) {
        let owner = self.id | Owner::from(team.unwrap_or(0));
        if last != owner && (team.is_some() || !is_of(last, self.id)) {
            stream.open(owner, is_before);
        }
    }

    /// Notes that the streams may come to hold operations that are not launched through these
    /// crates, as when the program has the library's own handle.
    #[inline]
    pub fn expect_uncounted_work(&self) {
        self.has_uncounted_work.store(true, Relaxed);
    }

    /// Notes that an operation is in a framework's graph, whose replays are not counted.
    pub fn enter_graph(&self, graph: &ForeignGraph) -> Result<(), DriverError> {
        graph.count_in(&self.graphs)
    }

    /// Whether a framework's graph exists that could run this user's operations.
    pub fn is_in_graph(&self) -> bool {
        Arc::strong_count(&self.graphs) > 1
    }

    /// Notes that this thread is about to call the library, under a lock that keeps others out.
    #[inline(always)]
    pub fn note_caller(&self) {
        if self.caller_key.load(Relaxed) != thread_key() {
            self.caller_key.store(thread_key(), Relaxed);
            *self.caller.lock() = Caller::current();
        }
    }

    /// Marks the end of all that `stream` holds now.
    pub fn mark(&self, stream: &TrackedStream) -> Result<Arc<Marker>, DriverError> {
        stream.mark(self.id)
    }

    /// The ends of one team's work on `stream`.
    pub fn ends_of_team(
        &self,
        stream: &TrackedStream,
        team: u32,
    ) -> impl Iterator<Item = Result<Arc<Marker>, DriverError>> {
        let ends = stream.ends(|owner| owner == self.id | Owner::from(team));
        ends.into_iter().map(|(end, _)| end)
    }

    /// The end of this user's work on each stream, with the thread that launched it.
    pub(super) fn ends_and_callers(&self) -> Vec<(Result<Arc<Marker>, DriverError>, Caller)> {
        let streams = self.streams.lock();
        streams
            .iter()
            .flat_map(|stream| stream.ends(|owner| is_of(owner, self.id)))
            .collect()
    }

    /// The end of this user's work on each stream. Uncounted work may reach to the stream's end.
    pub fn ends(&self) -> Result<Vec<Arc<Marker>>, DriverError> {
        self.include_uncounted_work();
        self.ends_and_callers()
            .into_iter()
            .map(|(end, _)| end)
            .collect()
    }

    pub(super) fn include_uncounted_work(&self) {
        let streams = self.streams.lock();
        if self.has_uncounted_work.load(Relaxed) || self.is_in_graph() {
            let is_lent = !self.has_closed_streams.load(Relaxed);
            let live = streams.iter().filter(|it| is_lent || !it.is_borrowed());
            let caller = self.caller.lock().clone();
            live.for_each(|stream| stream.reopen(self.id, &caller));
        }
    }

    /// Marks all work for the last time, so that no borrowed stream is touched again.
    pub fn close_streams(&self) {
        self.include_uncounted_work();
        let streams = self.streams.lock();
        self.has_uncounted_work.store(false, Relaxed);
        self.has_closed_streams.store(true, Relaxed);
        for stream in streams.iter().filter(|stream| stream.is_borrowed()) {
            if stream
                .ends(|owner| is_of(owner, self.id))
                .iter()
                .any(|(end, _)| end.is_err())
            {
                stream.forget(self.id);
            }
        }
    }

    /// Whether any stream belongs to another framework.
    pub fn has_borrowed_stream(&self) -> bool {
        self.streams
            .lock()
            .iter()
            .any(|stream| stream.is_borrowed())
    }

    /// The threads whose work may have yet to finish. A framework can replay its graph on any stream,
    /// so that counts for as long as it exists.
    pub(super) fn callers_in_flight(&self) -> Vec<Caller> {
        let ends = self.ends_and_callers().into_iter();
        ends.filter(|(end, _)| is_ahead(end))
            .map(|(_, caller)| caller)
            .chain(self.is_in_graph().then(|| self.caller.lock().clone()))
            .collect()
    }

    pub(super) fn is_in_flight(&self) -> bool {
        !self.callers_in_flight().is_empty()
    }

    /// Whether the streams that are known have work that has yet to finish.
    pub(super) fn is_running(&self) -> bool {
        self.ends_and_callers().iter().any(|(end, _)| is_ahead(end))
    }

    /// Whether all work has finished.
    pub fn is_idle(&self) -> bool {
        self.include_uncounted_work();
        !self.is_in_flight()
    }

    /// Notes that work has failed, so that the process cannot succeed unless a call reports that.
    pub fn note_lost_work(&self) {
        self.channel.lock().has_lost_work = true;
    }

    /// Whether a thread is inside the library.
    pub(super) fn is_in_call(&self) -> bool {
        self.channel.launches.load(Relaxed) % 2 == 1 || self.channel.lock().blocking.is_in_call()
    }

    /// Whether the release ends a call that is blocked inside the library.
    pub(super) fn is_interruptible(&self) -> bool {
        self.actions
            .lock()
            .as_ref()
            .is_some_and(|actions| !actions.is_empty())
    }

    /// Runs `action` on a thread of its own when held work is released, or now if it has been.
    pub fn when_released(&self, action: impl FnOnce() + Send + 'static) {
        let action = Box::new(action);
        match &mut *self.actions.lock() {
            Some(actions) => actions.push(action),
            None => run(action),
        }
    }

    /// Has the monitor fail the channel once `probe` gives a reason. The program may be in a wait of
    /// cudarc's, and so never ask.
    pub fn watch(&self, probe: impl Fn() -> Option<String> + Send + 'static) {
        self.probes.lock().push(Box::new(probe));
    }

    pub(super) fn probe(&self) {
        let reason = self.probes.lock().iter().find_map(|probe| probe());
        if let Some(reason) = reason {
            let failure = Failure::rank(self.channel.own_rank, format!("failed: {reason}"));
            self.member().fail_channel(&self.channel, failure, true);
        }
    }

    /// Whether held work has been released.
    pub fn is_released(&self) -> bool {
        self.actions.lock().is_none()
    }

    pub(super) fn release(&self) {
        self.actions
            .lock()
            .take()
            .into_iter()
            .flatten()
            .for_each(run);
    }
}

impl fmt::Debug for GpuUser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuUser").finish_non_exhaustive()
    }
}

impl Drop for GpuUser {
    fn drop(&mut self) {
        self.streams
            .get_mut()
            .iter()
            .for_each(|stream| stream.forget(self.id));
        self.channel.lock().gpu = None;
        self.member().prune();
    }
}

/// After a fault nothing is in flight any more, and every wait of cudarc's fails by itself.
fn is_ahead(end: &Result<Arc<Marker>, DriverError>) -> bool {
    match end {
        Ok(end) => end.is_reached() == Ok(false),
        Err(error) => *error == CAPTURING,
    }
}

/// Each revoke waits for the kernels in the queue, so all must run at once. Without a thread the
/// work stays stuck, and the grace ends the process.
fn run(action: Action) {
    drop(
        std::thread::Builder::new()
            .name("gpucomm-release".into())
            .spawn(action),
    );
}
