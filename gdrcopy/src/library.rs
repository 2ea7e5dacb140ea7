//! The one way into the C library.

use std::ffi::c_int;
use std::io;
use std::ops::Deref;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use gdrcopy_sys::Library;
use parking_lot::{Mutex, MutexGuard};

use crate::{Error, Result};

static FORKED: AtomicBool = AtomicBool::new(false);

/// The library, with the right to call it. It has unguarded state that all its handles share.
pub(crate) struct Locked {
    library: &'static Library,
    _guard: MutexGuard<'static, ()>,
}

impl Deref for Locked {
    type Target = Library;

    fn deref(&self) -> &Library {
        self.library
    }
}

pub(crate) fn lock() -> Result<Locked> {
    static CALLS: Mutex<()> = Mutex::new(());
    static WATCH_FORKS: Once = Once::new();
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores to an atomic, which is allowed after `fork`.
    WATCH_FORKS.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    refuse_fork()?;
    Ok(Locked {
        library: gdrcopy_sys::load()?,
        _guard: CALLS.lock(),
    })
}

/// A child has no mappings, shares its parent's pins, and may have inherited the lock held.
#[inline]
pub(crate) fn refuse_fork() -> Result<()> {
    if FORKED.load(Ordering::Relaxed) {
        Err(Error::Forked)
    } else {
        Ok(())
    }
}

/// Every status is an `errno` value.
pub(crate) fn check(call: &'static str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::Call {
            call,
            cause: io::Error::from_raw_os_error(status),
        }),
    }
}

/// Reports the outcome of a release in `Drop`, and says whether it worked.
pub(crate) fn released(what: &str, outcome: Result<()>) -> bool {
    match &outcome {
        Ok(()) | Err(Error::Forked) => {}
        Err(error) => tracing::warn!(%error, "leaking a GDRCopy {what}"),
    }
    outcome.is_ok()
}
