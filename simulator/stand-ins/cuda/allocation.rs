//! Allocating, freeing and describing memory.

use std::ffi::{c_int, c_uint, c_void};

use super::status::{HOST_MEMORY_ALREADY_REGISTERED, INVALID_VALUE, NOT_FOUND, NOT_SUPPORTED};
use super::{call, context, stream};
use crate::engine;
use crate::ffi::{Failure, Out, Result, Status, ensure};
use crate::memory::{self, ALIGNMENT, Address, Kind};
use crate::settings::SETTINGS;
use crate::task::Task;

const DEVICE_KINDS: &[Kind] = &[Kind::Device, Kind::Pool, Kind::Managed];

fn allocate(kind: Kind, len: usize) -> Result<Address> {
    engine::lock().captures.forbid_unsafe_call()?;
    let device = context::current()?.device;
    if len == 0 && kind == Kind::Pinned {
        return Ok(0);
    }
    ensure!(len > 0, INVALID_VALUE, "the size is 0");
    memory::allocate(kind, device, len, ALIGNMENT)
}

/// Like the real calls, this first waits for the whole context.
fn free(address: Address, kinds: &[Kind]) -> Result {
    if address == 0 {
        return Ok(());
    }
    memory::check_start(address, kinds)?;
    engine::lock().captures.forbid_unsafe_call()?;
    let waited = context::synchronize(context::current()?.id);
    memory::free(address).and(waited)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<Address>, len: usize) -> Status {
    call("cuMemAlloc", || address.set(allocate(Kind::Device, len)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocManaged(address: Out<Address>, len: usize, _flags: c_uint) -> Status {
    call("cuMemAllocManaged", || {
        address.set(allocate(Kind::Managed, len)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: Out<Address>, len: usize, _flags: c_uint) -> Status {
    call("cuMemHostAlloc", || {
        address.set(allocate(Kind::Pinned, len)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(address: Out<Address>, len: usize) -> Status {
    call("cuMemAllocHost", || {
        address.set(allocate(Kind::Pinned, len)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostRegister_v2(start: *mut u8, len: usize, _flags: c_uint) -> Status {
    call("cuMemHostRegister", || {
        engine::lock().captures.forbid_unsafe_call()?;
        let (device, address) = (context::current()?.device, start as Address);
        ensure!(address > 0 && len > 0, INVALID_VALUE, "the range is empty");
        match memory::first_within(address..address + len) {
            Some(_) => Err(Failure::quiet(HOST_MEMORY_ALREADY_REGISTERED)),
            None => {
                memory::pin(start, len, device);
                Ok(())
            }
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(
    address: Out<Address>,
    host: Address,
    _flags: c_uint,
) -> Status {
    call("cuMemHostGetDevicePointer", || {
        let pinned = memory::containing(host).is_some_and(|found| found.kind == Kind::Pinned);
        ensure!(pinned, INVALID_VALUE, "{host:#x} is not pinned host memory");
        address.set(host)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: Address) -> Status {
    call("cuMemFree", || free(address, DEVICE_KINDS))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: Address) -> Status {
    call("cuMemFreeHost", || free(address, &[Kind::Pinned]))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(out: Out<Address>, len: usize, stream: stream::Handle) -> Status {
    call("cuMemAllocAsync", || {
        let stream = stream.resolve()?;
        let context = stream::context_of(stream)?;
        let mut engine = engine::lock();
        engine.health(context.id)?;
        if len == 0 {
            return out.set(0);
        }
        // A pool reuses what its stream is about to free.
        if len > memory::available(context.device) {
            engine.flush();
        }
        let address = memory::allocate(Kind::Pool, context.device, len, ALIGNMENT)?;
        if let Some(capture) = engine.captures.of(stream) {
            capture.allocations.push(address);
        }
        out.set(address)
    })
}

/// Memory that a graph allocates and frees itself, and so keeps for as long as it exists.
struct GraphMemory(Address);

impl Drop for GraphMemory {
    fn drop(&mut self) {
        if let Err(failure) = memory::free(self.0) {
            failure.report("cuGraphDestroy");
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: Address, stream: stream::Handle) -> Status {
    const NAME: &str = "cuMemFreeAsync";
    call(NAME, || {
        let stream = stream.resolve()?;
        if address == 0 {
            return Ok(());
        }
        memory::check_start(address, DEVICE_KINDS)?;
        let mut engine = engine::lock();
        let task = match engine.captures.of(stream) {
            Some(capture) => {
                ensure!(
                    capture.allocations.contains(&address),
                    INVALID_VALUE,
                    "a capture cannot free memory that it did not allocate"
                );
                let kept = GraphMemory(address);
                Task::immediate(NAME, move || {
                    let GraphMemory(address) = &kept;
                    memory::check(*address, 1)
                })
            }
            None => Task {
                is_free: true,
                ..Task::immediate(NAME, move || memory::free(address))
            },
        };
        engine.submit(stream, task)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Status {
    call("cuMemGetInfo", || {
        free.set(memory::available(context::current()?.device))?;
        total.set(SETTINGS.memory)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAddressRange_v2(
    start: Option<&mut Address>,
    len: Option<&mut usize>,
    address: Address,
) -> Status {
    call("cuMemGetAddressRange", || {
        let found = memory::containing(address).ok_or(Failure::quiet(NOT_FOUND))?;
        start.into_iter().for_each(|start| *start = found.address);
        len.into_iter().for_each(|len| *len = found.len);
        Ok(())
    })
}

const SYNC_MEMOPS: c_uint = 6;

fn unknown_attribute(attribute: c_uint) -> Failure {
    Failure::new(
        NOT_SUPPORTED,
        format!("pointer attribute {attribute} is not simulated"),
    )
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttribute(
    value: Out<c_void>,
    attribute: c_uint,
    address: Address,
) -> Status {
    call("cuPointerGetAttribute", || {
        let found = memory::containing(address).ok_or(Failure::quiet(INVALID_VALUE))?;
        let rdma = matches!(found.kind, Kind::Device | Kind::Library | Kind::Heap);
        match attribute {
            2 => value
                .cast()
                .set(if found.kind == Kind::Pinned { 1 } else { 2 } as c_uint), // MEMORY_TYPE
            3 => value.cast().set(address), // DEVICE_POINTER
            7 | 11 => value.cast().set(found.address), // BUFFER_ID, RANGE_START_ADDR
            8 => value.cast().set(c_uint::from(found.kind == Kind::Managed)), // IS_MANAGED
            9 => value.cast().set(found.device as c_int), // DEVICE_ORDINAL
            12 => value.cast().set(found.len), // RANGE_SIZE
            15 => value.cast().set(c_uint::from(rdma)), // IS_GPU_DIRECT_RDMA_CAPABLE
            17 => value.cast().set(usize::from(found.kind == Kind::Pool)), // MEMPOOL_HANDLE
            _ => Err(unknown_attribute(attribute)),
        }
    })
}

/// Only `cuMemAlloc`'s memory takes `SYNC_MEMOPS`. Synchronous calls here always behave as if it
/// were set.
#[unsafe(no_mangle)]
extern "C" fn cuPointerSetAttribute(_value: usize, attribute: c_uint, address: Address) -> Status {
    call("cuPointerSetAttribute", || {
        let found = memory::containing(address).ok_or(Failure::quiet(INVALID_VALUE))?;
        match (attribute, found.kind) {
            (SYNC_MEMOPS, Kind::Device) => Ok(()),
            (SYNC_MEMOPS, _) => Err(Failure::quiet(NOT_SUPPORTED)),
            _ => Err(unknown_attribute(attribute)),
        }
    })
}
