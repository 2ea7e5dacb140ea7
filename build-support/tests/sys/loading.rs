//! The function tables, against each release's library.

use std::ffi::{CStr, CString};
use std::process::Command;
use std::{env, thread};

use gpucomm_build::Component::{self, Nccl, Nvshmem};
use gpucomm_locate::{Error, Loaded, Version};
use nccl_sys::ncclResult_t;

use crate::{release_of, wheel_dir};

/// Runs `test` for each wheel, in a process of its own since a process loads one copy. It gets the
/// release that should load.
fn in_each_wheel(component: Component, test: impl FnOnce(Version)) {
    if let Ok(wheel) = env::var("WHEEL_UNDER_TEST") {
        return test(release_of(&wheel));
    }
    for wheel in component.releases().wheels {
        let output = Command::new(env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap(), "--ignored"])
            .env("WHEEL_UNDER_TEST", wheel)
            .env(
                component.variable("LIB_DIR"),
                wheel_dir(component, wheel, "lib"),
            )
            .output()
            .unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(printed.contains("1 passed"), "{wheel}: {printed}");
    }
}

/// Asserts that `library` is `release`, and exports just those of `functions` that it should have.
fn assert_exports(library: &Loaded, release: Version, functions: &[(&str, Version)]) {
    assert_eq!(library.version(), release);
    for &(name, since) in functions {
        let exported = library.symbol(&CString::new(name).unwrap()).is_some();
        assert_eq!(exported, since <= release, "{name} is listed from {since}");
    }
}

/// Asserts that an accessor works from the release `since`, and names both releases before it.
fn assert_needs<F>(accessed: Result<F, Error>, component: Component, since: &str, loaded: Version) {
    assert_eq!(accessed.is_ok(), loaded >= since.parse().unwrap());
    if let Err(error) = accessed {
        let expected = format!("needs {component} {since}, loaded {loaded} from /");
        assert!(error.to_string().contains(&expected), "{error}");
    }
}

#[test]
#[ignore = "needs the wheels"]
fn each_nccl_loads_and_has_just_the_functions_that_the_table_says() {
    in_each_wheel(Nccl, |release| {
        let library = nccl_sys::load().unwrap();
        assert_exports(library, release, nccl_sys::Library::FUNCTIONS);
        assert_needs(library.ncclSetEncryption(), Nccl, "2.32", release);
        let describe = library.ncclGetErrorString().unwrap();
        // SAFETY: the function takes any code and returns a static string.
        let text = unsafe { CStr::from_ptr(describe(ncclResult_t::ncclSuccess)) };
        assert_eq!(text, c"no error");
    });
}

#[test]
#[ignore = "needs the wheels"]
fn each_nvshmem_loads_and_has_just_the_functions_that_the_table_says() {
    in_each_wheel(Nvshmem, |release| {
        let library = nvshmem_sys::load().unwrap();
        assert_exports(library, release, nvshmem_sys::Library::FUNCTIONS);
        assert_needs(library.nvshmemx_flush(), Nvshmem, "3.7", release);
        // SAFETY: the function may be called at any time.
        assert_eq!(unsafe { library.nvshmemx_init_status().unwrap()() }, 0);
    });
}
