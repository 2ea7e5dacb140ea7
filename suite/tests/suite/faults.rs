//! A misbehaving rank is named by a healthy one.

use crate::simulate;

/// The grace is long, so only the ranks themselves can have ended the job.
#[track_caller]
fn names_the_last_rank(settings: &str, case: &str) {
    let run = simulate("-n 3 --grace 300", &format!("{settings} faults {case}"));
    assert!(run.code.is_some_and(|code| code != 0), "{case}: {run:?}");
    let reporters = ["[0, healthy]", "[1, healthy]", "gpucomm[0]:", "gpucomm[1]:"];
    let mut reports = run
        .stderr
        .lines()
        .filter(|line| reporters.iter().any(|it| line.starts_with(it)));
    assert!(
        reports.any(|line| line.contains("rank 2")),
        "{case}: {run:?}"
    );
    assert!(
        !run.stdout.contains("healthy] noticed nothing"),
        "{case}: {run:?}"
    );
}

/// The deadline is far away, so it cannot be what ends these.
#[test]
fn a_rank_that_goes_is_named_with_or_without_comparing() {
    for check in [0, 1] {
        for case in ["exit", "kill", "panic", "early-return"] {
            for wait in ["nccl", "nvshmem", "signal"] {
                names_the_last_rank(&format!("GPUCOMM_CHECK={check}"), &format!("{case} {wait}"));
            }
        }
    }
}

#[test]
fn a_stalled_rank_is_named_at_the_deadline() {
    for (check, library) in [(1, "nccl"), (0, "nccl"), (1, "nvshmem"), (0, "nvshmem")] {
        let settings = format!("GPUCOMM_CHECK={check} GPUCOMM_TIMEOUT=3");
        names_the_last_rank(&settings, &format!("stall {library}"));
    }
}

#[test]
fn a_rank_that_disagrees_is_named() {
    for case in ["count", "dtype", "op", "alloc-size"] {
        for library in ["nccl", "nvshmem"] {
            names_the_last_rank("GPUCOMM_GRACE=1", &format!("{case} {library}"));
        }
    }
}
