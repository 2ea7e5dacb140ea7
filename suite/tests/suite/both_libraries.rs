//! Programs in which a communicator and a world end together.

use std::time::Duration;

use anyhow::ensure;
use gpucomm_testing::Simulation;
use nccl::Communicator;
use nvshmem::World;

/// The job's deadline is far away, so it ends none of these waits.
fn simulation() -> Simulation {
    Simulation::new(2)
        .env("GPUCOMM_TIMEOUT", "600")
        .timeout(Duration::from_secs(60))
}

#[test]
fn a_rank_that_drops_its_world_first_does_not_hold_up_nccl() {
    simulation()
        .expect_failure("gpucomm[0]: rank 1 left early")
        .run(|job| {
            let comm = Communicator::connect(job, &job.device()?.new_stream()?)?;
            let _world = World::init(job)?;
            ensure!(job.rank() == 0, "no data");
            comm.barrier()?;
            Ok(comm.synchronize()?)
        });
}

#[test]
fn a_slow_close_may_hold_the_last_handle_to_a_world() {
    simulation().run(|job| {
        let comm = Communicator::connect(job, &job.device()?.new_stream()?)?;
        let mut values = World::init(job)?.alloc::<u8>(1)?;
        let _registration = comm.register(&values)?;
        if job.rank() == 1 {
            values.copy_from_host(&[7], comm.stream())?;
            return Ok(comm.send(&values, 0)?);
        }
        // Longer than a drop waits.
        std::thread::sleep(Duration::from_millis(3500));
        comm.recv(&mut values, 1)?;
        ensure!(values.to_vec(comm.stream())? == [7]);
        Ok(())
    });
}
