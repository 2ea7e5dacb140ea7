//! Handing checked operations to NCCL, under the locks that it needs.

use std::sync::atomic::Ordering;
use std::time::Duration;

use cudarc::driver::sys::CUstream;
use gpucomm_bootstrap::backend::ForeignGraph;
use gpucomm_buffer::Lease;
use gpucomm_buffer::stream::{bind, order};
use nccl_sys::{ncclResult_t, ncclSimInfo_t};

use super::call::{Call, Kind};
use super::{announce, trivial};
use crate::comm::{Core, Stop, in_lock_order, locked_all};
use crate::library::{Status, status_of};
use crate::{Error, Result};

/// What becomes of a batch of calls.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// Each runs on its communicator's stream.
    Launch,
    /// They are captured from this stream. The job hears of them again at each replay.
    Capture(CUstream),
    /// NCCL only says how long they would take.
    Estimate,
}

/// Launches one operation by itself.
///
/// The path to here and on to NCCL is always inlined. The kind of call is then a constant, and calls
/// and leases are not copied through memory, which took a quarter of this crate's time in a call.
#[inline(always)]
pub(crate) fn launch<const N: usize>(call: Call<'_>, mut leases: [Lease<'_>; N]) -> Result<()> {
    let (comm, core) = (call.comm, &*call.comm.core);
    let is_foreign = call.capture.is_some() || comm.op_stream.is_borrowed();
    if is_foreign || comm.substitute.is_some() || call.kind.is_transfer() || call.needs_group() {
        return submit(&[call.spill()], &mut { leases }, Purpose::Launch).map(drop);
    }
    leases.iter_mut().for_each(Lease::confirm);
    let launched = core.locked(
        call.name,
        #[inline(always)]
        || {
            call.announce()?;
            comm.before_launch(false)?;
            // SAFETY: the communicator is locked and active, and the stream is its own.
            if unsafe { issue(&call, comm.op_stream.raw) }? == Status::InProgress {
                // SAFETY: as above.
                unsafe { wait_for_launch(core, call.name) }?;
            }
            comm.after_launch(false)
        },
    );
    launched.map_err(|error| abandon([core], error))
}

/// Submits operations as one NCCL group. Returns the estimate, if that is the purpose.
pub(crate) fn submit(
    calls: &[Call<'_>],
    leases: &mut [Lease<'_>],
    purpose: Purpose,
) -> Result<Duration> {
    if calls.is_empty() {
        return Ok(Duration::ZERO);
    }
    check_transfers_to_self(calls)?;
    let (is_launch, capture) = (matches!(purpose, Purpose::Launch), calls[0].capture);
    if !matches!(purpose, Purpose::Capture(_)) {
        (calls.iter()).try_for_each(|call| prepare(call, capture.filter(|_| is_launch)))?;
        leases.iter_mut().for_each(Lease::confirm);
        calls
            .iter()
            .try_for_each(|call| bridge(call, Moment::Before))?;
    }
    let launches = calls.iter().filter(|_| is_launch).map(|call| call.comm);
    let mut issue_locked = || {
        // Even a capture or an estimate may wait for the peers, while NCCL connects to them.
        announce::of_group(calls).try_for_each(|(comm, call)| call.send(comm))?;
        (launches.clone()).try_for_each(|comm| comm.before_launch(capture.is_some()))?;
        // SAFETY: `locked_all` locks every communicator and checks that it is active.
        let estimate = unsafe { issue_group(calls, purpose) }?;
        launches
            .clone()
            .map(|comm| comm.after_launch(capture.is_some()))
            .fold(Ok(()), Result::and)?;
        Ok(estimate)
    };
    let submitted = locked_all(users(calls), calls[0].name, &mut issue_locked);
    let submitted = submitted.map_err(|error| abandon(users(calls), error));
    if !matches!(purpose, Purpose::Capture(_)) {
        calls
            .iter()
            .try_for_each(|call| bridge(call, Moment::After))?;
    }
    submitted
}

/// Requires that the call is in the group's `capture`, or in none, both when it was recorded and now.
fn prepare(call: &Call<'_>, capture: Option<u64>) -> Result<()> {
    bind(&call.comm.core.context)?;
    let graph = call.comm.foreign_graph()?;
    if call.capture != capture || graph.as_ref().map(ForeignGraph::id) != capture {
        return Err(gpucomm_buffer::Error::Capturing.into());
    }
    graph.map_or(Ok(()), |graph| call.comm.enter_graph(&graph))
}

enum Moment {
    Before,
    After,
}

/// Leases order cudarc's stream, so a stream borrowed from another framework is ordered against that.
fn bridge(call: &Call<'_>, direction: Moment) -> Result<()> {
    let (op_stream, own) = (&call.comm.op_stream, call.comm.stream().cu_stream());
    if op_stream.raw == own || !call.is_tracked {
        return Ok(());
    }
    let (first, then) = match direction {
        Moment::Before => (own, op_stream.raw),
        Moment::After => (op_stream.raw, own),
    };
    // SAFETY: both streams are live and in the communicator's context.
    Ok(unsafe { order(op_stream.stream.context(), first, then) }?)
}

/// NCCL copies a transfer to oneself only if both halves are in one group, and trusts their sizes.
fn check_transfers_to_self(calls: &[Call<'_>]) -> Result<()> {
    for core in in_lock_order(users(calls)) {
        let sizes = |sends: bool| {
            calls.iter().filter_map(move |call| {
                let is_wanted = match call.kind {
                    Kind::Send(peer) => sends && peer == core.rank,
                    Kind::Recv(peer) => !sends && peer == core.rank,
                    _ => false,
                };
                let is_ours = std::ptr::eq(&*call.comm.core, core);
                (is_wanted && is_ours).then_some((call.count, call.data_type))
            })
        };
        if !sizes(true).eq(sizes(false)) {
            let problem = "each send to this rank itself needs a receive of the same length and \
                           type in the same group";
            return Err(Error::usage("send", problem));
        }
        // Its part for this rank would join the same queues, and shift the pairs.
        let shares_queues = |call: &&Call<'_>| {
            std::ptr::eq(&*call.comm.core, core)
                && call.kind.is_made_of_transfers()
                && !call.kind.is_transfer()
        };
        if let Some(other) = sizes(true).next().and(calls.iter().find(shares_queues)) {
            let problem = "a send to this rank itself cannot share its group; use two groups";
            return Err(Error::usage(other.name, problem));
        }
    }
    Ok(())
}

/// The communicator of each call.
fn users<'a>(calls: &[Call<'a>]) -> impl Iterator<Item = &'a Core> + Clone {
    calls.iter().map(|call| &*call.comm.core)
}

