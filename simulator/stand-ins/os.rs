//! The few system calls that `std` does not offer.

use std::ffi::{c_int, c_long, c_void};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;
use std::{io, ptr};

unsafe extern "C" {
    fn mmap(
        at: *mut c_void,
        len: usize,
        prot: c_int,
        flags: c_int,
        fd: c_int,
        offset: c_long,
    ) -> *mut c_void;
    fn munmap(at: *mut c_void, len: usize) -> c_int;
    fn syscall(number: c_long, ...) -> c_long;
    safe fn pthread_atfork(
        prepare: Option<extern "C" fn()>,
        parent: Option<extern "C" fn()>,
        child: Option<extern "C" fn()>,
    ) -> c_int;
    pub safe fn atexit(callback: extern "C" fn()) -> c_int;
    pub safe fn raise(signal: c_int) -> c_int;
    pub safe fn _exit(status: c_int) -> !;
}

pub const SIGKILL: c_int = 9;
const PROT_READ_WRITE: c_int = 3;
const MAP_SHARED: c_int = 1;
const MAP_PRIVATE_ANONYMOUS_NORESERVE: c_int = 0x4022;
const FUTEX_WAIT: c_int = 0;
const FUTEX_WAKE: c_int = 1;
#[cfg(target_arch = "x86_64")]
const SYS_FUTEX: c_long = 202;
#[cfg(target_arch = "aarch64")]
const SYS_FUTEX: c_long = 98;

/// Whether this process is a child made by `fork` since the first call. It has none of our threads,
/// and our locks may be held for ever.
pub fn forked() -> bool {
    static FORKED: AtomicBool = AtomicBool::new(false);
    static WATCH: Once = Once::new();
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
    }
    WATCH.call_once(|| _ = pthread_atfork(None, None, Some(in_child)));
    FORKED.load(Ordering::Relaxed)
}

/// Readable and writable pages, unmapped on drop.
pub struct Pages {
    start: *mut u8,
    len: usize,
    is_owned: bool,
}

// SAFETY: the type hands out only raw pointers.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    pub fn private(len: usize) -> io::Result<Self> {
        Self::map(len, MAP_PRIVATE_ANONYMOUS_NORESERVE, -1)
    }

    pub fn shared(file: &File, len: usize) -> io::Result<Self> {
        Self::map(len, MAP_SHARED, file.as_raw_fd())
    }

    /// The program's own memory, which it keeps valid for as long as it is pinned.
    pub fn borrowed(start: *mut u8, len: usize) -> Self {
        Self {
            start,
            len,
            is_owned: false,
        }
    }

    fn map(len: usize, flags: c_int, fd: c_int) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so no other mapping is replaced.
        let start = unsafe { mmap(ptr::null_mut(), len, PROT_READ_WRITE, flags, fd, 0) };
        if start as isize == -1 {
            return Err(io::Error::last_os_error());
        }
        let start = start.cast();
        Ok(Self {
            start,
            len,
            is_owned: true,
        })
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn fill(&self, len: usize, byte: u8) {
        // SAFETY: the range is cut to the mapping.
        unsafe { self.start.write_bytes(byte, len.min(self.len)) };
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: this value owns the mapping.
            unsafe { munmap(self.start.cast(), self.len) };
        }
    }
}

/// Sleeps while `word` holds `value`, for at most `limit`, which is under a second.
pub fn futex_wait(word: &AtomicU32, value: u32, limit: Duration) {
    let timespec: [c_long; 2] = [0, limit.subsec_nanos().into()];
    // SAFETY: both pointers outlive the call.
    unsafe {
        syscall(
            SYS_FUTEX,
            word.as_ptr(),
            FUTEX_WAIT,
            value,
            timespec.as_ptr(),
        )
    };
}

pub fn futex_wake_all(word: &AtomicU32) {
    // SAFETY: the pointer outlives the call.
    unsafe { syscall(SYS_FUTEX, word.as_ptr(), FUTEX_WAKE, c_int::MAX) };
}
