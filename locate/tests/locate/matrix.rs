//! The compatibility matrix.

use gpucomm_locate::Component::{Gdrcopy, Nccl, Nvshmem};
use gpucomm_locate::Status::{Fail, Ok, Warn};
use gpucomm_locate::{Combination, Driver, Status, Version, check_device_code};

use crate::tree::{assert_mentions, v};

#[test]
fn judges_each_side_of_every_limit() {
    // The library, its release, CUDA, the driver and the GPU.
    for (component, release, cuda, driver, gpu, expected) in [
        (Nvshmem, "2.5", "", "", "", Fail),
        (Nvshmem, "2.6", "10.2", "", "", Fail),
        (Nvshmem, "2.6", "11.0", "", "", Ok),
        (Nvshmem, "2.6", "11.8", "", "8.0", Ok),
        (Nvshmem, "2.6", "12.0", "", "", Fail),
        (Nvshmem, "2.6", "11.8", "", "9.0", Fail),
        (Nvshmem, "2.7", "11.3", "", "", Fail),
        (Nvshmem, "2.7", "11.4", "", "", Ok),
        (Nvshmem, "2.7", "11.4", "", "9.0", Warn),
        (Nvshmem, "2.7", "11.8", "", "9.0", Ok),
        (Nvshmem, "2.8", "10.2", "", "", Fail),
        (Nvshmem, "2.8", "11.6", "", "", Warn),
        (Nvshmem, "2.8", "11.7", "", "", Ok),
        (Nvshmem, "2.8", "12.0", "525.60.13", "", Ok),
        (Nvshmem, "3.1.7", "12.8", "", "10.0", Fail),
        (Nvshmem, "3.2.5", "12.8", "", "10.0", Ok),
        (Nvshmem, "3.2.5", "12.6", "", "12.0", Warn),
        (Nvshmem, "3.2.5", "11.8", "470", "6.1", Fail),
        (Nvshmem, "3.2.5", "11.8", "470", "7.0", Ok),
        (Nvshmem, "3.2.5", "13.0", "", "", Fail),
        (Nvshmem, "3.3", "13.0", "", "", Ok),
        (Nvshmem, "3.3.9", "13.0", "", "", Fail),
        (Nvshmem, "3.3.9", "11.8", "", "", Fail),
        (Nvshmem, "3.4.5", "", "470", "", Fail),
        (Nvshmem, "3.4.5", "13.0", "580", "7.0", Fail),
        (Nvshmem, "3.9.9", "13.0", "580", "7.5", Ok),
        (Nccl, "2.11.4", "", "", "", Fail),
        (Nccl, "2.12", "11.0", "450.80.02", "", Ok),
        (Nccl, "2.12", "11.0", "450.51.06", "", Fail),
        (Nccl, "2.14.3", "12.0", "", "", Fail),
        (Nccl, "2.18.3", "12.0", "525.60.13", "", Warn),
        (Nccl, "2.18.3", "12.0", "535.54.03", "", Ok),
        (Nccl, "2.18.3", "12.1", "520.61.05", "", Fail),
        (Nccl, "2.21.5", "11.8", "", "", Ok),
        (Nccl, "2.22.3", "11.8", "", "", Fail),
        (Nccl, "2.27.3", "13.0", "", "", Fail),
        (Nccl, "2.27.7", "13.0", "580.65.06", "", Ok),
        (Nccl, "2.28.9", "13.0", "575.57.08", "", Fail),
        (Nccl, "2.32.9", "13.3", "", "", Ok),
        (Nccl, "2.32.9", "14.0", "", "", Warn),
        (Gdrcopy, "1.3", "", "", "", Fail),
        (Gdrcopy, "2.0", "", "", "", Ok),
        (Gdrcopy, "2.6", "", "", "", Ok),
    ] {
        let combination = Combination::new()
            .library(component, v(release))
            .cuda(cuda.parse().ok())
            .gpu(gpu.parse().ok());
        let findings = combination
            .driver(driver.parse().ok().map(Driver::Release))
            .judge();
        assert_eq!(
            Status::of(&findings),
            expected,
            "{component} {release}, {cuda}, {driver}, {gpu}: {findings:#?}"
        );
        assert!(
            findings.iter().all(|finding| !finding.source.is_empty()
                && finding.fix.is_some() == (finding.status != Ok))
        );
    }
}

#[test]
fn a_build_that_exists_is_not_refused_for_being_unpublished() {
    let built_from_source = Combination::new()
        .library(Nccl, v("2.23.4"))
        .cuda(v("11.8"))
        .installed();
    assert_eq!(built_from_source.judge(), []);
}

#[test]
fn a_release_warns_from_the_first_after_the_supported_ones() {
    for (component, oldest) in [(Nccl, "2.12"), (Nvshmem, "2.6"), (Gdrcopy, "2.0")] {
        let newest = component.releases().newest();
        let next = Version::new(newest.major, newest.minor + 1, 0);
        assert_eq!(component.supported(), v(oldest)..next);
        let judge = |release| {
            Combination::new()
                .library(component, release)
                .cuda(v("13.0"))
                .judge()
        };
        assert_eq!(Status::of(&judge(newest)), Ok);
        let findings = judge(next);
        assert_eq!(Status::of(&findings), Warn);
        assert_mentions(&findings[0], &[&format!("use {component} {newest:#}.")]);
    }
}

#[test]
fn device_code_may_be_older_than_the_host_library_but_not_newer() {
    assert_mentions(
        check_device_code(v("3.9.1"), v("3.4.5")).unwrap_err(),
        &["3.9.1", "3.4.5"],
    );
    assert!(check_device_code(v("2.11"), v("3.4.5")).is_err());
    assert!(check_device_code(v("3.3.9"), v("3.4.5")).is_ok());
    assert!(check_device_code(v("3.5.21"), v("3.5.19")).is_ok());
}
