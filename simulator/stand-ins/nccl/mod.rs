//! NCCL's entry points.

mod collective;
mod communicator;
mod config;
mod group;
mod init;
mod lifecycle;
mod link;
mod memory;
mod one_sided;
mod reduction;
mod transfer;

use std::ffi::{CStr, c_char, c_int};
use std::sync::Mutex;

use crate::ffi::{self, Failure, Out, Result, Status, ensure, lock, unsupported};
use crate::settings::{SETTINGS, Version};

const UNHANDLED_CUDA_ERROR: Status = 1;
const INTERNAL_ERROR: Status = 3;
const INVALID_ARGUMENT: Status = 4;
const INVALID_USAGE: Status = 5;
const IN_PROGRESS: Status = 7;

/// As in NCCL, one buffer for the process, which callers read without a lock.
static LAST_ERROR: Mutex<[u8; 1024]> = Mutex::new([0; 1024]);

fn remember(failure: &Failure) {
    if let Some(why) = &failure.why {
        let mut last = lock(&LAST_ERROR);
        let len = why.len().min(last.len() - 1);
        last[len] = 0;
        last[..len].copy_from_slice(&why.as_bytes()[..len]);
    }
}

/// Runs the body of an entry point.
fn call(name: &'static str, body: impl FnOnce() -> Result) -> Status {
    let mut injected = true;
    let status = ffi::enter(name, || {
        injected = false;
        body().map_err(|failure| {
            remember(&failure);
            // The driver's statuses are mostly outside NCCL's range.
            let status = if failure.status > IN_PROGRESS {
                UNHANDLED_CUDA_ERROR
            } else {
                failure.status
            };
            failure.with_status(status)
        })
    });
    if injected && !crate::os::forked() {
        remember(&Failure::new(status, format!("injected fault in {name}")));
    }
    if status != 0 && status != IN_PROGRESS {
        group::spoil(status);
    }
    status
}

/// Runs the body of an entry point that the real library has had since `first`.
fn call_since(first: Version, name: &'static str, body: impl FnOnce() -> Result) -> Status {
    call(name, || {
        ensure!(
            SETTINGS.nccl >= first,
            INVALID_USAGE,
            "NCCL {} has no such function; it came in {first}",
            SETTINGS.nccl
        );
        body()
    })
}

/// As [`call_since`], for an entry point that reports success while its work is still in progress.
fn call_hastily(first: Version, name: &'static str, body: impl FnOnce() -> Result) -> Status {
    match call_since(first, name, body) {
        IN_PROGRESS => 0,
        status => status,
    }
}

fn cuda_failed(failure: Failure) -> Failure {
    let why = failure
        .why
        .unwrap_or_else(|| format!("CUDA error {}", failure.status));
    Failure::new(UNHANDLED_CUDA_ERROR, why)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(code: Out<c_int>) -> Status {
    let Version(major, minor, patch) = SETTINGS.nccl;
    let scale = if (major, minor) <= (2, 8) {
        1000
    } else {
        10000
    };
    call("ncclGetVersion", || {
        code.set(major * scale + minor * 100 + patch)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(status: Status) -> *const c_char {
    const TEXTS: [&CStr; 9] = [
        c"no error",
        c"unhandled cuda error",
        c"unhandled system error",
        c"internal error",
        c"invalid argument",
        c"invalid usage",
        c"remote process exited or there was a network error",
        c"operation in progress",
        c"timeout",
    ];
    TEXTS
        .get(status as usize)
        .unwrap_or(&c"unknown result code")
        .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_communicator: usize) -> *const c_char {
    lock(&LAST_ERROR).as_ptr().cast()
}

unsupported! {
    INVALID_USAGE;
    ncclParamBind ncclParamDumpAll ncclParamGet ncclParamGetAllParameterKeys ncclParamGetI16
    ncclParamGetI32 ncclParamGetI64 ncclParamGetI8 ncclParamGetParameter ncclParamGetStr
    ncclParamGetU16 ncclParamGetU32 ncclParamGetU64 ncclParamGetU8 ncclResetDebugInit
}
