//! The loaded library, and the one place where its status codes are checked.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::Path;

use gpucomm_locate::Version;
use nccl_sys::{Library, ncclEncryptionConfig_t, ncclEncryptionMode_t, ncclResult_t};

use crate::{Error, Result};

/// The version of the NCCL in use. Loads it if need be; needs no GPU.
///
/// # Errors
///
/// Returns [`Error::Library`] if NCCL cannot be found or loaded.
#[doc(alias = "ncclGetVersion")]
pub fn version() -> Result<Version> {
    Ok(nccl_sys::load()?.version())
}

/// The file of the NCCL in use. Loads it if need be; needs no GPU.
///
/// # Errors
///
/// Returns [`Error::Library`] if NCCL cannot be found or loaded.
pub fn library_path() -> Result<&'static Path> {
    Ok(nccl_sys::load()?.path())
}

/// Encrypts NCCL's TCP sockets with a pre-shared key, or not for `None`. Needs NCCL 2.32.
///
/// Every process calls it with the same key before it makes an id or a communicator.
///
/// # Errors
///
/// Returns [`Error::Library`] if NCCL cannot be loaded or is older than 2.32, [`Error::Usage`] if
/// `key` holds a NUL byte, and [`Error::Nccl`] if NCCL refuses the key.
#[doc(alias = "ncclSetEncryption")]
pub fn set_encryption_key(key: Option<&str>) -> Result<()> {
    let library = nccl_sys::load()?;
    let set = library.ncclSetEncryption()?;
    let mut config = ncclEncryptionConfig_t::new(library.version());
    if let Some(key) = key {
        config.mode = ncclEncryptionMode_t::NCCL_ENCRYPTION_MODE_PSK.0 as c_int;
        // Leaked, since NCCL does not promise to copy it.
        config.psk = c_string("set_encryption_key", key)?.into_raw();
    }
    // SAFETY: the struct is initialized, and its string is never freed.
    check(library, "ncclSetEncryption", unsafe { set(&config) })
}

/// Whether a call that NCCL accepted has finished.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Status {
    Done,
    /// A non-blocking communicator is still working on it, and may not have launched it yet.
    InProgress,
}

/// Checks the status of a call that may go on in the background.
#[inline]
pub(crate) fn status_of(
    library: &Library,
    call: &'static str,
    status: ncclResult_t,
) -> Result<Status> {
    match status {
        ncclResult_t::ncclSuccess => Ok(Status::Done),
        ncclResult_t::ncclInProgress => Ok(Status::InProgress),
        _ => Err(describe(library, call, status)),
    }
}

/// Checks the status of a call that has finished when it returns.
pub(crate) fn check(library: &Library, call: &'static str, status: ncclResult_t) -> Result<()> {
    match status {
        ncclResult_t::ncclSuccess => Ok(()),
        _ => Err(describe(library, call, status)),
    }
}

#[cold]
fn describe(library: &Library, call: &'static str, status: ncclResult_t) -> Error {
    // SAFETY: NCCL has a static string for every value.
    let summary = library
        .ncclGetErrorString()
        .map(|get| unsafe { copy_text(get(status)) });
    // SAFETY: NCCL ignores the argument and returns a static, always terminated buffer.
    let last = library
        .ncclGetLastError()
        .map(|get| unsafe { copy_text(get(std::ptr::null_mut())) });
    let mut message = summary.unwrap_or_default();
    // NCCL appends a hint of its own to some summaries, and `Error` gives the remedy.
    message.truncate(message.find(" (").unwrap_or(message.len()));
    if let Some(last) = last.ok().filter(|last| !last.trim().is_empty()) {
        message = format!("{message} (last error: {})", last.trim());
    }
    Error::Nccl {
        call,
        status,
        message,
    }
}

/// # Safety
///
/// `text` is null or a terminated string.
pub(crate) unsafe fn copy_text(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(text) }
        .to_string_lossy()
        .into_owned()
}

pub(crate) fn c_string(operation: &'static str, text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::usage(operation, "the text holds a NUL byte; remove it"))
}

pub(crate) fn c_int(operation: &'static str, value: usize) -> Result<c_int> {
    c_int::try_from(value).map_err(|_| {
        Error::usage(
            operation,
            format!("{value} is too large; the limit is {}", c_int::MAX),
        )
    })
}

/// Refuses what an older library would silently ignore or misread.
pub(crate) fn require(library: &Library, what: &'static str, needed: Version) -> Result<()> {
    let loaded = library.version();
    if loaded < needed {
        return Err(Error::TooOld {
            what,
            needed,
            loaded,
            path: library.path().to_owned(),
        });
    }
    Ok(())
}
