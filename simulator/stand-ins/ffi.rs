//! What every C entry point shares: statuses, pointer arguments and handles.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{fault, leaks, os};

pub type Status = c_int;
pub type Result<T = ()> = std::result::Result<T, Failure>;

/// A status for the caller and, where the status shows a mistake, words for the programmer.
#[derive(Clone, Debug)]
pub struct Failure {
    pub status: Status,
    pub why: Option<String>,
}

impl Failure {
    pub fn new(status: Status, why: impl Into<String>) -> Self {
        let why = Some(why.into());
        Self { status, why }
    }

    /// An answer that a correct program may get.
    pub fn quiet(status: Status) -> Self {
        Self { status, why: None }
    }

    /// The same words under another library's status.
    pub fn with_status(self, status: Status) -> Self {
        Self { status, ..self }
    }

    pub fn report(&self, call: &str) {
        if let Some(why) = &self.why {
            say(format_args!("{call}: {why}"));
        }
    }
}

/// Returns a [`Failure`] with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $status:expr, $($why:tt)+) => {
        if !$condition {
            return Err($crate::ffi::Failure::new($status, format!($($why)+)));
        }
    };
}
pub(crate) use ensure;

/// Prints a line in one write, so that ranks do not mix their lines.
pub fn say(message: impl Display) {
    let line = format!("gpucomm simulator: {message}\n");
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Runs the body of an entry point, unless a fault is injected there.
pub fn enter(name: &'static str, body: impl FnOnce() -> Result) -> Status {
    /// `CUDA_ERROR_NOT_INITIALIZED`, which the driver gives after `fork`, and an error to the rest.
    const FORKED: Status = 3;
    if os::forked() {
        return FORKED;
    }
    leaks::watch();
    match fault::inject(name).and_then(|()| body()) {
        Ok(()) => 0,
        Err(failure) => {
            failure.report(name);
            failure.status
        }
    }
}

/// Like [`enter`], for an entry point that returns a value and has no status.
pub fn enter_for<T>(name: &'static str, body: impl FnOnce() -> Result<T>) -> Option<T> {
    let mut value = None;
    enter(name, || body().map(|result| value = Some(result)));
    value
}

/// A result argument. Only C callers make one, and they promise that it is null or writable.
#[repr(transparent)]
pub struct Out<T>(*mut T);

// SAFETY: a call that writes its result later documents that the pointer must stay valid.
unsafe impl<T: Send> Send for Out<T> {}

impl<T> Out<T> {
    pub fn address(&self) -> usize {
        self.0 as usize
    }

    pub fn set(&self, value: T) -> Result {
        self.set_nth(0, value)
    }

    /// For an argument that the C API declares as an array of more than `index` elements.
    pub fn set_nth(&self, index: usize, value: T) -> Result {
        ensure!(!self.0.is_null(), 1, "a result pointer is null");
        // SAFETY: the type's invariant.
        unsafe { self.0.add(index).write_unaligned(value) };
        Ok(())
    }
}

impl Out<std::ffi::c_void> {
    /// For a result whose type another argument chooses.
    pub fn cast<T>(self) -> Out<T> {
        Out(self.0.cast())
    }
}

impl Out<u8> {
    /// For a buffer that the C API declares to be at least as long as `data`.
    pub fn fill(&self, data: &[u8]) -> Result {
        ensure!(!self.0.is_null(), 1, "a result pointer is null");
        // SAFETY: the type's invariant.
        unsafe { self.0.copy_from_nonoverlapping(data.as_ptr(), data.len()) };
        Ok(())
    }

    /// Writes a C string, cut to fit the caller's `capacity`.
    pub fn set_text(&self, text: &str, capacity: c_int) -> Result {
        ensure!(capacity > 0, 1, "no room for the text");
        let bytes = text.bytes().take(capacity as usize - 1).chain([0]);
        (0..).zip(bytes).try_for_each(|(i, b)| self.set_nth(i, b))
    }
}

/// An array argument. Only C callers make one, and they promise that it is null or readable for
/// the length that the C API gives it.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    /// A pointer that the caller has passed inside another argument.
    pub fn at(pointer: *const u8) -> Self {
        Self(pointer.cast())
    }

    pub fn address(&self) -> usize {
        self.0 as usize
    }

    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn first(&self, len: usize) -> Result<Vec<T>> {
        ensure!(len == 0 || !self.is_null(), 1, "an argument is null");
        // SAFETY: the type's invariant.
        let read = |index| unsafe { self.0.add(index).read_unaligned() };
        Ok((0..len).map(read).collect())
    }
}

/// A handle that is never given out twice, so that the use of a destroyed one is always seen.
pub fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(0x10, Ordering::Relaxed)
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The live objects of one kind, by handle.
pub struct Handles<T> {
    kind: &'static str,
    invalid: Status,
    live: Mutex<BTreeMap<usize, (T, leaks::Live)>>,
}

impl<T: Clone> Handles<T> {
    pub const fn new(kind: &'static str, invalid: Status) -> Self {
        let live = Mutex::new(BTreeMap::new());
        Self {
            kind,
            invalid,
            live,
        }
    }

    pub fn insert(&self, value: T) -> usize {
        let handle = new_handle();
        lock(&self.live).insert(handle, (value, leaks::Live::new(self.kind)));
        handle
    }

    pub fn get(&self, handle: usize) -> Result<T> {
        let found = lock(&self.live).get(&handle).map(|entry| entry.0.clone());
        found.ok_or_else(|| self.unknown(handle))
    }

    pub fn remove(&self, handle: usize) -> Result<T> {
        let found = lock(&self.live).remove(&handle).map(|entry| entry.0);
        found.ok_or_else(|| self.unknown(handle))
    }

    pub fn retain(&self, keep: impl Fn(&T) -> bool) {
        lock(&self.live).retain(|_, entry| keep(&entry.0));
    }

    fn unknown(&self, handle: usize) -> Failure {
        let why = format!("{} {handle:#x} was destroyed or never existed", self.kind);
        Failure::new(self.invalid, why)
    }
}

/// Exports functions that fail by name. They ignore their arguments, which the C ABI allows.
macro_rules! unsupported {
    ($status:expr; $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $crate::ffi::Status {
            $crate::ffi::refuse(stringify!($name), $status)
        }
    )*};
}
pub(crate) use unsupported;

#[inline(never)]
pub fn refuse(name: &str, status: Status) -> Status {
    say(format_args!("{name} is not simulated; run this on a GPU"));
    status
}
