//! When a PE fails, the others learn which one, and nobody hangs.
//!
//! The job's deadline is ten minutes unless a test sets it, so a failure that only the deadline
//! would reveal fails the test.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpucomm_testing::Simulation;
use nvshmem::cudarc::driver::CudaStream;
use nvshmem::{Compare, Job, Max, Sum, World};

const LAST: usize = 2;

fn simulation() -> Simulation {
    Simulation::new(LAST + 1)
        .env("GPUCOMM_TIMEOUT", "600")
        .env("GPUCOMM_GRACE", "2")
        .timeout(Duration::from_secs(60))
}

fn start(job: &Job) -> Result<(World, Arc<CudaStream>)> {
    let started = (World::init(job)?, job.device()?.new_stream()?);
    job.barrier()?;
    Ok(started)
}

/// Says on the output that `outcome` blames the last rank, and passes it on.
fn blame<T>(outcome: nvshmem::Result<T>) -> Result<()> {
    let error = outcome.err().context("nothing failed")?;
    ensure!(
        error.to_string().contains("rank 2"),
        "the wrong rank is blamed: {error}"
    );
    println!("blamed the last rank");
    Err(error.into())
}

fn exit() -> Result<()> {
    std::process::exit(3)
}

fn kill() -> Result<()> {
    // SAFETY: this only ends the process.
    unsafe { libc::raise(libc::SIGKILL) };
    Ok(())
}

const FAULTS: [fn() -> Result<()>; 4] = [exit, kill, || panic!("a bug"), || bail!("no data")];

#[test]
fn a_wait_ends_with_the_name_of_a_pe_that_exits_is_killed_panics_or_returns() {
    for fault in FAULTS {
        simulation()
            .expect_failure("blamed the last rank")
            .run(|job| {
                let (world, stream) = start(job)?;
                if job.rank() == LAST {
                    return fault();
                }
                blame(
                    world
                        .barrier_all(&stream)
                        .and_then(|()| world.synchronize(&stream)),
                )
            });
    }
}

#[test]
fn an_allocation_ends_with_the_name_of_a_pe_that_has_gone() {
    for fault in FAULTS {
        simulation()
            .expect_failure("blamed the last rank")
            .run(|job| {
                let (world, _) = start(job)?;
                if job.rank() == LAST {
                    fault()
                } else {
                    blame(world.alloc::<u8>(8))
                }
            });
    }
}

/// Only the watchdog can end these ranks: the faulty one stays, so the launcher sees no failure.
#[test]
fn a_pe_blocked_in_cudarc_behind_a_peer_that_has_gone_is_ended() {
    for mode in ["local", "shared-gpu"] {
        let simulation = simulation().env("GPUCOMM_SIM_NVSHMEM_MODE", mode);
        simulation
            .expect_failure("no call has returned the error: rank 2")
            .run(|job| {
                let (world, stream) = start(job)?;
                if job.rank() == LAST {
                    std::thread::sleep(Duration::from_millis(500));
                    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(move || {
                        let _world = world;
                        panic!("a bug");
                    }));
                    std::thread::sleep(Duration::MAX);
                    return Ok(());
                }
                world.barrier_all(&stream)?;
                Ok(stream.synchronize()?)
            });
    }
}

#[test]
fn a_stalled_pe_is_named_at_the_deadline() {
    simulation()
        .env("GPUCOMM_TIMEOUT", "3")
        .expect_failure("blamed the last rank")
        .run(|job| {
            let (world, stream) = start(job)?;
            if job.rank() == LAST {
                std::thread::sleep(Duration::MAX);
            }
            blame(
                world
                    .barrier_all(&stream)
                    .and_then(|()| world.synchronize(&stream)),
            )
        });
}

#[test]
fn a_wait_for_a_signal_that_never_comes_ends_at_the_deadline() {
    Simulation::new(1)
        .env("GPUCOMM_TIMEOUT", "2")
        .expect_failure("synchronize")
        .run(|job| {
            let (world, stream) = start(job)?;
            world
                .alloc::<u64>(1)?
                .signal(0)?
                .wait_until(Compare::Eq, 1, &stream)?;
            Ok(world.synchronize(&stream)?)
        });
}

