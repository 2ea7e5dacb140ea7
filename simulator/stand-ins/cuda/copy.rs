//! Copies, fills, and the stream operations that write or wait for one word.
//!
//! As in CUDA, a copy from ordinary host memory takes its data before it returns, and a copy to
//! ordinary host memory waits for the stream. Copies with pinned memory are truly asynchronous.

use std::ffi::c_uint;
use std::sync::atomic::{AtomicU32, Ordering};

use super::call;
use super::status::{INVALID_VALUE, NOT_SUPPORTED};
use super::stream::Handle;
use crate::doorbell;
use crate::ffi::{In, Out, Result, Status, ensure};
use crate::memory::{self, Address};
use crate::task::{self, Task};

/// The driver refuses a bad range at once. A range that is freed later faults when it is used.
fn check(address: Address, len: usize) -> Result {
    memory::check(address, len).map_err(|failure| failure.with_status(INVALID_VALUE))
}

fn on_device(
    name: &'static str,
    target: Address,
    source: Address,
    len: usize,
    stream: Handle,
) -> Result {
    check(target, len).and(check(source, len))?;
    stream.submit(Task::immediate(name, move || {
        memory::copy(target, source, len)
    }))
}

fn to_device(
    name: &'static str,
    target: Address,
    source: In<u8>,
    len: usize,
    stream: Handle,
) -> Result {
    if memory::containing(source.address()).is_some() {
        return on_device(name, target, source.address(), len, stream);
    }
    check(target, len)?;
    let data = source.first(len)?;
    stream.submit(Task::immediate(name, move || memory::write(target, &data)))
}

fn to_host(
    name: &'static str,
    target: Out<u8>,
    source: Address,
    len: usize,
    stream: Handle,
) -> Result {
    if len == 0 || memory::containing(target.address()).is_some() {
        return on_device(name, target.address(), source, len, stream);
    }
    check(source, len)?;
    stream.synchronize()?;
    target.fill(&memory::read(source, len)?)
}

fn fill(
    name: &'static str,
    target: Address,
    element: &[u8],
    count: usize,
    stream: Handle,
) -> Result {
    check(target, count.saturating_mul(element.len()))?;
    ensure!(
        target.is_multiple_of(element.len()),
        INVALID_VALUE,
        "{target:#x} is misaligned"
    );
    let element = element.to_vec();
    stream.submit(Task::immediate(name, move || {
        memory::write(target, &element.repeat(count))
    }))
}

/// Runs an entry point that works on the legacy stream and waits for it.
fn blocking(name: &'static str, body: impl FnOnce(&'static str, Handle) -> Result) -> Status {
    call(name, || {
        body(name, Handle::LEGACY).and_then(|()| Handle::LEGACY.synchronize())
    })
}

fn queued(name: &'static str, body: impl FnOnce(&'static str) -> Result) -> Status {
    call(name, || body(name))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyHtoDAsync_v2(
    target: Address,
    source: In<u8>,
    len: usize,
    stream: Handle,
) -> Status {
    queued("cuMemcpyHtoDAsync", |name| {
        to_device(name, target, source, len, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyHtoD_v2(target: Address, source: In<u8>, len: usize) -> Status {
    blocking("cuMemcpyHtoD", |name, stream| {
        to_device(name, target, source, len, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoHAsync_v2(
    target: Out<u8>,
    source: Address,
    len: usize,
    stream: Handle,
) -> Status {
    queued("cuMemcpyDtoHAsync", |name| {
        to_host(name, target, source, len, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoH_v2(target: Out<u8>, source: Address, len: usize) -> Status {
    blocking("cuMemcpyDtoH", |name, stream| {
        to_host(name, target, source, len, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(
    target: Address,
    source: Address,
    len: usize,
    stream: Handle,
) -> Status {
    queued("cuMemcpyDtoDAsync", |name| {
        on_device(name, target, source, len, stream)
    })
}

/// Despite its name, this does not wait.
#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoD_v2(target: Address, source: Address, len: usize) -> Status {
    queued("cuMemcpyDtoD", |name| {
        on_device(name, target, source, len, Handle::LEGACY)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyPeerAsync(
    target: Address,
    _target_context: usize,
    source: Address,
    _source_context: usize,
    len: usize,
    stream: Handle,
) -> Status {
    queued("cuMemcpyPeerAsync", |name| {
        on_device(name, target, source, len, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyAsync(target: Out<u8>, source: In<u8>, len: usize, stream: Handle) -> Status {
    queued("cuMemcpyAsync", |name| {
        match memory::containing(target.address()) {
            Some(_) => to_device(name, target.address(), source, len, stream),
            None => to_host(name, target, source.address(), len, stream),
        }
    })
}

macro_rules! fills {
    ($($name:ident $type:ty,)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(target: Address, value: $type, count: usize, stream: Handle) -> Status {
            queued(stringify!($name), |name| {
                fill(name, target, &value.to_ne_bytes(), count, stream)
            })
        }
    )*};
}

fills! {
    cuMemsetD8Async u8,
    cuMemsetD16Async u16,
    cuMemsetD32Async u32,
}

/// Despite its name, this does not wait.
#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8_v2(target: Address, value: u8, count: usize) -> Status {
    queued("cuMemsetD8", |name| {
        fill(name, target, &[value], count, Handle::LEGACY)
    })
}

fn check_word(address: Address) -> Result {
    ensure!(
        address.is_multiple_of(4),
        INVALID_VALUE,
        "{address:#x} is misaligned"
    );
    check(address, 4)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWriteValue32_v2(
    stream: Handle,
    address: Address,
    value: u32,
    _flags: c_uint,
) -> Status {
    queued("cuStreamWriteValue32", |name| {
        check_word(address)?;
        stream.submit(Task::immediate(name, move || {
            memory::word(address, |word: &AtomicU32| {
                word.store(value, Ordering::SeqCst)
            })?;
            doorbell::ring();
            Ok(())
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitValue32_v2(
    stream: Handle,
    address: Address,
    value: u32,
    flags: c_uint,
) -> Status {
    queued("cuStreamWaitValue32", |name| {
        check_word(address)?;
        ensure!(
            flags <= 1,
            NOT_SUPPORTED,
            "only the GEQ and EQ conditions are simulated"
        );
        let holds = move |word: &AtomicU32| {
            let lead = word.load(Ordering::SeqCst).wrapping_sub(value) as i32;
            (lead == 0 || flags == 0 && lead > 0).then_some(())
        };
        stream.submit(Task::new(name, move || {
            task::until(move || memory::word(address, holds).transpose())
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWriteValue32(
    stream: Handle,
    address: Address,
    value: u32,
    flags: c_uint,
) -> Status {
    cuStreamWriteValue32_v2(stream, address, value, flags)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitValue32(
    stream: Handle,
    address: Address,
    value: u32,
    flags: c_uint,
) -> Status {
    cuStreamWaitValue32_v2(stream, address, value, flags)
}
