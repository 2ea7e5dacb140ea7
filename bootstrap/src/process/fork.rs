//! What happens to a job when its process forks.

use std::{
    os::fd::{AsRawFd, RawFd},
    sync::{
        Once,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use crate::{Error, Result};

static FORKED: AtomicBool = AtomicBool::new(false);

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

/// Starts to watch for forks.
pub(super) fn watch_forks() {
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
