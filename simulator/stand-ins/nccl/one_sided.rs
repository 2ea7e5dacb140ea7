//! Put, signal and wait.
//!
//! A put's data lands when the target waits for its signal, which is the latest that NCCL allows.

use std::ffi::{c_int, c_uint};
use std::sync::Arc;

use super::communicator::Communicator;
use super::group::{self, Role};
use super::memory::{WINDOWS, owned};
use super::{INVALID_ARGUMENT, call_since, reduction};
use crate::cuda::stream::Handle;
use crate::ffi::{In, Result, Status, ensure};
use crate::mail;
use crate::memory::{self, Address};
use crate::settings::Version;
use crate::task::Task;

const SINCE: Version = Version(2, 29, 2);

/// One counter of signals between this rank and a peer.
#[derive(Clone, Copy)]
#[repr(C)]
struct Signal {
    peer: c_int,
    index: c_int,
    context: c_int,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Wait {
    count: c_int,
    signal: Signal,
}

impl Signal {
    fn check(self, communicator: &Communicator) -> Result<usize> {
        let config = communicator.config;
        ensure!(
            (0..config.signals).contains(&self.index),
            INVALID_ARGUMENT,
            "no signal has the index {}",
            self.index
        );
        ensure!(
            (0..config.contexts).contains(&self.context),
            INVALID_ARGUMENT,
            "no context has the index {}",
            self.context
        );
        communicator.check_rank(self.peer)
    }
}

/// Sends `len` bytes at `source` to the peer's `target`, with a signal.
fn put(
    name: &'static str,
    communicator: Arc<Communicator>,
    signal: Signal,
    (source, target, len): (Address, Address, usize),
    stream: Handle,
) -> Result {
    let series = (
        "signal",
        communicator.rank(),
        signal.check(&communicator)?,
        signal.index,
        signal.context,
    );
    let sender = communicator.clone();
    let task = Task::immediate(name, move || {
        let message = [&target.to_ne_bytes()[..], &memory::read(source, len)?].concat();
        mail::post([sender.next(series, "send")], &message)
    });
    group::launch(&communicator, stream, Role::Ordered, Vec::new(), task, None)
}

#[unsafe(no_mangle)]
extern "C" fn ncclPutSignal(
    source: Address,
    count: usize,
    element: c_int,
    peer: c_int,
    window: usize,
    offset: usize,
    index: c_int,
    context: c_int,
    flags: c_uint,
    handle: usize,
    stream: Handle,
) -> Status {
    call_since(SINCE, "ncclPutSignal", || {
        ensure!(flags == 0, INVALID_ARGUMENT, "the flags must be 0");
        let communicator = Communicator::active(handle)?;
        let len = count.saturating_mul(reduction::element(element)?.size());
        communicator.check_buffer(source, len)?;
        let (start, room) =
            owned(&WINDOWS, window, &communicator)?.ranks[communicator.check_rank(peer)?];
        ensure!(
            offset.saturating_add(len) <= room,
            INVALID_ARGUMENT,
            "out of bounds: {len} bytes at offset {offset} of a window of {room} bytes"
        );
        let signal = Signal {
            peer,
            index,
            context,
        };
        put(
            "ncclPutSignal",
            communicator,
            signal,
            (source, start + offset, len),
            stream,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclSignal(
    peer: c_int,
    index: c_int,
    context: c_int,
    flags: c_uint,
    handle: usize,
    stream: Handle,
) -> Status {
    call_since(SINCE, "ncclSignal", || {
        ensure!(flags == 0, INVALID_ARGUMENT, "the flags must be 0");
        let signal = Signal {
            peer,
            index,
            context,
        };
        put(
            "ncclSignal",
            Communicator::active(handle)?,
            signal,
            (0, 0, 0),
            stream,
        )
    })
}

async fn wait(communicator: Arc<Communicator>, waits: Vec<Wait>) -> Result {
    for Wait { count, signal } in waits {
        let series = (
            "signal",
            signal.peer as usize,
            communicator.rank(),
            signal.index,
            signal.context,
        );
        for _ in 0..count {
            let message = mail::take(communicator.next(series, "receive")).await?;
            let (target, data) = message.split_first_chunk().expect("posted by `put`");
            memory::write(Address::from_ne_bytes(*target), data)?;
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ncclWaitSignal(
    count: c_int,
    waits: In<Wait>,
    handle: usize,
    stream: Handle,
) -> Status {
    call_since(SINCE, "ncclWaitSignal", || {
        let communicator = Communicator::active(handle)?;
        ensure!(count > 0, INVALID_ARGUMENT, "there is nothing to wait for");
        let waits = waits.first(count as usize)?;
        for one in &waits {
            ensure!(
                one.count > 0,
                INVALID_ARGUMENT,
                "a wait for {} signals",
                one.count
            );
            one.signal.check(&communicator)?;
        }
        let waiter = communicator.clone();
        let task = Task::new("ncclWaitSignal", move || {
            wait(waiter.clone(), waits.clone())
        });
        group::launch(&communicator, stream, Role::Ordered, Vec::new(), task, None)
    })
}
