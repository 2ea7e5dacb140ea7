//! The one exit hook, and ending the process.

use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    sync::{
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use parking_lot::Mutex;

use super::{Effect, effects, forked, output};
use crate::Error;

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

/// How long the message and the callback have before a stuck process is ended.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// Is given the exit status.
type Task = Box<dyn FnOnce(i32) -> Ending + Send>;

static TASKS: Mutex<Vec<Task>> = Mutex::new(Vec::new());

/// Runs `task` when this process, and not a forked child, exits. It comes before earlier tasks, and
/// before the exit handlers of every library that has started so far.
pub(crate) fn at_exit_with_status(task: impl FnOnce(i32) -> Ending + Send + 'static) {
    unsafe extern "C" {
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), with: *mut c_void) -> c_int;
    }
    TASKS.lock().push(Box::new(task));
    if Effect::ExitHook.is_enabled() {
        stay_loaded();
        // SAFETY: the hook touches only statics, and its code stays loaded.
        unsafe { on_exit(hook, std::ptr::null_mut()) };
    }
}

/// As [`at_exit_with_status`], for a task that lets the exit go on.
pub(crate) fn at_exit(task: fn()) {
    at_exit_with_status(move |_| {
        task();
        Ending::Clean
    });
}

/// Does what the exit hook would, for a program that has disabled [`Effect::ExitHook`]: it finishes
/// what drops have put off, and leaves every job. No handle can be used afterwards.
///
/// `status` is the one that the program is about to exit with. The result is the one to use in its
/// place, which is 1 if work has failed unnoticed.
pub fn finish(mut status: i32) -> i32 {
    while let Some(ending) = run_task(status) {
        if ending == Ending::Failed && status == 0 {
            status = 1;
        }
    }
    status
}

/// Runs the latest task, if one is left.
fn run_task(status: i32) -> Option<Ending> {
    let task = if forked() { None } else { TASKS.lock().pop() }?;
    // An exiting thread's thread-locals are gone, and tracing's subscribers panic without theirs.
    let thread = thread::Builder::new().spawn(move || task(status));
    let ending = thread.map_or(Ending::Clean, |thread| {
        thread.join().unwrap_or(Ending::Failed)
    });
    output::flush_messages();
    Some(ending)
}

/// Runs the latest task. If that cuts the exit short, the other tasks still run, but no handler of
/// another library does.
extern "C" fn hook(status: c_int, _: *mut c_void) {
    let status = status & 0xff;
    let status = match run_task(status) {
        _ if !Effect::Exit.is_enabled() => return,
        None | Some(Ending::Clean) => return,
        Some(Ending::Unfinished) => finish(status),
        Some(Ending::Failed) => finish(status.max(1)),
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

/// Gives up on a process that is stuck after `error`. If that ends it, `leave` runs first.
pub(crate) fn give_up_on_process(rank: usize, why: &str, error: Error, leave: impl FnOnce()) {
    static IS_ENDING: AtomicBool = AtomicBool::new(false);
    let ends = Effect::Exit.is_enabled();
    // The grace of several communicators runs out at once.
    if ends && IS_ENDING.swap(true, Ordering::Relaxed) {
        return;
    }
    let action = if ends {
        "ending this process"
    } else {
        "this process is stuck"
    };
    let message = format!("{action}, because {why}: {error}");
    // Standard error may be a full pipe, and the callback is the user's.
    let (sender, done) = mpsc::channel();
    drop(thread::Builder::new().spawn(move || {
        output::tell_user(rank, message);
        effects::stuck_callback().inspect(|callback| callback(&error));
        sender.send(())
    }));
    if ends {
        let _ = done.recv_timeout(LAST_WORDS);
        leave();
        output::flush_messages();
        // SAFETY: `_exit` has no preconditions. Exit handlers would wait for a GPU that is stuck.
        unsafe { libc::_exit(1) }
    }
}
