//! What happens to a job when its process forks or exits.

use std::{
    ffi::{c_int, c_void},
    io::Write,
    mem::MaybeUninit,
    os::fd::{AsRawFd, RawFd},
    sync::{
        Mutex, MutexGuard, Once, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use crate::{Error, Result};

static FORKED: AtomicBool = AtomicBool::new(false);

static HOOKS: Mutex<Vec<fn()>> = Mutex::new(Vec::new());

/// One bit for each descriptor that a forked child closes. A fork handler can take no lock.
static CLOSE_ON_FORK: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];

/// Whether this process is a child that was forked after the first use of this crate.
#[inline]
pub fn forked() -> bool {
    FORKED.load(Relaxed)
}

#[inline]
pub(crate) fn refuse_fork() -> Result<()> {
    if forked() { Err(Error::Forked) } else { Ok(()) }
}

/// Starts to watch for forks, and fails if one has already happened.
pub(crate) fn watch_forks() -> Result<()> {
    extern "C" fn in_child() {
        FORKED.store(true, Relaxed);
        for (index, word) in CLOSE_ON_FORK.iter().enumerate() {
            let mut bits = word.swap(0, Relaxed);
            while bits != 0 {
                // SAFETY: a set bit marks an open socket. Its owner is a thread that the child
                // does not have, so nothing here uses or closes the descriptor again.
                unsafe { libc::close(index as RawFd * 64 + bits.trailing_zeros() as RawFd) };
                bits &= bits - 1;
            }
        }
    }
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        // SAFETY: the handler uses only atomics and `close`, which are async-signal-safe.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
    refuse_fork()
}

/// Keeps a socket out of forked children. A data loader that outlived its killed rank would
/// otherwise hold the connection open, and hide the death.
///
/// It must be dropped before the socket, and stay on a thread that runs no code of the user's.
pub(crate) struct CloseOnFork(usize);

impl CloseOnFork {
    pub fn new(socket: &impl AsRawFd) -> Self {
        let fd = socket.as_raw_fd() as usize;
        if let Some(word) = CLOSE_ON_FORK.get(fd / 64) {
            word.fetch_or(1 << (fd % 64), Relaxed);
        }
        Self(fd)
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        if let Some(word) = CLOSE_ON_FORK.get(self.0 / 64) {
            word.fetch_and(!(1 << (self.0 % 64)), Relaxed);
        }
    }
}

/// Runs `hook` when this process, and not a forked child, exits. Later hooks run first.
pub(crate) fn at_exit(hook: fn()) {
    extern "C" fn run_last() {
        run_last_hook();
    }
    let mut hooks = lock(&HOOKS);
    // SAFETY: `run_last` touches only statics, which outlive every exit handler.
    if unsafe { libc::atexit(run_last) } == 0 {
        hooks.push(hook);
    }
}

/// Returns whether there was one.
fn run_last_hook() -> bool {
    let hook = if forked() { None } else { lock(&HOOKS).pop() };
    hook.map(|hook| hook()).is_some()
}

/// As [`at_exit`], for a hook that is told the exit status.
pub(crate) fn at_exit_with_status(hook: fn(i32)) {
    unsafe extern "C" {
        fn on_exit(function: unsafe extern "C" fn(c_int, *mut c_void), with: *mut c_void) -> c_int;
    }
    unsafe extern "C" fn run(status: c_int, hook: *mut c_void) {
        if !forked() {
            // SAFETY: the argument is the function that was registered below.
            let hook = unsafe { std::mem::transmute::<*mut c_void, fn(i32)>(hook) };
            hook(status & 0xff);
        }
    }
    stay_loaded();
    // SAFETY: `run` gets the argument that it expects, and the code of both stays loaded.
    unsafe { on_exit(run, hook as *mut c_void) };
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

/// Ends an exit that is under way. Of the handlers that remain, only this crate's run.
pub(crate) fn cut_exit_short(status: i32) -> ! {
    while run_last_hook() {}
    // SAFETY: flushing all C streams and ending the process have no preconditions.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(status)
    }
}

/// Ends the process without exit handlers, which would wait for a GPU that is stuck.
pub(crate) fn exit_now() -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(1) }
}

/// Writes a line to standard error in one piece, so that ranks do not interleave.
pub(crate) fn tell_user(rank: usize, message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("gpucomm[{rank}]: {message}\n").as_bytes());
}

/// Logs a warning, or prints it if no subscriber would.
pub(crate) fn warn_user(rank: usize, message: &str) {
    if !tracing::enabled!(tracing::Level::WARN) {
        tell_user(rank, message);
    }
    tracing::warn!(rank, "{message}");
}

pub(crate) fn host_name() -> String {
    let mut name = [0u8; 256];
    // SAFETY: the length passed is within the buffer.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(name).into_owned()
}

/// Locks in spite of poison: failures must still be reported while a thread panics.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
