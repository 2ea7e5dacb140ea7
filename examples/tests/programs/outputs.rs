//! Each example passes at any number of ranks, and notices a wrong result.

use crate::simulate;

#[test]
fn the_first_examples_print_what_the_readme_shows() {
    simulate("-n 2", "hello").printed(&["Hello from PE 0 / 2", "Hello from PE 1 / 2"]);
    let put = [
        "Rank 0: put value 42 to rank 1",
        "Rank 1: got value 42 from rank 0",
        "PASSED",
    ];
    simulate("-n 2", "simple_put").printed(&put);
    simulate("-n 2", "all_reduce").printed(&["Rank 0: sum = 3", "Rank 1: sum = 3", "PASSED"]);
}

#[test]
fn they_pass_at_any_number_of_ranks_and_leak_nothing() {
    for example in [
        "simple_put",
        "all_reduce",
        "moe_dispatch",
        "graph",
        "teams",
        "gdr_flag",
        "sharded",
        "framework_graph",
        "peer_collectives",
    ] {
        for ranks in [1, 2, 3, 5] {
            let line = format!("GPUCOMM_SIM_LEAKS=1 {example}");
            simulate(&format!("-n {ranks}"), &line).printed(&["PASSED"]);
        }
    }
}

#[test]
fn those_with_kernels_say_that_they_cannot_run() {
    for example in ["device_all_reduce", "ring"] {
        let run = simulate("-n 2", example);
        let reasons = ["The simulator runs no kernels", "it was not compiled"];
        assert!(reasons.iter().any(|it| run.stderr.contains(it)), "{run:?}");
        assert!(
            run.code == Some(1) && !run.stdout.contains("PASSED"),
            "{run:?}"
        );
    }
}

#[test]
fn the_mesh_fits_any_even_number_of_ranks() {
    for ranks in [2, 4, 6, 8] {
        simulate(&format!("-n {ranks}"), "GPUCOMM_SIM_LEAKS=1 mesh").printed(&["PASSED"]);
    }
    let run = simulate("-n 3", "mesh");
    assert!(run.stderr.contains("cannot be made of 3 ranks"), "{run:?}");
}

#[test]
fn the_server_outlasts_the_jobs_deadline() {
    for ranks in [1, 3, 7] {
        simulate(&format!("-n {ranks}"), "serve").printed(&["PASSED"]);
    }
}

#[test]
fn they_fail_when_the_library_does_nothing() {
    for (example, call) in [
        ("all_reduce", "ncclAllReduce"),
        ("moe_dispatch", "ncclSend=0,ncclRecv"),
        ("graph", "ncclAllGather"),
        ("sharded", "ncclReduceScatter"),
        ("mesh", "ncclAllReduce"),
        ("serve 2", "ncclAllReduce"),
        ("framework_graph", "ncclReduceScatter"),
    ] {
        let run = simulate("-n 2", &format!("GPUCOMM_SIM_FAULT={call}=0 {example}"));
        assert!(
            run.code == Some(1) && !run.stdout.contains("PASSED"),
            "{run:?}"
        );
    }
}

#[test]
#[ignore = "needs mpich and openmpi-bin"]
fn they_pass_under_real_launchers() {
    let open_mpi = "mpirun.openmpi --allow-run-as-root --oversubscribe -np 2";
    for launcher in ["mpiexec.hydra -n 4", open_mpi] {
        for example in ["simple_put", "all_reduce"] {
            simulate("", &format!("{launcher} {example}")).printed(&["PASSED"]);
        }
    }
}

#[test]
#[ignore = "needs mpich"]
fn pmi2_is_refused_under_hydra_whose_fence_does_not_wait() {
    let run = simulate(
        "",
        "mpiexec.hydra -launcher fork -hosts 127.0.0.1 -n 2 hello pmi2",
    );
    assert_ne!(run.code, Some(0));
    assert!(run.stderr.contains("use Bootstrap::Pmi"), "{run:?}");
}
