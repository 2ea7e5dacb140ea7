//! `CUresult` values and their names.

use std::ffi::c_char;

use crate::ffi::{Out, Status};

macro_rules! statuses {
    ($($name:ident = $value:literal $text:literal)*) => {
        $(#[allow(dead_code, reason = "some only have to be named when injected")]
        pub const $name: Status = $value;)*

        /// The name and the description, both ending in a NUL.
        fn describe(status: Status) -> (&'static str, &'static str) {
            match status {
                0 => ("CUDA_SUCCESS\0", "no error\0"),
                $($value => (concat!("CUDA_ERROR_", stringify!($name), "\0"), concat!($text, "\0")),)*
                _ => ("CUDA_ERROR_UNKNOWN\0", "unknown error\0"),
            }
        }
    };
}

statuses! {
    INVALID_VALUE = 1 "invalid argument"
    OUT_OF_MEMORY = 2 "out of memory"
    NOT_INITIALIZED = 3 "the driver is not initialized"
    NO_DEVICE = 100 "no CUDA device was found"
    INVALID_DEVICE = 101 "no such device"
    INVALID_CONTEXT = 201 "no valid context"
    OPERATING_SYSTEM = 304 "a system call failed"
    INVALID_HANDLE = 400 "invalid handle"
    ILLEGAL_STATE = 401 "not allowed in the present state"
    NOT_FOUND = 500 "not found"
    NOT_READY = 600 "not finished yet"
    ILLEGAL_ADDRESS = 700 "illegal memory access; the simulator has printed the details"
    HOST_MEMORY_ALREADY_REGISTERED = 712 "the memory is pinned already"
    LAUNCH_FAILED = 719 "an operation failed; the simulator has printed the details"
    NOT_PERMITTED = 800 "not permitted"
    NOT_SUPPORTED = 801 "the simulator does not support this call"
    STREAM_CAPTURE_UNSUPPORTED = 900 "not allowed during a capture"
    STREAM_CAPTURE_INVALIDATED = 901 "an earlier error spoilt the capture"
    STREAM_CAPTURE_MERGE = 902 "two captures would merge"
    STREAM_CAPTURE_UNJOINED = 904 "the capture has work that was not joined"
    STREAM_CAPTURE_ISOLATION = 905 "a capture cannot depend on work outside it"
    STREAM_CAPTURE_IMPLICIT = 906 "the legacy stream would depend on a capture"
    CAPTURED_EVENT = 907 "the event was recorded in a capture"
    STREAM_CAPTURE_WRONG_THREAD = 908 "another thread began the capture"
}

fn answer(out: Out<*const c_char>, text: &'static str) -> Status {
    out.set(text.as_ptr().cast()).map_or(INVALID_VALUE, |()| 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: Status, name: Out<*const c_char>) -> Status {
    answer(name, describe(status).0)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(status: Status, text: Out<*const c_char>) -> Status {
    answer(text, describe(status).1)
}
