//! The constructors of structs, against each release's initializer macros.

use std::fmt::Debug;
use std::process::Command;
use std::{fs, ptr};

use gpucomm_build::Component::{Nccl, Nvshmem};
use gpucomm_build::sys::Headers;
use gpucomm_locate::Version;
use nccl_sys::*;
use nvshmem_sys::*;

use crate::{compiler, release_of, wheel_headers};

/// The bytes that the macro `initializer` gives a `c_type`.
fn bytes_in_c(headers: &Headers, c_type: &str, initializer: &str) -> Vec<u8> {
    let program = headers.wrapper().with_file_name("initializer");
    let source = program.with_extension("c");
    let code = format!(
        "#include <stdio.h>\n#include \"wrapper.h\"\nstatic {c_type} value = {initializer};
        int main(void) {{ return fwrite(&value, sizeof value, 1, stdout) != 1; }}"
    );
    fs::write(&source, code).unwrap();
    let mut cc = compiler().get_compiler().to_command();
    cc.args(headers.flags().unwrap()).arg(&source);
    let compiled = cc.arg("-o").arg(&program).output().unwrap();
    assert!(compiled.status.success(), "{compiled:?}");
    Command::new(program).output().unwrap().stdout
}

/// The fields of a struct as text, without those in `ignored`.
fn fields(value: impl Debug, ignored: &[&str]) -> String {
    let counts = |line: &&str| !ignored.contains(&line.split(':').next().unwrap().trim());
    format!("{value:#?}").lines().filter(counts).collect()
}

/// Asserts that a constructor gives the fields that a macro gives, as far as the C struct goes.
macro_rules! check {
    ($headers:ident: $type:ident::new($release:ident) == $initializer:expr, $ignored:expr) => {{
        let bytes = bytes_in_c(&$headers, stringify!($type), $initializer);
        assert!((1..=size_of::<$type>()).contains(&bytes.len()));
        let ours = $type::new($release);
        let mut theirs = ours;
        // SAFETY: the bytes fit, and these structs hold only integers, floats and raw pointers.
        unsafe { ptr::copy(bytes.as_ptr(), (&raw mut theirs).cast(), bytes.len()) };
        assert_eq!(
            fields(ours, $ignored),
            fields(theirs, $ignored),
            "{}",
            $release
        );
    }};
}

#[test]
#[ignore = "needs the wheels and a C compiler"]
fn nccl_constructors_give_what_each_releases_macros_give() {
    for wheel in Nccl.releases().wheels {
        let (headers, _scratch) = wheel_headers(Nccl, wheel);
        let release = release_of(wheel);
        // An older struct is shorter, and its padding holds the next field of ours.
        let ignored: &[&str] = match release.minor {
            18 => &["size", "trafficClass"],
            28 => &["size"],
            _ => &[],
        };
        check!(headers: ncclConfig_t::new(release) == "NCCL_CONFIG_INITIALIZER", ignored);
        if release.minor >= 22 {
            check!(headers: ncclSimInfo_t::new(release) == "NCCL_SIM_INFO_INITIALIZER", &[]);
        }
        if release.minor >= 32 {
            check!(headers: ncclCollConfig_t::new(release) == "NCCL_COLLCONFIG_INITIALIZER", &[]);
            check!(headers: ncclEncryptionConfig_t::new(release) == "NCCL_ENCRYPTION_CONFIG_INITIALIZER", &[]);
        }
    }
}

#[test]
#[ignore = "needs the wheels and a C++ compiler"]
fn nvshmem_constructors_give_what_each_releases_macros_give() {
    for wheel in Nvshmem.releases().wheels {
        let (headers, _scratch) = wheel_headers(Nvshmem, wheel);
        let release = release_of(wheel);
        check!(headers: nvshmemx_uniqueid_t::new(release) == "NVSHMEMX_UNIQUEID_INITIALIZER", &[]);
        check!(headers: nvshmemx_init_attr_t::new(release) == "NVSHMEMX_INIT_ATTR_INITIALIZER", &[]);
        let team = match release.minor {
            ..3 => "NVSHMEMI_TEAM_CONFIG_INITIALIZER",
            _ => "NVSHMEM_TEAM_CONFIG_INITIALIZER",
        };
        check!(headers: nvshmem_team_config_t::new(release) == team, &[]);
        if release.minor >= 8 {
            check!(headers: nvshmemx_region_attrs_t::new(release) == "NVSHMEMX_REGION_ATTRS_INITIALIZER", &[]);
        }
    }
}

#[test]
fn a_config_suits_releases_older_and_newer_than_any_wheel() {
    assert_eq!(ncclConfig_t::new(Version::new(2, 16, 5)).blocking, 1);
    let newer = ncclConfig_t::new(Version::new(2, 99, 0));
    assert_eq!(newer.version, NCCL_VERSION_CODE as u32);
}
