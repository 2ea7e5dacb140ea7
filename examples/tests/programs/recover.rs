//! The ranks that survive a loss carry on.

use crate::{run::simulate_command, simulate};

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

#[test]
fn a_survivor_that_fails_after_the_recovery_fails_the_run() {
    let script = "recover 0 && [ $GPUCOMM_RANK != 2 ] || exit 5";
    let run = simulate_command("-n 3 --keep-going", ["sh", "-c", script]);
    assert!(run.stdout.contains("PASSED"), "{run:?}");
    assert_eq!(run.code, Some(5), "{run:?}");
}
