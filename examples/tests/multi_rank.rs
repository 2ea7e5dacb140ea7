//! The tests that docs/testing.md shows. A doctest would not compile the body of a `#[test]`.

use nccl::{Communicator, Sum};

#[test]
fn gradients_are_summed_over_all_ranks() {
    gpucomm_testing::simulate(3, |job| {
        let stream = job.device()?.new_stream()?;
        let comm = Communicator::connect(job, &stream)?;
        let gradients = stream.clone_htod(&[job.rank() as f32 + 1.0; 4])?;
        let mut summed = stream.alloc_zeros::<f32>(4)?;
        comm.all_reduce(&gradients, &mut summed, Sum)?;
        assert_eq!(stream.clone_dtoh(&summed)?, [6.0; 4]);
        Ok(())
    });
}

use gpucomm_testing::Simulation;

#[test]
fn the_death_of_a_rank_is_reported() {
    Simulation::new(2)
        .env("GPUCOMM_SIM_FAULT", "ncclAllReduce@1=kill")
        .expect_failure("rank 1")
        .run(|job| {
            let stream = job.device()?.new_stream()?;
            let comm = nccl::Communicator::connect(job, &stream)?;
            Ok(comm.barrier()?)
        });
}

#[test]
fn the_command_offers_the_same() {
    gpucomm::testing::Simulation::new(1)
        .expect_failure("on purpose")
        .run(|_: &gpucomm::testing::Job| anyhow::bail!("on purpose"));
}

#[test]
fn the_testing_page_shows_exactly_these() {
    let page = include_str!("../../docs/testing.md");
    let snippets: Vec<_> = page
        .split("```rust,no_run,test_harness\n")
        .skip(1)
        .collect();
    assert_eq!(snippets.len(), 2);
    for snippet in snippets {
        let code = snippet.split("```").next().unwrap();
        assert!(include_str!("multi_rank.rs").contains(code), "{code}");
    }
}
