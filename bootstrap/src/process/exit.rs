//! The one exit hook, and ending the process.

use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
};

use parking_lot::Mutex;

use super::forked;

/// How the work that was left to the exit has ended, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    /// The exit goes on.
    Clean,
    /// The library is still running. Its exit handlers may crash its own threads or wait for a
    /// stuck GPU, so the process ends without them.
    Unfinished,
    /// The same, and with status 1.
    Failed,
}

/// Is given the exit status.
type Task = Box<dyn FnOnce(i32) -> Ending + Send>;

static TASKS: Mutex<Vec<Task>> = Mutex::new(Vec::new());

/// Runs `task` when this process, and not a forked child, exits. It comes before earlier tasks, and
/// before the exit handlers of every library that has started so far.
pub(crate) fn at_exit_with_status(task: impl FnOnce(i32) -> Ending + Send + 'static) {
    unsafe extern "C" {
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), with: *mut c_void) -> c_int;
    }
    stay_loaded();
    let mut tasks = TASKS.lock();
    // SAFETY: the hook touches only statics, and its code stays loaded.
    if unsafe { on_exit(hook, std::ptr::null_mut()) } == 0 {
        tasks.push(Box::new(task));
    }
}

/// As [`at_exit_with_status`], for a task that lets the exit go on.
pub(crate) fn at_exit(task: fn()) {
    at_exit_with_status(move |_| {
        task();
        Ending::Clean
    });
}

/// Runs the latest task. If that cuts the exit short, the other tasks still run, but no handler of
/// another library does.
extern "C" fn hook(status: c_int, _: *mut c_void) {
    let status = status & 0xff;
    let tasks = std::iter::from_fn(|| if forked() { None } else { TASKS.lock().pop() });
    let mut endings = tasks.map(|task| task(status));
    let Some(first @ (Ending::Unfinished | Ending::Failed)) = endings.next() else {
        return;
    };
    let status = match (endings.fold(first, Ending::max), status) {
        (Ending::Failed, 0) => 1,
        _ => status,
    };
    // SAFETY: flushing all C streams and ending the process have no preconditions.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(status)
    }
}

/// Keeps this code in memory if it is part of a shared library. Unlike `atexit`, `on_exit` would
/// call into one that has been closed.
fn stay_loaded() {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `info` when it succeeds, and `RTLD_NOLOAD` runs no code.
    unsafe {
        if libc::dladdr(stay_loaded as *const c_void, info.as_mut_ptr()) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            libc::dlopen(info.assume_init().dli_fname, flags);
        }
    }
}

/// Ends the process without exit handlers, which would wait for a GPU that is stuck.
pub(crate) fn exit_now() -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(1) }
}
