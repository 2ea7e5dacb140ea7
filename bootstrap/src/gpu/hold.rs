//! One GPU's way from a failure to the release of its work.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use super::{
    GpuUser,
    stuck::StuckWatch,
    told::{Caller, Incident},
};
use crate::control::Failure;

/// How long failed work may take to finish by itself before it counts as held.
const SETTLING: Duration = Duration::from_millis(20);

/// A call that is still inside the library this long after the failure is waiting for its peers.
const BLOCKED_AFTER: Duration = Duration::from_millis(200);

/// A user of the GPU, as the monitor sees it.
pub(super) struct Watched {
    pub user: Arc<GpuUser>,
    pub phase: Phase,
    pub stuck: StuckWatch,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Healthy,
    /// It has failed, and nothing has been revoked. `request` is the hub's leave to be waited for.
    Held {
        since: Instant,
        request: Option<u64>,
    },
    /// With the clock of work that has not ended in spite of that.
    Released {
        clock: Option<u64>,
    },
}

/// A failure that holds work of which the program has not been told.
#[derive(Clone)]
pub(super) struct Untold {
    pub rank: usize,
    pub gpu: usize,
    pub failure: Failure,
    /// A thread that knows of one of these has been told.
    pub incidents: Vec<Incident>,
}

/// Takes the users of one GPU as far as they can go now.
pub(super) fn advance(users: &mut [Watched]) -> Option<Untold> {
    while hold(users) {}
    let untold = find_untold(users);
    if untold.is_none() {
        release(users);
    }
    users.iter_mut().for_each(watch_released);
    untold
}

/// Any work on the GPU may depend on the held work, so it all fails. Returns whether there was a
/// new failure.
fn hold(users: &mut [Watched]) -> bool {
    let is_new =
        |it: &Watched| it.phase == Phase::Healthy && it.user.channel.failure.get().is_some();
    let new: Vec<_> = users
        .iter()
        .filter(|it| is_new(it))
        .map(|it| Arc::clone(&it.user))
        .collect();
    if new.is_empty() {
        return false;
    }
    let healthy = || {
        users
            .iter()
            .filter(|it| it.phase == Phase::Healthy)
            .map(|it| &it.user)
    };
    healthy().for_each(|user| user.include_uncounted_work());
    let since = Instant::now();
    while new.iter().any(|user| user.is_running()) && since.elapsed() < SETTLING {
        thread::sleep(SETTLING / 20);
    }
    let mut failed = new.clone();
    if let Some(held) = new.iter().find(|user| user.is_in_flight())
        && let Some(failure) = held.channel.failure.get()
    {
        let failure = held.channel.passed_on(failure);
        for user in healthy().filter(|user| user.is_in_flight() || user.is_in_call()) {
            user.member()
                .fail_channel(&user.channel, failure.clone(), true);
            failed.push(Arc::clone(user));
        }
    }
    for watched in users {
        if failed.iter().any(|user| Arc::ptr_eq(user, &watched.user)) {
            watched.phase = Phase::Held {
                since,
                request: None,
            };
        }
    }
    true
}

fn held(users: &[Watched]) -> impl Iterator<Item = &Arc<GpuUser>> + Clone {
    users
        .iter()
        .filter(|it| matches!(it.phase, Phase::Held { .. }))
        .map(|it| &it.user)
}

/// Work is told once the error has come out of its own communicator, or has reached the thread that
/// launched it. Another thread may be in a wait of cudarc's, which a release would end with `Ok`.
fn find_untold(users: &[Watched]) -> Option<Untold> {
    let incidents: Vec<_> = held(users).filter_map(|user| user.incident()).collect();
    for user in held(users).filter(|user| user.is_in_call()) {
        // The call returns the error as soon as the release lets it.
        if let Some(incident) = user.incident()
            && user.is_interruptible()
        {
            user.channel.family.is_told.store(true, Relaxed);
            user.caller.lock().tell(incident);
        }
    }
    let is_untold = |user: &&Arc<GpuUser>| {
        let knows = |caller: &Caller| caller.knows_any(&incidents);
        !user.channel.family.is_told.load(Relaxed) && !user.callers_in_flight().iter().all(knows)
    };
    let untold: Vec<_> = held(users).filter(is_untold).collect();
    for user in held(users).filter(|user| !untold.iter().any(|it| Arc::ptr_eq(it, user))) {
        let was_untold = user
            .channel
            .lock()
            .gpu
            .as_mut()
            .and_then(|gpu| gpu.untold_for.take());
        was_untold.inspect(|_| user.member().wake());
    }
    let user = untold.first()?;
    let (gpu, failure) = (user.context.ordinal(), user.channel.failure_as_seen_here()?);
    Some(Untold {
        rank: user.channel.own_rank,
        gpu,
        failure,
        incidents,
    })
}

/// Revokes all that is held at once, when the hub of each job that has work in flight agrees.
fn release(users: &mut [Watched]) {
    let mut is_agreed = true;
    for Watched { user, phase, .. } in users.iter_mut() {
        if let Phase::Held { since, request } = phase
            // A call that has only just begun may yet launch.
            && (user.is_in_call() && since.elapsed() < BLOCKED_AFTER || user.is_in_flight())
        {
            let request = *request.get_or_insert_with(|| user.member().ask_release(&user.channel));
            is_agreed &= user.member().state().releases.granted >= request;
        }
    }
    if is_agreed {
        for family in held(users).map(|user| &user.channel.family) {
            // A relative whose failure the monitor has yet to see may have work at the same gate.
            let mut healthy = users.iter().filter(|it| it.phase == Phase::Healthy);
            if !healthy.any(|it| Arc::ptr_eq(&it.user.channel.family, family)) {
                family.gate.release();
            }
        }
    }
    for Watched { user, phase, .. } in users {
        if matches!(phase, Phase::Held { .. }) {
            if let Some(gpu) = &mut user.channel.lock().gpu {
                gpu.awaits_release = !is_agreed;
            }
            if is_agreed {
                user.release();
                let start = || user.channel.lock().blocking.start("its work on the GPU");
                *phase = Phase::Released {
                    clock: user.is_owned.then(start),
                };
            }
        }
    }
}

/// NVSHMEM's kernels, and some of NCCL's, cannot be revoked. The grace then ends the process.
fn watch_released(Watched { user, phase, .. }: &mut Watched) {
    if let Phase::Released { clock } = phase
        && let Some(ticket) = clock.take_if(|_| !user.is_running())
    {
        user.channel.lock().blocking.stop(ticket);
    }
}
