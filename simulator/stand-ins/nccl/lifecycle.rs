//! Pausing and ending a communicator.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::communicator::{COMMUNICATORS, Communicator, FOOTPRINT};
use super::{INVALID_ARGUMENT, INVALID_USAGE, call, call_since, group};
use crate::ffi::{Failure, Out, Result, Status, ensure, say};
use crate::settings::Version;
use crate::{engine, task};

fn drain(communicator: Arc<Communicator>) -> Result {
    group::perform(&communicator.clone(), async move {
        communicator.drain().await;
        Ok(())
    })
}

/// NCCL will not free a communicator, even to abort it, while a graph holds its operations.
fn wait_for_graphs(call: &str, communicator: &Communicator) {
    let mut warn_at = Some(Instant::now() + Duration::from_secs(2));
    task::block_on(task::until(|| {
        if Arc::strong_count(&communicator.graphs) == 1 {
            return Some(());
        }
        if warn_at.take_if(|at| *at < Instant::now()).is_some() {
            say(format_args!(
                "{call} blocks until the graphs that captured the communicator are destroyed"
            ));
        }
        engine::lock().flush();
        None
    }));
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(handle: usize) -> Status {
    call_since(Version(2, 14, 0), "ncclCommFinalize", || {
        let communicator = Communicator::ready(handle)?;
        ensure!(
            !communicator.is_revoked(),
            INVALID_USAGE,
            "the communicator is revoked"
        );
        ensure!(
            !communicator.finalized.swap(true, Ordering::SeqCst),
            INVALID_ARGUMENT,
            "the communicator is already finalized"
        );
        drain(communicator)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(handle: usize) -> Status {
    call("ncclCommDestroy", || {
        if handle != 0 {
            let communicator = Communicator::ready(handle)?;
            task::block_on(communicator.drain());
            wait_for_graphs("ncclCommDestroy", &communicator);
            COMMUNICATORS.remove(handle)?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(handle: usize) -> Status {
    call("ncclCommAbort", || {
        if handle != 0 {
            let communicator = COMMUNICATORS.remove(handle)?;
            communicator.aborted.store(true, Ordering::SeqCst);
            communicator.revoke();
            task::block_on(communicator.drain());
            wait_for_graphs("ncclCommAbort", &communicator);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRevoke(handle: usize, flags: c_int) -> Status {
    call_since(Version(2, 28, 7), "ncclCommRevoke", || {
        ensure!(flags == 0, INVALID_ARGUMENT, "the flags must be 0");
        let communicator = COMMUNICATORS.get(handle)?;
        let ended = communicator.is_revoked() || communicator.finalized.load(Ordering::SeqCst);
        ensure!(
            !ended,
            INVALID_ARGUMENT,
            "the communicator is already revoked or finalized"
        );
        communicator.revoke();
        drain(communicator)
    })
}

fn set_suspended(name: &'static str, handle: usize, suspended: bool) -> Result {
    let communicator = Communicator::ready(handle)?;
    ensure!(
        communicator.suspended.swap(suspended, Ordering::SeqCst) != suspended,
        INVALID_USAGE,
        "the communicator is {} suspended",
        if suspended { "already" } else { "not" }
    );
    group::perform(&communicator.clone(), async move {
        communicator.drain().await;
        communicator.host.compare(name, []).await.map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommSuspend(handle: usize, flags: c_int) -> Status {
    const MEMORY: c_int = 1;
    call_since(Version(2, 29, 7), "ncclCommSuspend", || {
        match flags & MEMORY {
            0 => Communicator::ready(handle).map(drop),
            _ => set_suspended("ncclCommSuspend", handle, true),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommResume(handle: usize) -> Status {
    call_since(Version(2, 29, 7), "ncclCommResume", || {
        set_suspended("ncclCommResume", handle, false)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommMemStats(handle: usize, statistic: c_int, value: Out<usize>) -> Status {
    call_since(Version(2, 29, 7), "ncclCommMemStats", || {
        let communicator = Communicator::ready(handle)?;
        value.set(match statistic {
            0 | 2 => FOOTPRINT / 2, // what can be suspended, and what cannot
            1 => communicator.suspended.load(Ordering::SeqCst).into(),
            3 => FOOTPRINT,
            _ => {
                return Err(Failure::new(
                    INVALID_ARGUMENT,
                    format!("{statistic} is no statistic"),
                ));
            }
        })
    })
}
