//! Which copy wins, and what is said of the others.

use gpucomm_locate::Component::{Gdrcopy, Nccl, Nvshmem};
use gpucomm_locate::{ALLOW_INCOMPATIBLE, Driver, Error, Status};

use crate::tree::{Outcome, SITE, Tree, assert_mentions, v};

#[test]
fn both_copies_are_listed_with_the_winner() {
    let tree = Tree::new();
    tree.library(Nccl, "/old/lib", "2.16.2", "12.0").wheel(
        Nccl,
        &format!("/env/{SITE}"),
        "2.20.5",
        "12.4",
    );
    let search = tree
        .search()
        .env("LD_LIBRARY_PATH", "/old/lib")
        .env("VIRTUAL_ENV", "/env");

    let report = search.find(Nccl);
    let install = report.chosen.unwrap();
    assert_eq!(
        (install.version, install.include),
        (Some(v("2.16.2")), None)
    );
    assert_eq!(report.others[0].version, Some(v("2.20.5")));
    assert_mentions(&report.others[0].reason, &["LD_LIBRARY_PATH comes first"]);

    let report = search.clone().at_least(v("2.19")).find(Nccl);
    assert_eq!(report.chosen.unwrap().version, Some(v("2.20.5")));
    assert_mentions(&report.others[0].reason, &["older than the 2.19"]);

    let error = search.at_least(v("2.28")).refusal(Nccl);
    assert_mentions(
        error,
        &["needs NCCL 2.28", "2.16.2", "gpucomm install nccl"],
    );
}

#[test]
fn the_binary_is_believed_over_the_header() {
    let tree = Tree::new();
    tree.library(Nccl, "/usr/lib", "2.14.3", "11.7")
        .headers(Nccl, "/usr/include", "2.27.3");
    let install = tree.search().chosen(Nccl);
    assert_eq!(
        (install.version, install.header_mismatch()),
        (Some(v("2.14.3")), Some(v("2.27.3")))
    );
}

#[test]
fn headers_from_another_place_are_paired_by_version() {
    let tree = Tree::new();
    tree.library(Nccl, "/usr/local/lib", "2.14.3", "11.7")
        .headers(Nccl, "/usr/local/include", "2.27.3");
    tree.headers(Nccl, "/usr/include", "2.14.3");
    let install = tree.search().chosen(Nccl);
    tree.assert_at(&install, "/usr/local/lib", "/usr/include");
    assert_eq!(install.header_mismatch(), None);
}

#[test]
fn a_build_that_the_driver_cannot_run_is_refused_with_the_package_to_install() {
    let tree = Tree::new();
    let search = tree
        .prefix(Nccl, "/opt/nccl", "2.28.9", "13.0")
        .search()
        .driver(Driver::Cuda(v("12.8")));
    let error = search.refusal(Nccl);
    assert!(matches!(error, Error::Incompatible { .. }));
    assert_mentions(
        error,
        &[
            "CUDA 13.0",
            "CUDA 12.8",
            "pip install nvidia-nccl-cu12",
            ALLOW_INCOMPATIBLE,
        ],
    );

    let with = |value| search.clone().env(ALLOW_INCOMPATIBLE, value);
    for no in ["", "0", "no", "off", "False", "OFF"] {
        assert!(matches!(with(no).refusal(Nccl), Error::Incompatible { .. }));
    }
    for yes in ["1", "yes", "On", "TRUE"] {
        assert_eq!(Status::of(&with(yes).chosen(Nccl).findings), Status::Fail);
    }
    assert_mentions(with("nope").refusal(Nccl), &["\"nope\"", "neither 1 nor 0"]);

    tree.prefix(Nccl, "/usr", "2.27.3", "12.9");
    assert_eq!(search.version(Nccl), v("2.27.3"));
}

