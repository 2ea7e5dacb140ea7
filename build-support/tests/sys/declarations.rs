//! The checked-in declarations, against the generator and against each release's headers.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use gpucomm_build::Component::{self, Gdrcopy, Nccl, Nvshmem};
use gpucomm_build::sys::{Abi, Declarations, Headers, Layouts};
use tempfile::TempDir;

use crate::{compiler, in_workspace, release_of, wheel_dir, wheel_headers};

fn checked_in(component: Component) -> PathBuf {
    match component {
        Gdrcopy => in_workspace("gdrcopy-sys/src/declarations"),
        _ => in_workspace(&format!("{}-sys/src/generated", component.id())),
    }
}

fn own_header(component: Component, name: &str, source: &str) -> (Headers, TempDir) {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join(name), source).unwrap();
    let headers = Headers::new(component, dir.path(), &dir.path().join("scratch"));
    (headers.unwrap(), dir)
}

fn abi(headers: &Headers) -> Abi {
    Abi::of(&Declarations::generate(headers).unwrap())
}

/// How the declarations differ from `headers`, whose layouts the C compiler must confirm.
fn conflicts(component: Component, headers: &Headers) -> Vec<String> {
    let installed = abi(headers);
    let layouts = headers.check_layouts(&installed, &compiler()).unwrap();
    assert_eq!(layouts, Layouts::Confirmed, "{headers:?}");
    Abi::of(&Declarations::read(&checked_in(component)).unwrap()).conflicts(&installed)
}

