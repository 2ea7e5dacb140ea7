//! Contexts, and which one is current on each thread.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::sync::Mutex;

use super::status::INVALID_CONTEXT;
use super::{call, device};
use crate::engine::{self, ContextId, Flavor, StreamId};
use crate::ffi::{Failure, Out, Result, Status, lock, new_handle};

#[derive(Clone, Copy)]
pub struct Context {
    pub id: ContextId,
    pub device: usize,
    pub legacy_stream: StreamId,
    primary: bool,
    references: usize,
}

/// A primary context keeps its handle while it is released, so entries stay.
static CONTEXTS: Mutex<BTreeMap<ContextId, Context>> = Mutex::new(BTreeMap::new());

thread_local! {
    static CURRENT: Cell<ContextId> = const { Cell::new(0) };
    static STACK: Cell<Vec<ContextId>> = const { Cell::new(Vec::new()) };
}

pub fn get(id: ContextId) -> Result<Context> {
    let context = lock(&CONTEXTS)
        .get(&id)
        .copied()
        .filter(|context| context.references > 0);
    context.ok_or(Failure::quiet(INVALID_CONTEXT))
}

pub fn current() -> Result<Context> {
    get(CURRENT.get())
}

/// The current context, or else device 0's, as in libraries that use the CUDA runtime.
pub fn current_or_default() -> Result<Context> {
    current().or_else(|_| {
        CURRENT.set(primary(0)?.id);
        current()
    })
}

/// A device's primary context, retained for good as the CUDA runtime does.
pub fn primary(device: c_int) -> Result<Context> {
    device::initialize()?;
    get(retain(device, true)?)
}

fn retain(ordinal: c_int, primary: bool) -> Result<ContextId> {
    device::physical(ordinal)?;
    let device = ordinal as usize;
    let mut contexts = lock(&CONTEXTS);
    let mut all = contexts.values_mut();
    if let Some(context) =
        all.find(|context| primary && context.primary && context.device == device)
    {
        context.references += 1;
        return Ok(context.id);
    }
    let id = new_handle();
    let legacy_stream = engine::lock().create(id, Flavor::Legacy, 0);
    contexts.insert(
        id,
        Context {
            id,
            device,
            legacy_stream,
            primary,
            references: 1,
        },
    );
    Ok(id)
}

fn release(which: impl Fn(&Context) -> bool) -> Result {
    let mut contexts = lock(&CONTEXTS);
    let context = contexts
        .values_mut()
        .find(|context| context.references > 0 && which(context));
    let context = context.ok_or(Failure::new(INVALID_CONTEXT, "the context is not retained"))?;
    context.references -= 1;
    if context.references == 0 {
        engine::lock().reset(context.id);
    }
    Ok(())
}

/// Waits for all of the context's streams.
pub fn synchronize(context: ContextId) -> Result {
    let mut engine = engine::lock();
    engine.captures.forbid_unsafe_call()?;
    let ends = engine.context_ends(context);
    drop(engine);
    engine::wait(context, ends)
}

fn push(id: ContextId) -> Result {
    get(id)?;
    let mut stack = STACK.take();
    stack.push(CURRENT.replace(id));
    STACK.set(stack);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<ContextId>, device: c_int) -> Status {
    call("cuDevicePrimaryCtxRetain", || {
        context.set(retain(device, true)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxGetState(
    device: c_int,
    flags: Out<c_uint>,
    is_active: Out<c_int>,
) -> Status {
    call("cuDevicePrimaryCtxGetState", || {
        device::physical(device)?;
        let is_it = |it: &Context| it.primary && it.device == device as usize && it.references > 0;
        flags.set(0)?;
        is_active.set(lock(&CONTEXTS).values().any(is_it).into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: c_int) -> Status {
    call("cuDevicePrimaryCtxRelease", || {
        release(|context| context.primary && context.device == device as usize)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v2(context: Out<ContextId>, _flags: c_uint, device: c_int) -> Status {
    call("cuCtxCreate", || {
        let id = retain(device, false)?;
        push(id).and(context.set(id))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v3(
    context: Out<ContextId>,
    _affinities: usize,
    _count: c_int,
    flags: c_uint,
    device: c_int,
) -> Status {
    cuCtxCreate_v2(context, flags, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v4(
    context: Out<ContextId>,
    _parameters: usize,
    flags: c_uint,
    device: c_int,
) -> Status {
    cuCtxCreate_v2(context, flags, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(id: ContextId) -> Status {
    call("cuCtxDestroy", || {
        release(|context| !context.primary && context.id == id)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<ContextId>) -> Status {
    call("cuCtxGetCurrent", || context.set(CURRENT.get()))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(id: ContextId) -> Status {
    call("cuCtxSetCurrent", || {
        if id != 0 && !lock(&CONTEXTS).contains_key(&id) {
            return Err(Failure::quiet(INVALID_CONTEXT));
        }
        CURRENT.set(id);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(id: ContextId) -> Status {
    call("cuCtxPushCurrent", || push(id))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(popped: Option<&mut ContextId>) -> Status {
    call("cuCtxPopCurrent", || {
        let id = current()?.id;
        let mut stack = STACK.take();
        CURRENT.set(stack.pop().unwrap_or(0));
        STACK.set(stack);
        if let Some(popped) = popped {
            *popped = id;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<c_int>) -> Status {
    call("cuCtxGetDevice", || device.set(current()?.device as c_int))
}

/// The flags choose how a thread waits, and here it always sleeps.
#[unsafe(no_mangle)]
extern "C" fn cuCtxSetFlags(_flags: c_uint) -> Status {
    call("cuCtxSetFlags", || current().map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    call("cuCtxSynchronize", || synchronize(current()?.id))
}
