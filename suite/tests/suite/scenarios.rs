//! The scenario suite.

use crate::simulate;

#[track_caller]
fn passes(ranks: usize, line: &str) {
    let run = simulate(&format!("-n {ranks}"), line);
    let counts = run.printed(&[]).stdout.lines().last().unwrap();
    println!("{ranks} ranks, {line}: {counts}");
    assert!(
        counts.contains(" 0 failed") && !counts.contains(" 0 passed"),
        "{run:?}"
    );
    // The simulator has them, so only a fault can lead to this skip.
    assert!(!run.stdout.contains("no symmetric windows"), "{run:?}");
}

#[test]
fn on_one_rank() {
    passes(1, "scenarios");
}

#[test]
fn on_two_ranks() {
    passes(2, "scenarios");
}

#[test]
fn on_three_ranks_without_comparing() {
    passes(3, "GPUCOMM_CHECK=0 scenarios");
}

#[test]
fn on_four_ranks() {
    passes(4, "scenarios");
}

#[test]
fn on_libraries_without_all_to_all_or_revoke() {
    for version in ["2.12.12", "2.18.3"] {
        let chosen = "nccl/all_to_all nccl/gather nccl/scatter nccl/graph nccl/communicator";
        passes(3, &format!("GPUCOMM_SIM_NCCL={version} scenarios {chosen}"));
    }
}

/// Work that nobody waits for never runs here, so a free always overtakes an unguarded operation.
#[test]
fn buffers_dropped_in_flight_stay_valid_however_late_streams_run() {
    passes(
        2,
        "GPUCOMM_SIM_DELAY_MS=60000 scenarios nccl/dropped_in_flight nccl/buckets/may_be \
         nccl/overlap nccl/framework_graph nccl/mesh/shards nvshmem/overlap nvshmem/framework_graph",
    );
}

#[test]
fn on_one_rank_of_a_library_that_leaks_and_drops_the_end_of_a_scaled_buffer() {
    passes(1, "GPUCOMM_SIM_NCCL=2.28.9 scenarios nccl");
}

#[test]
fn on_an_nvshmem_that_lacks_later_functions() {
    let run = simulate("-n 3", "GPUCOMM_SIM_NVSHMEM=2.11.0 scenarios nvshmem");
    let lines = run.printed(&[]).stdout.lines();
    let skipped = Vec::from_iter(lines.filter(|line| line.contains("loaded 2.11")));
    let is_later = |line: &&str| {
        ["_half_", "_bfloat16_", "_mc_ptr", "shared_team"]
            .iter()
            .any(|it| line.contains(it))
    };
    assert!(
        !skipped.is_empty() && skipped.iter().all(is_later),
        "{skipped:#?}"
    );
}

#[test]
fn with_nvlink_multicast() {
    let chosen = "nvshmem/collective nvshmem/reduce nvshmem/team";
    passes(
        2,
        &format!("GPUCOMM_SIM_NVSHMEM_MODE=multicast scenarios {chosen}"),
    );
}

#[test]
fn with_pes_across_a_network_and_on_a_gpu_shared_without_mps() {
    for mode in ["remote", "shared-gpu"] {
        passes(
            2,
            &format!("GPUCOMM_SIM_NVSHMEM_MODE={mode} scenarios nvshmem"),
        );
    }
}