#[test]
fn a_drop_that_the_others_never_join_fails_the_process() {
    let simulation = simulation().env("GPUCOMM_TIMEOUT", "3");
    simulation
        .expect_failure("cannot finalize NVSHMEM")
        .run(|job| {
            let _started = start(job)?;
            if job.rank() == LAST {
                std::thread::sleep(Duration::MAX);
            }
            Ok(())
        });
}

#[test]
fn the_pe_whose_collective_differs_is_named() {
    for difference in ["count", "type", "operator", "root", "operation", "address"] {
        simulation()
            .expect_failure("blamed the last rank")
            .run(|job| {
                let (world, stream) = start(job)?;
                let (team, stream, is_odd) = (world.team(), &stream, job.rank() == LAST);
                let (src, mut dst) = (world.alloc::<f32>(1024)?, world.alloc::<f32>(1024)?);
                let (integers, mut sums) = (world.alloc::<i32>(1024)?, world.alloc::<i32>(1024)?);
                let launched = match difference {
                    "root" => team.broadcast(&src, &mut dst, usize::from(is_odd), stream),
                    "count" if is_odd => {
                        team.reduce(&src.slice(..1000)?, &mut dst.slice(..1000)?, Sum, stream)
                    }
                    "type" if is_odd => team.reduce(&integers, &mut sums, Sum, stream),
                    "operator" if is_odd => team.reduce(&src, &mut dst, Max, stream),
                    "operation" if is_odd => team.barrier(stream),
                    "address" if is_odd => team.reduce(&dst, &mut src.clone(), Sum, stream),
                    _ => team.reduce(&src, &mut dst, Sum, stream),
                };
                blame(launched.and_then(|()| world.synchronize(stream)))
            });
    }
}

/// A real GPU would block that launch in the driver, while it loads the kernel.
#[test]
fn a_first_collective_that_differs_is_refused_before_its_launch() {
    simulation()
        .expect_failure("blamed the last rank")
        .run(|job| {
            let (world, stream) = start(job)?;
            let (mut values, root) = (world.alloc::<f32>(8)?, usize::from(job.rank() == LAST));
            job.barrier()?;
            blame(world.team().broadcast_in_place(&mut values, root, &stream))
        });
}

#[test]
fn a_member_that_drops_its_team_early_is_named() {
    simulation()
        .expect_failure("blamed the last rank")
        .run(|job| {
            let (world, stream) = start(job)?;
            match world.team().split_strided(1, 1, 2)? {
                Some(team) if job.rank() != LAST => blame(
                    team.barrier(&stream)
                        .and_then(|()| world.synchronize(&stream)),
                ),
                _ => Ok(()),
            }
        });
}

#[test]
fn an_allocator_that_fails_on_one_pe_fails_the_job() {
    let simulation = simulation().env("GPUCOMM_SIM_FAULT", "nvshmem_malloc#2@2=1");
    simulation
        .expect_failure("blamed the last rank")
        .run(|job| {
            let (world, _) = start(job)?;
            let outcome = world.alloc::<u8>(8);
            if job.rank() == LAST {
                Ok(outcome.map(drop)?)
            } else {
                blame(outcome)
            }
        });
}

#[test]
fn in_the_child_of_a_fork_calls_fail_and_drops_do_nothing() {
    Simulation::new(2).run(|job| {
        let (world, stream) = start(job)?;
        let (inbox, team) = (world.alloc::<u8>(1)?, world.team().split_2d(1)?.1);
        // SAFETY: the child makes only the calls under test, then ends at once.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let outcomes = [
                inbox.put_value(0, 1, 0, &stream),
                inbox.to_vec(&stream).map(drop),
                team.barrier(&stream),
                world.alloc::<u8>(1).map(drop),
            ];
            let is_refused = |outcome: &nvshmem::Result<()>| {
                outcome
                    .as_ref()
                    .is_err_and(|e| e.to_string().contains("fork"))
            };
            let status = i32::from(!outcomes.iter().all(is_refused));
            drop((inbox, team, world));
            // SAFETY: this only ends the process.
            unsafe { libc::_exit(status) };
        }
        let mut status = -1;
        // SAFETY: `status` is valid for a write.
        unsafe { libc::waitpid(child, &mut status, 0) };
        ensure!(status == 0, "the child ended with {status}");
        team.barrier(&stream)?;
        ensure!(inbox.to_vec(&stream)? == [0]);
        drop((inbox, team));
        Ok(world.finalize()?)
    });
}
