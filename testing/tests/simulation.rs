//! `gpucomm_testing` passes only what really passed.

use std::time::Duration;
use std::{process, thread};

use gpucomm_testing::{Simulation, simulate};

#[test]
fn each_call_runs_its_own_closure_on_its_own_ranks() {
    for ranks in 1..=3 {
        let last = format!("[{0}] rank {0} of {ranks}", ranks - 1);
        Simulation::new(ranks).expect_output(last).run(|job| {
            assert_eq!(job.size(), ranks);
            println!("rank {} of {}", job.rank(), job.size());
            Ok(())
        });
    }
}

#[test]
#[should_panic(expected = "rank 1 exited")]
fn an_error_on_one_rank_fails_the_test() {
    simulate(2, |job| {
        anyhow::ensure!(job.rank() == 0);
        Ok(())
    });
}

#[test]
fn a_panic_on_one_rank_is_a_failure() {
    Simulation::new(2)
        .expect_failure("the wrong sum")
        .run(|job| {
            assert_eq!(job.rank(), 0, "the wrong sum");
            Ok(())
        });
}

#[test]
#[should_panic(expected = "only 0 of them ran the closure to its end")]
fn a_rank_that_exits_quietly_fails_the_test() {
    simulate(1, |_| process::exit(0));
}

#[test]
#[should_panic(expected = "a failure was expected")]
fn an_expected_failure_must_happen() {
    Simulation::new(1).expect_failure("").run(|_| Ok(()));
}

#[test]
#[should_panic(expected = "nothing printed \"this reason\"")]
fn an_expected_failure_must_have_its_reason() {
    Simulation::new(1)
        .expect_failure("this reason")
        .run(|_| anyhow::bail!("another"));
}

#[test]
#[should_panic(expected = "did not finish within")]
fn a_hang_is_never_an_expected_failure() {
    Simulation::new(1)
        .env("GPUCOMM_SIM_FAULT", "cuInit=hang")
        .timeout(Duration::from_millis(300))
        .expect_failure("")
        .run(|job| Ok(job.device().map(drop)?));
}

#[test]
#[should_panic(expected = "at least 1 rank")]
fn no_ranks_is_an_error() {
    simulate(0, |_| Ok(()));
}

#[test]
fn a_call_from_another_thread_fails() {
    assert!(thread::spawn(|| simulate(1, |_| Ok(()))).join().is_err());
}