#[test]
fn the_driver_is_the_newer_of_the_kernels_and_a_compatibility_package() {
    let tree = Tree::new();
    assert_eq!(tree.search().detected_driver(), None);
    tree.write("/proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat Aug 19\nGCC version: 11.4.0\n");
    tree.write("/compat/libcuda.so.580.65.06", "")
        .link("/compat/libcuda.so.1", "libcuda.so.580.65.06");
    assert_eq!(
        tree.search().detected_driver(),
        Some(Driver::Release(v("535.104.05")))
    );
    assert_eq!(
        tree.search()
            .env("LD_LIBRARY_PATH", "/compat")
            .detected_driver(),
        Some(Driver::Release(v("580.65.06")))
    );
}

#[test]
fn a_binary_that_names_no_cuda_is_judged_with_the_toolkit() {
    let tree = Tree::new();
    tree.write("/opt/nvshmem/lib/libnvshmem_host.so.2", "")
        .headers(Nvshmem, "/opt/nvshmem/include", "2.6.0");
    tree.toolkit("/usr/local/cuda", 12020)
        .toolkit("/usr/local/cuda-11.4", 11040);
    assert_mentions(
        tree.search().refusal(Nvshmem),
        &["NVSHMEM 2.6 with CUDA 12.2", "11.0 to 11.8"],
    );
    assert!(
        tree.search()
            .env("CUDA_HOME", "/usr/local/cuda-11.4")
            .find(Nvshmem)
            .chosen
            .is_ok()
    );
}

#[test]
fn an_unknown_newer_release_only_warns() {
    let install = Tree::new()
        .prefix(Nccl, "/usr", "2.99.1", "13.0")
        .search()
        .chosen(Nccl);
    assert_eq!(Status::of(&install.findings), Status::Warn);
}

#[test]
fn a_build_for_another_processor_is_passed_over() {
    // The header of an empty 64-bit shared object for AArch64.
    let mut elf = [0; 64];
    elf[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
    (elf[16], elf[18], elf[20], elf[52]) = (3, 183, 1, 64);
    let tree = Tree::new();
    tree.write("/opt/nccl/lib/libnccl.so.2", elf);
    assert_mentions(
        tree.search().refusal(Nccl),
        &["built for aarch64", "x86_64"],
    );
    assert!(tree.search().arch("aarch64").find(Nccl).chosen.is_ok());
}

#[test]
fn a_failure_lists_the_places_and_the_command() {
    let tree = Tree::new();
    tree.headers(Nccl, "/usr/include", "2.18.3")
        .write("/sys/module/nvidia/version", "580.65.06\n");
    let search = tree
        .search()
        .env("VIRTUAL_ENV", "/env")
        .env("LD_LIBRARY_PATH", "/a:/b");
    let error = search.refusal(Nccl);
    assert!(matches!(error, Error::NotFound { .. }));
    let places = [
        "NCCL_HOME",
        "/a (",
        "/b (",
        "/env/",
        "/usr/local/nccl",
        "/opt/nccl",
        "hpc_sdk",
        "nccl.pc",
        "headers of 2.18.3 but no library",
    ];
    assert_mentions(&error, &places);
    assert_mentions(
        error,
        &["gpucomm install nccl", "pip install nvidia-nccl-cu13"],
    );
    assert_mentions(search.refusal(Gdrcopy), &["GDRCOPY_HOME", "make"]);
}

#[test]
fn links_stay_inside_the_root_and_loops_end() {
    let (tree, outside) = (Tree::new(), Tree::new());
    outside.prefix(Nccl, "/nccl", "2.18.3", "12.1");
    tree.link("/opt/nccl", outside.path("/nccl"))
        .link("/usr/local/nccl", "/usr/local/nccl")
        .link("/usr/lib/libnccl.so.2", "gone");
    assert!(matches!(
        tree.search().find(Nccl).chosen,
        Err(Error::NotFound { .. })
    ));

    tree.prefix(Nccl, "/store/x", "2.20.5", "12.4")
        .link("/opt/nccl-2", "../../../../store/x");
    tree.assert_in(&tree.search().chosen(Nccl), "/store/x");
}
