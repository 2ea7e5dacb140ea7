//! The benchmark checks its results, and takes no figures from the simulator.

use serde_json::Value;

use crate::simulate;

const QUICK: &str = "--max-bytes 64K --factor 16 --iterations 2 --warmup 1";

#[test]
fn every_operation_is_right_and_has_no_figures() {
    let run = simulate("-n 3", &format!("bench {QUICK} --json"));
    let report: Value = serde_json::from_str(&run.printed(&[]).stdout).unwrap();
    assert_eq!(
        (&report["ranks"], &report["simulated"]),
        (&3.into(), &true.into())
    );
    let rows = report["results"].as_array().unwrap();
    assert_eq!(rows.len(), 23 * 4);
    for row in rows {
        assert!(
            row["wrong"] == 0 && row["time_us"].is_null() && row["busbw_gb_s"].is_null(),
            "{row}"
        );
    }
}

#[test]
fn graphs_are_right_too_and_the_peers_route_is_named() {
    let line = format!("bench {QUICK} --graph send-recv peer-all-reduce-own");
    let run = simulate("-n 2", &line);
    assert!(
        run.printed(&["PASSED"])
            .stdout
            .contains("goes to NCCL, since"),
        "{run:?}"
    );
    assert!(
        run.stderr.contains("timing peer-all-reduce-own (2 of 2)"),
        "{run:?}"
    );
    let run = simulate("-n 2", &format!("{line} --svg /dev/null"));
    assert!(run.stderr.contains("no times to draw"), "{run:?}");
}

#[test]
fn a_wrong_result_fails_the_run() {
    let run = simulate(
        "-n 2",
        &format!("GPUCOMM_SIM_FAULT=ncclAllReduce=0 gpucomm bench all-reduce {QUICK}"),
    );
    assert!(
        run.code == Some(1) && run.stdout.ends_with("FAILED\n"),
        "{run:?}"
    );
}

#[test]
fn what_cannot_run_is_skipped_unless_it_was_asked_for() {
    let limited = format!("GPUCOMM_SIM_NVSHMEM_MODE=shared-gpu gpucomm bench {QUICK}");
    let skipped = "# nvshmem-reduce skipped: the PEs share a GPU without MPS";
    simulate("-n 2", &limited).printed(&[skipped, "PASSED"]);
    assert_eq!(
        simulate("-n 2", &format!("{limited} nvshmem-reduce")).code,
        Some(1)
    );
}
