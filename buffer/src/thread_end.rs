//! The end of a thread that has used its per-thread stream.
//!
//! CUDA destroys that stream as the thread ends, and waits for its work. That wait can hang for good
//! if the work is tied to other streams and other threads call CUDA meanwhile. A thread that has
//! polled its stream until it is idle leaves CUDA nothing to wait for.

use std::cell::OnceCell;
use std::ffi::{CStr, c_int, c_void};
use std::time::Duration;
use std::{mem, ptr, thread};

use cudarc::driver::sys::{self, CUresult, CUstream, CUstreamCaptureMode};

const POLL_INTERVAL: Duration = Duration::from_micros(100);

struct Drain(CUstream);

impl Drop for Drain {
    fn drop(&mut self) {
        if is_inside_exit() {
            return;
        }
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` is writable. In any other mode a query would spoil another thread's capture.
        let _ = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
        // SAFETY: the handle is valid on every thread. Without a context the call fails.
        while unsafe { sys::cuStreamQuery(self.0) } == CUresult::CUDA_ERROR_NOT_READY {
            thread::sleep(POLL_INTERVAL);
        }
    }
}

/// `exit` runs the destructors of its thread before any handler, so only the stack tells it from the
/// end of a thread. A process that exits must not wait for its peers.
fn is_inside_exit() -> bool {
    let mut frames = [ptr::null_mut::<c_void>(); 32];
    // SAFETY: there is room for that many addresses.
    let depth = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as c_int) };
    frames.iter().take(depth as usize).any(|returns_to| {
        // SAFETY: `dladdr` takes any address, and gives a terminated name or none. Zeros are valid.
        unsafe {
            let mut info: libc::Dl_info = mem::zeroed();
            libc::dladdr(returns_to.wrapping_byte_sub(1), &mut info);
            !info.dli_sname.is_null() && CStr::from_ptr(info.dli_sname) == c"exit"
        }
    })
}

/// Makes this thread wait for its per-thread stream before it ends. CUDA has been called on it, so
/// the wait comes before any destructor of CUDA's.
pub(crate) fn drain_at_end(per_thread: CUstream) {
    thread_local!(static DRAIN: OnceCell<Drain> = const { OnceCell::new() });
    let _ = DRAIN.try_with(|drain| _ = drain.get_or_init(|| Drain(per_thread)));
}
