//! A PE that drops its world before the others: on an error, or because it has finished.
//!
//! The job's deadline is ten minutes unless a test sets it, so it ends none of these waits.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpucomm_testing::Simulation;
use nvshmem::cudarc::driver::CudaStream;
use nvshmem::{Compare, Error, Job, Shared, Signal, SignalOp, World};

const LAST: usize = 2;

/// Longer than a drop waits.
const LONG: Duration = Duration::from_millis(2500);

fn simulation() -> Simulation {
    Simulation::new(LAST + 1)
        .env("GPUCOMM_TIMEOUT", "600")
        .env("GPUCOMM_GRACE", "2")
        .timeout(Duration::from_secs(60))
}

fn start(job: &Job) -> Result<(World, Arc<CudaStream>, Signal)> {
    let world = World::init(job)?;
    let signal = world.alloc::<u64>(1)?.signal(0)?;
    Ok((world, job.device()?.new_stream()?, signal))
}

fn say(error: impl Into<anyhow::Error>) -> anyhow::Error {
    let error = error.into();
    println!("heard: {error}");
    error
}

#[test]
fn a_wait_for_a_signal_ends_when_a_pe_returns_an_error() {
    for leaver in [0, LAST] {
        simulation()
            .expect_failure(format!(
                "heard: rank {leaver} left early, and exited with status 1"
            ))
            .expect_output("Error: no data")
            .run(|job| {
                let (world, stream, signal) = start(job)?;
                ensure!(job.rank() != leaver, "no data");
                signal.wait_until(Compare::Ge, 1, &stream)?;
                world.synchronize(&stream).map_err(say)
            });
    }
}

#[test]
fn a_wait_that_only_cudarc_or_a_drop_sees_ends_too() {
    for in_cudarc in [true, false] {
        simulation()
            .expect_failure("gpucomm[0]: rank 2 left early")
            .run(|job| {
                let (_world, stream, signal) = start(job)?;
                ensure!(job.rank() != LAST, "no data");
                signal.wait_until(Compare::Ge, 1, &stream)?;
                if in_cudarc {
                    stream.synchronize()?;
                }
                Ok(())
            });
    }
}

#[test]
fn a_pe_in_its_drop_does_not_hold_up_a_collective_of_the_job() {
    for outcome in [|| bail!("no data"), || Ok(())] {
        simulation()
            .expect_failure("heard: rank 2 left early")
            .run(|job| {
                let _started = start(job)?;
                if job.rank() == LAST {
                    return outcome();
                }
                job.barrier().map_err(say)
            });
    }
}

#[test]
fn a_pe_whose_own_gpu_is_stuck_gets_through_its_drops() {
    simulation()
        .expect_failure("heard: rank 2 left early")
        .run(|job| {
            let (world, stream, signal) = start(job)?;
            let _registration = world.register(&Shared::new(stream.alloc_zeros::<u8>(64)?))?;
            signal.wait_until(Compare::Ge, 1, &stream)?;
            ensure!(job.rank() != LAST, "no data");
            world.synchronize(&stream).map_err(say)
        });
}

#[test]
fn the_memory_of_a_pe_that_has_finished_stays_until_the_others_have() {
    simulation().env("GPUCOMM_SIM_LEAKS", "1").run(|job| {
        let (world, stream, signal) = start(job)?;
        let values = world.alloc::<u8>(1)?;
        values.copy_from_host(&[job.rank() as u8], &stream)?;
        job.barrier()?;
        match job.rank() {
            0 => {
                signal.wait_until(Compare::Ge, 1, &stream)?;
                ensure!(values.get_value(0, LAST, &stream)? == LAST as u8);
            }
            1 => {
                std::thread::sleep(LONG);
                signal.update(SignalOp::Set(1), 0, &stream)?;
            }
            _ => {}
        }
        Ok(())
    });
}

#[test]
fn a_finalize_that_was_put_off_happens_at_the_exit() {
    simulation()
        .env("GPUCOMM_SIM_FAULT", "nvshmemx_hostlib_finalize@2=exit")
        .expect_failure("past the drop")
        .run(|job| {
            let started = start(job)?;
            if job.rank() == LAST {
                job.barrier()?;
                drop(started);
                println!("past the drop");
            } else {
                drop(started);
                job.barrier()?;
            }
            Ok(())
        });
}

#[test]
fn a_finalize_that_was_put_off_happens_at_the_next_init() {
    simulation().run(|job| {
        let context = job.device()?;
        let free = context.mem_get_info()?.0;
        for is_explicit in [false, true] {
            let (world, ..) = start(job)?;
            if job.rank() != LAST {
                drop(world);
                job.barrier()?;
                continue;
            }
            job.barrier()?;
            if is_explicit {
                world.finalize()?;
            }
        }
        ensure!(context.mem_get_info()?.0 < free, "nothing was put off");
        World::init(job)?.finalize()?;
        ensure!(context.mem_get_info()?.0 == free, "GPU memory has leaked");
        Ok(())
    });
}

#[test]
fn an_init_is_refused_at_once_while_one_pe_holds_the_last_world() {
    simulation().run(|job| {
        let world = World::init(job)?;
        let kept = (job.rank() == LAST).then_some(world);
        let error = World::init(job).err().context("it started twice")?;
        ensure!(error.to_string().contains("already running"), "{error}");
        ensure!(matches!(error, Error::AlreadyInitialized) == kept.is_some());
        drop(kept);
        Ok(World::init(job)?.finalize()?)
    });
}

#[test]
fn a_buffer_whose_release_was_put_off_can_be_registered_again() {
    Simulation::new(1).run(|job| {
        let (world, stream, signal) = start(job)?;
        let buffer = Shared::new(stream.alloc_zeros::<u8>(64)?);
        let (registration, other) = (world.register(&buffer)?, job.device()?.new_stream()?);
        signal.wait_until(Compare::Ge, 1, &stream)?;
        drop(registration);
        signal.update(SignalOp::Set(1), 0, &other)?;
        Ok(world.register(&buffer).map(drop)?)
    });
}

#[test]
fn a_pe_that_succeeds_without_sending_its_signal_is_named_in_a_warning_and_at_the_deadline() {
    simulation()
        .env("GPUCOMM_TIMEOUT", "7")
        .expect_output("synchronize is still waiting, and rank 2 left the NVSHMEM world")
        .expect_failure("rank 0 itself waits in synchronize, perhaps for rank 2")
        .run(|job| {
            let (world, stream, signal) = start(job)?;
            if job.rank() != LAST {
                signal.wait_until(Compare::Ge, 1, &stream)?;
            }
            world.synchronize(&stream).map_err(say)
        });
}
