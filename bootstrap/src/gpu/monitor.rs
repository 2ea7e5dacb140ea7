//! The thread that watches the GPUs of this process.
//!
//! It makes every CUDA call that a failure needs, since such a call can block behind one of the
//! program's. The control loop, which keeps the clocks, makes none.

use std::{
    collections::BTreeSet,
    mem,
    sync::{
        Arc, Weak,
        atomic::{
            AtomicBool,
            Ordering::{Relaxed, SeqCst},
        },
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use cudarc::driver::{CudaContext, DriverError};
use gpucomm_buffer::stream::Marker;
use parking_lot::{Condvar, Mutex};

use super::{
    GpuUser,
    hold::{self, Phase, Untold, Watched},
    stuck::StuckWatch,
    told::{self, Caller, Incident},
};
use crate::{
    Error, Result,
    control::{ChannelState, Failure, GpuWork, Member, Session},
    process::{self, Ending},
};

/// How often a GPU is asked whether it has faulted.
const PROBE_INTERVAL: Duration = Duration::from_millis(250);

/// How often held work is looked at.
const HOLD_INTERVAL: Duration = Duration::from_millis(2);

/// How long a call waits for the monitor to take note of what it has told the program.
const PASS_PATIENCE: Duration = Duration::from_secs(1);

static SHARED: Mutex<Shared> = Mutex::new(Shared {
    thread: None,
    arrivals: Vec::new(),
    untold: Vec::new(),
    users: Vec::new(),
    unnoticed: Vec::new(),
    libraries: BTreeSet::new(),
    passes: 0,
    is_busy: false,
    is_exiting: false,
});
static PASSED: Condvar = Condvar::new();

/// Whether `untold` has an entry.
static IS_ANY_HELD: AtomicBool = AtomicBool::new(false);

struct Shared {
    thread: Option<Thread>,
    arrivals: Vec<Arc<GpuUser>>,
    untold: Vec<Untold>,
    users: Vec<Weak<GpuUser>>,
    /// Failed work of dropped users that holds no stream, and of which the program may never hear.
    unnoticed: Vec<(usize, Failure, Incident)>,
    /// The kinds of channel that have been attached.
    libraries: BTreeSet<&'static str>,
    /// Counts the starts and the ends of the monitor's passes.
    passes: u64,
    /// Whether failed work has yet to end.
    is_busy: bool,
    is_exiting: bool,
}

struct Gpu {
    context: Arc<CudaContext>,
    users: Vec<Watched>,
    probed: Instant,
}

/// Has the monitor watch a channel's work on a GPU.
pub(crate) fn attach(
    context: &Arc<CudaContext>,
    channel: &Arc<ChannelState>,
    session: &Arc<Session>,
    is_owned: bool,
) -> Result<Arc<GpuUser>> {
    let mut shared = SHARED.lock();
    let monitor = match shared.thread.clone() {
        Some(thread) => thread,
        None => {
            let spawned = thread::Builder::new()
                .name("gpucomm-monitor".into())
                .spawn(run);
            let spawned = spawned.map_err(Error::io("start the thread that watches the GPU"))?;
            shared.thread.insert(spawned.thread().clone()).clone()
        }
    };
    // Anew for each library, to come before its exit handlers, which would wait for held work.
    if shared.libraries.insert(channel.kind) {
        process::at_exit_with_status(at_exit);
    }
    let user = Arc::new(GpuUser::new(
        context,
        Arc::clone(channel),
        Arc::clone(session),
        is_owned,
    ));
    shared.users.retain(|user| user.strong_count() > 0);
    shared.users.push(Arc::downgrade(&user));
    shared.arrivals.push(Arc::clone(&user));
    monitor.unpark();
    channel.lock().gpu = Some(GpuWork {
        monitor,
        has_callers: told::has_callers,
        untold_for: Some(Duration::ZERO),
        awaits_release: false,
    });
    Ok(user)
}

/// Stops watching a user whose channel is dropped, unless its work is still held.
pub(crate) fn detach(user: &GpuUser) {
    user.close_streams();
    user.channel.lock().closing.is_dropped = true;
    await_pass();
    SHARED.lock().unnoticed.extend(unnoticed(user));
}

/// The ends of all that communicators and worlds have launched in `context`.
pub(crate) fn ends_of_all_work(context: &CudaContext) -> Vec<Arc<Marker>> {
    let users: Vec<_> = SHARED
        .lock()
        .users
        .iter()
        .filter_map(Weak::upgrade)
        .collect();
    let here = users.iter().filter(|user| *user.context == *context);
    here.flat_map(|user| user.ends_and_callers())
        .filter_map(|(end, _)| end.ok())
        .collect()
}

/// The failure of work that this user has launched, unless a call on it has returned that.
fn unnoticed(user: &GpuUser) -> Option<(usize, Failure, Incident)> {
    let is_lost = user.channel.lock().has_lost_work && !user.channel.family.is_told.load(Relaxed);
    let failure = user.channel.failure_as_seen_here().filter(|_| is_lost)?;
    Some((user.channel.own_rank, failure, user.incident()?))
}

/// A process does not succeed with failed work of which it was never told.
fn at_exit(status: i32) -> Ending {
    await_pass();
    let mut shared = SHARED.lock();
    let users: Vec<_> = shared.users.iter().filter_map(Weak::upgrade).collect();
    let lost = mem::take(&mut shared.unnoticed)
        .into_iter()
        .chain(users.iter().filter_map(|user| unnoticed(user)));
    let lost = lost.filter(|&(.., incident)| !Caller::default().knows_any(&[incident]));
    let held = shared.untold.iter().map(|it| (it.rank, it.failure.clone()));
    let first = held
        .chain(lost.map(|(rank, failure, _)| (rank, failure)))
        .next();
    let (is_busy, was_exiting) = (shared.is_busy, mem::replace(&mut shared.is_exiting, true));
    drop(shared);
    await_pass();
    match first {
        Some((rank, failure)) if status == 0 && !was_exiting => {
            let error = Error::from(failure);
            process::tell_user(
                rank,
                format_args!("GPU work has failed, and no call has returned the error: {error}"),
            );
            Ending::Failed
        }
        _ if is_busy => Ending::Unfinished,
        _ => Ending::Clean,
    }
}

#[inline(always)]
pub(crate) fn is_any_held() -> bool {
    IS_ANY_HELD.load(SeqCst)
}

/// The failure that holds work on `gpu`, or on any, if this thread has yet to be told. It is then.
#[cold]
pub(crate) fn held_failure(gpu: Option<usize>) -> Option<Failure> {
    let caller = Caller::current();
    let is_news =
        |it: &&Untold| gpu.is_none_or(|gpu| gpu == it.gpu) && !caller.knows_any(&it.incidents);
    let untold = SHARED
        .lock()
        .untold
        .iter()
        .find(is_news)
        .filter(|_| !told::is_unseen())
        .cloned()?;
    untold
        .incidents
        .into_iter()
        .for_each(|incident| _ = caller.tell(incident));
    await_pass();
    Some(untold.failure)
}

/// Notes that this thread is about to give the program the failure of `channel`.
pub(crate) fn tell(member: &Member, channel: &ChannelState) {
    if let Some(failure) = channel.failure.get().filter(|_| !told::is_unseen()) {
        let is_news = !channel.family.is_told.swap(true, Relaxed);
        // What the program launches next is its own business, so the hold must be settled first.
        if Caller::current().tell((member.id, failure.origin)) | is_news {
            await_pass();
        }
    }
}

/// Notes that the program has chosen to go on from every failure of a job. The ranks that have yet
/// to meet one hear of it now, since they might be waiting for this rank on a healthy channel.
pub(crate) fn tell_all(member: &Member) {
    member.spread_cause();
    member
        .channels()
        .iter()
        .for_each(|channel| tell(member, channel));
}

/// Waits for a whole pass of the monitor that starts after now.
fn await_pass() {
    let mut shared = SHARED.lock();
    let Some(thread) = &shared.thread else { return };
    thread.unpark();
    let target = shared.passes.next_multiple_of(2) + 2;
    let is_due = |shared: &mut Shared| shared.thread.is_some() && shared.passes < target;
    PASSED.wait_while_for(&mut shared, is_due, PASS_PATIENCE);
}

fn run() {
    let mut gpus: Vec<Gpu> = Vec::new();
    loop {
        let mut shared = SHARED.lock();
        shared.passes += 1;
        let (arrivals, is_exiting) = (mem::take(&mut shared.arrivals), shared.is_exiting);
        drop(shared);
        for user in arrivals {
            let at = gpus
                .iter()
                .position(|gpu| gpu.context == user.context)
                .unwrap_or_else(|| {
                    gpus.push(Gpu {
                        context: Arc::clone(&user.context),
                        users: Vec::new(),
                        probed: Instant::now(),
                    });
                    gpus.len() - 1
                });
            gpus[at].users.push(Watched {
                user,
                phase: Phase::Healthy,
                stuck: StuckWatch::new(),
            });
        }
        // The driver may be gone once the process's exit handlers run.
        let awake = gpus.iter_mut().filter(|_| !is_exiting);
        let untold: Vec<_> = awake.filter_map(Gpu::pass).collect();
        gpus.retain(|gpu| !gpu.users.is_empty());
        let is_over =
            |it: &Watched| matches!(it.phase, Phase::Healthy | Phase::Released { clock: None });
        let is_busy = !gpus.iter().flat_map(|gpu| &gpu.users).all(is_over);

        let mut shared = SHARED.lock();
        IS_ANY_HELD.store(!untold.is_empty(), SeqCst);
        (shared.untold, shared.is_busy) = (untold, is_busy);
        shared.passes += 1;
        PASSED.notify_all();
        if gpus.is_empty() && shared.arrivals.is_empty() {
            return shared.thread = None;
        }
        drop(shared);
        thread::park_timeout(if is_busy && !is_exiting {
            HOLD_INTERVAL
        } else {
            PROBE_INTERVAL
        });
    }
}

impl Gpu {
    fn pass(&mut self) -> Option<Untold> {
        // A program that meets a fault may drop all that it has before the next probe.
        let is_dropped = |it: &Watched| it.user.channel.lock().closing.is_dropped;
        if self.probed.elapsed() >= PROBE_INTERVAL || self.users.iter().any(is_dropped) {
            self.probed = Instant::now();
            self.probe();
            let healthy = self
                .users
                .iter_mut()
                .filter(|it| it.phase == Phase::Healthy);
            for it in healthy {
                it.user.probe();
                it.stuck.look_at(&it.user);
            }
        }
        let untold = hold::advance(&mut self.users);
        let is_gone = |Watched { user, phase, .. }: &mut Watched| {
            let is_dropped = user.channel.lock().closing.is_dropped;
            is_dropped
                && (*phase == Phase::Released { clock: None }
                    || user.channel.failure.get().is_none())
        };
        for Watched { user, .. } in self.users.extract_if(.., is_gone) {
            // The last reference to a job waits for its goodbye to be heard.
            if Arc::strong_count(&user) == 1 {
                drop(thread::Builder::new().spawn(move || drop(user)));
            }
        }
        untold
    }

    /// A fault ends the context, so this rank can take part in nothing any more.
    fn probe(&self) {
        let probe = Marker::new(&self.context).and_then(|marker| marker.is_reached());
        if let Err(error) = probe
            && is_fault(error)
        {
            for Watched { user, .. } in &self.users {
                user.note_lost_work();
                user.member().give_up(Failure::rank(
                    user.channel.own_rank,
                    format!("had a GPU fault: {:?}", error.0),
                ));
            }
        }
    }
}

/// The errors that CUDA repeats for every call, until the process ends.
pub fn is_fault(DriverError(error): DriverError) -> bool {
    // By number, since older toolkits lack some names: failed memory and links, then each kind of
    // exception in a kernel, then the end of an MPS client.
    matches!(
        error as u32,
        214 | 220 | 226 | 700 | 702 | 710 | 714..=719 | 721 | 810
    )
}