/// With `GPUCOMM_REGENERATE=1`, this rewrites the declarations. A function keeps the first release
/// that it is listed with, and a new one gets that of the newest wheel.
#[test]
#[ignore = "needs the wheels, libclang and rustfmt"]
fn the_checked_in_declarations_are_what_the_generator_gives() -> anyhow::Result<()> {
    for (component, listed) in [
        (Nccl, nccl_sys::Library::FUNCTIONS),
        (Nvshmem, nvshmem_sys::Library::FUNCTIONS),
    ] {
        let newest = component.releases().wheels.last().unwrap();
        let (headers, scratch) = wheel_headers(component, newest);
        let declarations = Declarations::generate(&headers)?;
        let version = release_of(newest);
        let notice = format!(
            "// Generated from the headers of {component} {version}; see CONTRIBUTING.md before you edit.\n\
             // Copyright (c) NVIDIA CORPORATION & AFFILIATES. See NOTICE for the licence.\n\n"
        );
        let table = declarations.table(|name| {
            let known = listed.iter().find(|(known, _)| *known == name);
            Some(known.map_or(version, |&(_, since)| since))
        });
        for (name, source) in [("types.rs", declarations.types()), ("functions.rs", table)] {
            let (fresh, committed) = (scratch.path().join(name), checked_in(component).join(name));
            fs::write(&fresh, notice.clone() + &source)?;
            let mut rustfmt = Command::new("rustfmt");
            assert!(
                rustfmt
                    .arg("--edition=2024")
                    .arg(&fresh)
                    .status()?
                    .success()
            );
            if env::var_os("GPUCOMM_REGENERATE").is_some() {
                fs::copy(&fresh, &committed)?;
            }
            let diff = Command::new("diff").arg(&committed).arg(&fresh).output()?;
            assert!(
                diff.status.success(),
                "{committed:?} is stale; run this test with GPUCOMM_REGENERATE=1:\n{}",
                String::from_utf8_lossy(&diff.stdout)
            );
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs the wheels, libclang and a C++ compiler"]
fn every_release_agrees_with_the_c_compiler_and_the_declarations() {
    for component in Component::ALL {
        for wheel in component.releases().wheels {
            let (headers, _scratch) = wheel_headers(component, wheel);
            assert_eq!(conflicts(component, &headers), [""; 0], "{wheel}");
        }
    }
}

/// `GPUCOMM_TEST_NVSHMEM_HEADERS` can list more folders of headers, each as `RELEASE=FOLDER`.
#[test]
#[ignore = "needs the wheels, libclang and a C++ compiler"]
fn each_nvshmem_function_is_declared_from_the_release_that_it_is_listed_with() {
    let wheels = Nvshmem.releases().wheels.iter();
    let wheels = wheels.map(|wheel| (release_of(wheel), wheel_dir(Nvshmem, wheel, "include")));
    let more = env::var("GPUCOMM_TEST_NVSHMEM_HEADERS").unwrap_or_default();
    let more = more.split_whitespace().map(|entry| {
        let (release, folder) = entry.split_once('=').unwrap();
        (release.parse().unwrap(), folder.into())
    });
    for (release, folder) in wheels.chain(more) {
        let scratch = TempDir::new().unwrap();
        let headers = Headers::new(Nvshmem, &folder, scratch.path()).unwrap();
        let mut found = conflicts(Nvshmem, &headers);
        // Release 2 has other structs, which only the library and the shim fill in.
        let structs = ["team_config_t", "init_attr_t", "init_args_t", "uniqueid_"];
        found.retain(|it| release.major > 2 || !structs.iter().any(|name| it.contains(name)));
        assert_eq!(found, [""; 0], "{release}");
        let declared = Declarations::generate(&headers).unwrap();
        let declared = declared.table(|_| Some(release));
        let mut wrong = nvshmem_sys::Library::FUNCTIONS.to_vec();
        wrong.retain(|(name, since)| *since <= release && !declared.contains(&format!(" {name}(")));
        assert_eq!(wrong, [], "{release} lacks these");
    }
}

#[test]
#[ignore = "needs libclang"]
fn each_kind_of_change_to_a_header_is_a_conflict() {
    let header = "#include <stddef.h>
        typedef enum { ncclSum = 0, ncclProd = 7, ncclNumOps = 99 } ncclRedOp_t;
        typedef struct { char internal[64]; } ncclUniqueId;
        typedef struct ncclConfig_v1 { size_t size; unsigned magic, version; int minCTAs; int secret; } ncclConfig_t;
        int ncclMemAlloc(void **pointer, int size);
        int ncclMemFree(void *pointer);
        int ncclBrandNew(void);";
    let (headers, _scratch) = own_header(Nccl, "nccl.h", header);
    let found = conflicts(Nccl, &headers);
    let subjects: Vec<_> = found
        .iter()
        .map(|conflict| conflict.split(" is ").next().unwrap())
        .collect();
    let expected = [
        "ncclMemAlloc",
        "ncclProd",
        "ncclConfig_t.minCTAs",
        "ncclConfig_t.secret",
        "the size of ncclUniqueId",
        "ncclUniqueId.internal",
    ];
    assert_eq!(subjects, expected, "{found:#?}");
}

#[test]
#[ignore = "needs libclang"]
fn a_c_compiler_that_lays_out_a_struct_differently_is_heard() {
    let header = "typedef struct { char a; int b; } ncclPair;";
    let (headers, _scratch) = own_header(Nccl, "nccl.h", header);
    let installed = abi(&headers);
    let check = |compiler: &cc::Build| headers.check_layouts(&installed, compiler).unwrap();
    assert_eq!(check(&compiler()), Layouts::Confirmed);
    let Layouts::Differ(differences) = check(compiler().flag("-fpack-struct")) else {
        panic!("packing went unseen")
    };
    assert!(
        differences.contains(&"Rust expects offsetof(ncclPair, b) to be 4".to_owned()),
        "{differences:?}"
    );
    assert!(matches!(
        check(compiler().compiler("/no/such/compiler")),
        Layouts::Unchecked(_)
    ));
}

/// GDRCopy has no package to test against. Its structs have bit fields, which bindgen and the
/// declarations spell differently.
#[test]
#[ignore = "needs libclang"]
fn gdrcopy_declarations_are_compared_across_bit_fields() {
    let header = |flags: &str| {
        format!(
            "#include <stdint.h>
            typedef enum kind {{ GDR_MAPPING_TYPE_WC = 1 }} gdr_mapping_type_t;
            typedef struct info {{
                uint64_t va, mapped_size; uint32_t page_size; uint64_t tm_cycles; uint32_t cycles_per_ms;
                unsigned {flags};
                gdr_mapping_type_t mapping_type;
            }} gdr_info_v2_t;"
        )
    };
    for (flags, expected) in [
        ("mapped : 1, wc_mapping : 1", 0),
        ("mapped : 32, wc_mapping : 1", 1),
    ] {
        let (headers, _scratch) = own_header(Gdrcopy, "gdrapi.h", &header(flags));
        let found = conflicts(Gdrcopy, &headers);
        assert_eq!(found.len(), expected, "{found:#?}");
    }
}
