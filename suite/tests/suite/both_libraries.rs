//! Programs in which a communicator and a world work, fail and end together.

use std::time::Duration;

use anyhow::ensure;
use gpucomm_testing::Simulation;
use nccl::{Communicator, Config};
use nvshmem::{Compare, SignalOp, World};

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

#[test]
fn a_barrier_on_a_second_stream_does_not_wait_for_the_stream_of_the_last_one() {
    simulation().run(|job| {
        let (world, context) = (World::init(job)?, job.device()?);
        let comm = Communicator::connect(job, &context.new_stream()?)?;
        let (side, signal) = (
            comm.with_stream(&context.new_stream()?)?,
            world.alloc::<u64>(1)?.signal(0)?,
        );
        comm.barrier()?;
        signal.wait_until(Compare::Eq, 1, comm.stream())?;
        side.barrier()?;
        signal.update(SignalOp::Set(1), 1 - job.rank(), side.stream())?;
        Ok(comm.synchronize()?)
    });
}

/// Rank 1 passes on to rank 2, with one library, what rank 0 never gives it through the other.
#[test]
fn unfinished_data_does_not_pass_from_one_library_to_the_other_unnoticed() {
    for nccl_is_first in [true, false] {
        let simulation = Simulation::new(3).env("GPUCOMM_TIMEOUT", "600");
        simulation
            .expect_failure("rank 2 was held, and heard: rank 0")
            .run(|job| {
                let (world, stream, rank) =
                    (World::init(job)?, job.device()?.new_stream()?, job.rank());
                let color = (rank != if nccl_is_first { 2 } else { 0 }).then_some(0);
                let pair = Communicator::connect(job, &stream)?.split(color, 0, &Config::new())?;
                let (mut values, signal) =
                    (world.alloc::<u8>(1)?, world.alloc::<u64>(1)?.signal(0)?);
                let team = world.team().split_strided(0, 1, 2)?;
                let mut transfer = || match &pair {
                    Some(pair) if pair.rank() == 0 => pair.send(&values, 1),
                    Some(pair) => pair.recv(&mut values, 0),
                    None => Ok(()),
                };
                transfer()?;
                world.synchronize(&stream)?;
                match (rank, nccl_is_first) {
                    (0, _) => {}
                    (1, true) => {
                        transfer()?;
                        values.put_signal(&values, &signal, SignalOp::Set(1), 2, &stream)?;
                    }
                    (_, true) => signal.wait_until(Compare::Eq, 1, &stream)?,
                    (_, false) => {
                        team.as_ref().map_or(Ok(()), |team| team.barrier(&stream))?;
                        transfer()?;
                    }
                }
                job.barrier()?;
                if rank == 0 {
                    drop((pair, team));
                } else if rank == 1 {
                    ensure!(world.synchronize(&stream).is_err());
                } else {
                    let event = stream.record_event(None)?;
                    std::thread::sleep(Duration::from_secs(1));
                    ensure!(
                        !event.is_complete(),
                        "it was released before this rank was told"
                    );
                    let error = pair.map_or_else(
                        || world.synchronize(&stream).map_err(anyhow::Error::from),
                        |pair| Ok(pair.synchronize()?),
                    );
                    println!("rank 2 was held, and heard: {}", error.unwrap_err());
                }
                job.barrier()?;
                anyhow::bail!("the world has failed")
            });
    }
}