/// # Safety
///
/// As for [`Call::issue`], but a call that bypasses NCCL needs no group.
#[inline(always)]
unsafe fn issue(call: &Call<'_>, stream: CUstream) -> Result<Status> {
    // SAFETY: the caller's promises cover both.
    unsafe {
        match trivial::bypasses_nccl(call) {
            true => trivial::issue(&call.spill(), stream).map(|()| Status::Done),
            false => call.issue(stream),
        }
    }
}

/// # Safety
///
/// Every communicator of `calls` is locked and active.
unsafe fn issue_group(calls: &[Call<'_>], purpose: Purpose) -> Result<Duration> {
    let spans_communicators = in_lock_order(users(calls)).nth(1).is_some();
    let stream_of = |call: &Call<'_>| match purpose {
        Purpose::Capture(stream) => stream,
        _ => call.comm.op_stream.raw,
    };
    // In a group of several calls, NCCL's wait for each other at once, and a substitute's could not.
    if let ([call], Purpose::Launch | Purpose::Capture(_)) = (calls, purpose)
        && let Some((substitute, collective, taken)) = call.substituted()
    {
        // As with registered memory, a call that differs must never run.
        let core = &call.comm.core;
        match purpose {
            _ if !taken.reaches_peers => {}
            Purpose::Launch => core.channel.await_agreement()?,
            _ => core.has_registered.store(true, Ordering::Relaxed),
        }
        // SAFETY: the call's buffers are leased, and its stream follows the last such kernel.
        unsafe { substitute.launch(&collective, stream_of(call)) }?;
        return Ok(Duration::ZERO);
    }
    let issue_all = || {
        calls.iter().try_for_each(|call| {
            let stream = stream_of(call);
            if spans_communicators {
                // NCCL reads a default stream as that of the current context.
                bind(&call.comm.core.context)?;
            }
            // SAFETY: the caller holds the locks, the stream is live, and a group is open unless
            // every call bypasses NCCL.
            unsafe { issue(call, stream) }.map(drop)
        })
    };
    if calls.iter().all(trivial::bypasses_nccl) {
        return issue_all().map(|()| Duration::ZERO);
    }
    let library = calls[0].comm.core.raw.library;
    let end = library.ncclGroupEnd()?;
    let simulate = match purpose {
        Purpose::Estimate => Some(library.ncclGroupSimulateEnd()?),
        _ => None,
    };
    // SAFETY: the group is ended below on every path, and no user code runs before that.
    status_of(library, "ncclGroupStart", unsafe {
        library.ncclGroupStart()?()
    })?;
    let issued = issue_all();
    let mut info = ncclSimInfo_t::new(library.version());
    // SAFETY: this thread opened the group, and `info` is initialized.
    let status = unsafe { simulate.map_or_else(|| end(), |simulate| simulate(&mut info)) };
    issued?;
    if status_of(library, "ncclGroupEnd", status)? == Status::InProgress {
        for core in in_lock_order(users(calls)) {
            // SAFETY: the caller holds the locks.
            unsafe { wait_for_launch(core, "ncclGroupEnd") }?;
        }
    }
    Ok(Duration::try_from_secs_f32(info.estimatedTime / 1e6).unwrap_or_default())
}

/// Waits until a non-blocking communicator has launched its work, so that leases may end.
///
/// # Safety
///
/// The communicator is locked and active.
#[cold]
unsafe fn wait_for_launch(core: &Core, name: &'static str) -> Result<()> {
    // SAFETY: the caller holds the lock.
    unsafe {
        core.raw
            .poll_until_done(name, ncclResult_t::ncclInProgress, || core.check_own())
    }
}

/// Gives up an operation that peers may be waiting for, and returns the best account of why. The
/// caller holds no lock.
#[cold]
pub(crate) fn abandon<'a>(
    cores: impl IntoIterator<Item = &'a Core, IntoIter: Clone>,
    error: Error,
) -> Error {
    let cores = cores.into_iter();
    let error = in_lock_order(cores.clone()).fold(error, |error, core| core.fail(error));
    // Until it has stopped, a thread of NCCL's may launch work on buffers about to be freed.
    for core in in_lock_order(cores).filter(|core| core.raw.is_owned) {
        if core.raw.is_nonblocking.load(Ordering::Relaxed) {
            let _stuck = core.channel.uninterruptible("a non-blocking launch");
            while !core.raw.await_stop(Stop::Operations) {}
        }
    }
    error
}
