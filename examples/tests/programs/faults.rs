//! A misbehaving rank is named by a healthy one, and the others can carry on without it.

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
fn a_rank_that_goes_is_named_with_or_without_checked_mode() {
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
fn a_rank_that_disagrees_is_named_in_checked_mode() {
    for case in ["count", "dtype", "op", "alloc-size"] {
        for library in ["nccl", "nvshmem"] {
            names_the_last_rank("GPUCOMM_CHECK=1", &format!("{case} {library}"));
        }
    }
}

#[test]
fn survivors_shrink_where_that_works_and_use_a_new_id_where_not() {
    for (settings, by_shrinking) in [
        ("GPUCOMM_SIM_NCCL=2.28.9", true),
        ("GPUCOMM_SIM_NCCL=2.27.7", false),
        ("GPUCOMM_SIM_FAULT=ncclCommShrink=6", false),
    ] {
        for (lost, sum) in [(3, 6), (0, 9)] {
            let run = simulate("-n 4 --keep-going", &format!("{settings} recover {lost}"));
            run.printed(&[&format!("Rank 0 of 3: sum = {sum}"), "PASSED"]);
            assert!(
                run.stderr.contains(&format!("by_shrinking={by_shrinking}")),
                "{run:?}"
            );
        }
    }
}

#[test]
fn survivors_connect_anew_when_one_of_them_cannot_shrink() {
    let fault = "GPUCOMM_TIMEOUT=30 GPUCOMM_SIM_FAULT=ncclCommShrink@1=6";
    let run = simulate("-n 3 --keep-going", &format!("{fault} recover 2 idle"));
    run.printed(&["Rank 0 of 2: sum = 3", "PASSED"]);
    assert!(run.stderr.contains("by_shrinking=false"), "{run:?}");
}
