//! `gpucomm find`.

use std::path::Path;
use std::process::Command;

use serde_json::json as value;
use tempfile::TempDir;

use crate::{gpucomm, json, prints, text, write};

fn find(arguments: &str, root: &Path) -> Command {
    let mut command = gpucomm(&format!("find {arguments} --root"));
    command.arg(root);
    command
}

#[test]
fn shows_the_winner_the_others_and_why() {
    let root = TempDir::new().unwrap();
    let usr = root.path().join("usr");
    let header = "#define NVSHMEM_VENDOR_MAJOR_VERSION 3\n#define NVSHMEM_VENDOR_MINOR_VERSION 4\n#define NVSHMEM_VENDOR_PATCH_VERSION 5\n";
    for major in [12, 13] {
        write(
            &usr.join(format!("lib64/nvshmem/{major}/libnvshmem_host.so.3")),
            "",
        );
        write(
            &usr.join(format!("include/nvshmem_{major}/non_abi/nvshmem_version.h")),
            header,
        );
    }
    write(
        &usr.join("include/nvshmem_12/non_abi/nvshmem_build_options.h"),
        "#define NVSHMEM_MPI_SUPPORT\n",
    );

    let found = json(&mut find("nvshmem --cuda 12", root.path()), 0);
    assert_eq!(found["version"], "3.4.5");
    assert_eq!(
        found["library"],
        value!(usr.join("lib64/nvshmem/12/libnvshmem_host.so.3"))
    );
    assert_eq!(found["include_dir"], value!(usr.join("include/nvshmem_12")));
    assert_eq!(
        found["others"][0]["library"],
        value!(usr.join("lib64/nvshmem/13/libnvshmem_host.so.3"))
    );
    prints(
        &mut find("NVSHMEM --cuda 12.4", root.path()),
        0,
        &[
            "NVSHMEM 3.4.5 for CUDA 12",
            "built for CUDA 13, and CUDA 12 is wanted",
            "finds no nvshmem_bootstrap_mpi.so",
        ],
    );
    prints(
        find("nvshmem", root.path()).env("CUDA_HOME", "/gone"),
        1,
        &["CUDA_HOME", "Not used"],
    );
}

#[test]
fn a_missing_library_fails_with_the_same_keys_and_the_places_tried() {
    let root = TempDir::new().unwrap();
    let found = json(&mut find("nccl", root.path()), 1);
    for key in ["version", "include_dir", "library"] {
        assert_eq!(found.get(key), Some(&value!(null)));
    }
    assert_eq!(found["others"], value!([]));
    prints(
        &mut find("nccl", root.path()),
        1,
        &["opt/nccl", "gpucomm install nccl"],
    );
}

#[test]
fn runs_nothing_that_it_finds() {
    let root = TempDir::new().unwrap();
    let (marker, source) = (root.path().join("ran"), root.path().join("library.c"));
    let code = format!(
        "#include <stdio.h>\n__attribute__((constructor)) void f(void) {{ fopen({marker:?}, \"w\"); }}"
    );
    write(&source, &code);
    let library = root.path().join("libnccl.so.2");
    assert!(
        Command::new("cc")
            .args(["-shared", "-fPIC", "-o"])
            .arg(&library)
            .arg(source)
            .status()
            .unwrap()
            .success()
    );

    assert_eq!(
        json(gpucomm("find nccl").env("NCCL_LIB_DIR", root.path()), 0)["library"],
        value!(library)
    );
    assert!(!marker.exists());
    text(
        gpucomm("install --load-only nccl").env("NCCL_LIB_DIR", root.path()),
        1,
    );
    assert!(marker.exists(), "loading it would have shown");
}

#[test]
fn wrong_usage_exits_with_2() {
    for arguments in [
        "find",
        "find mpi",
        "find nccl --cuda new",
        "find nccl --root /no/such/folder",
    ] {
        text(&mut gpucomm(arguments), 2);
    }
}

#[test]
#[ignore = "needs the wheels"]
fn reads_the_release_and_the_cuda_of_real_binaries() {
    let wheels = std::env::var("GPUCOMM_TEST_WHEELS").expect("GPUCOMM_TEST_WHEELS is not set");
    let all = gpucomm_locate::Component::ALL.map(|library| library.releases().wheels);
    for wheel in all.concat() {
        let [_, library, cuda, version] = wheel.split('-').collect::<Vec<_>>()[..] else {
            panic!("{wheel}")
        };
        let cuda: u32 = cuda["cu".len()..].parse().unwrap();
        // Below this root there is neither a header nor a wheel's record to go by.
        let lib_dir = format!("{wheels}/{wheel}/nvidia/{library}/lib");
        let found = json(
            find(library, lib_dir.as_ref()).env("LD_LIBRARY_PATH", "/"),
            0,
        );
        assert_eq!(
            (&found["version"], &found["cuda"], &found["include_dir"]),
            (&value!(version), &value!(cuda), &value!(null))
        );
    }
}
