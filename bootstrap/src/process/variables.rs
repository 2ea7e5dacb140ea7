//! Adding to the environment, which is NVSHMEM's only way to take settings.

use std::collections::BTreeMap;
use std::ffi::{CString, OsString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicPtr, Ordering};

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Sets `variables` for the rest of the process, leaving out any that holds a NUL.
///
/// `setenv` may free the table while another thread's `getenv` walks it, and a job always has
/// other threads. So this publishes a complete new table with one store, and frees nothing: a
/// reader sees either table, and both stay valid.
pub fn extend_environment(variables: &BTreeMap<String, String>) {
    let mut all: BTreeMap<OsString, OsString> = std::env::vars_os().collect();
    all.extend(
        variables
            .iter()
            .map(|(name, value)| (name.into(), value.into())),
    );
    let entries: Vec<_> = all
        .iter()
        .flat_map(|(name, value)| CString::new([name.as_bytes(), value.as_bytes()].join(&b'=')))
        .map(CString::into_raw)
        .chain([std::ptr::null_mut()])
        .collect();
    // SAFETY: `environ` is an aligned pointer that lives as long as the process. Only `setenv` and
    // its kin write it, and their callers must ensure that no other thread uses the environment.
    let table = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    table.store(entries.leak().as_mut_ptr(), Ordering::Release);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::environment::Environment;

    #[test]
    fn a_variable_is_added_then_replaced_and_the_others_stay() {
        let path = std::env::var_os("PATH");
        for value in ["first", "second"] {
            extend_environment(&BTreeMap::from([(
                "NVSHMEM_UNIT_TEST".into(),
                value.into(),
            )]));
            assert_eq!(std::env::var("NVSHMEM_UNIT_TEST").unwrap(), value);
            assert_eq!(Environment::current().get("NVSHMEM_UNIT_TEST"), Some(value));
        }
        assert_eq!(std::env::var_os("PATH"), path);
    }
}
