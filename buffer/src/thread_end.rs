//! The end of a thread that has used its per-thread stream.
//!
//! CUDA destroys that stream as the thread ends, and waits for its work. That wait can hang for good
//! if the work is tied to other streams and other threads call CUDA meanwhile. A thread that has
//! polled its stream until it is idle leaves CUDA nothing to wait for.

use std::cell::OnceCell;
use std::thread;
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult, CUstream};
use rustix::{process::getpid, thread::gettid};

const POLL_INTERVAL: Duration = Duration::from_micros(100);

struct Drain(CUstream);

impl Drop for Drain {
    fn drop(&mut self) {
        // The main thread comes here only as the process exits, which must not wait for peers.
        if gettid() == getpid() {
            return;
        }
        // SAFETY: the handle is valid on every thread. Without a context the call fails.
        while unsafe { sys::cuStreamQuery(self.0) } == CUresult::CUDA_ERROR_NOT_READY {
            thread::sleep(POLL_INTERVAL);
        }
    }
}

/// Makes this thread wait for its per-thread stream before it ends. CUDA has been called on it, so
/// the wait comes before any destructor of CUDA's.
pub(crate) fn drain_at_end(per_thread: CUstream) {
    thread_local!(static DRAIN: OnceCell<Drain> = const { OnceCell::new() });
    let _ = DRAIN.try_with(|drain| _ = drain.get_or_init(|| Drain(per_thread)));
}
