//! Calls from several threads.

use std::thread;
use std::time::Duration;

use gpucomm_testing::{Simulation, simulate};
use nccl::{Config, Sum, WindowOptions};

use crate::{assert_error, connect, patient, pause};

#[test]
fn an_abort_ends_a_wait_behind_the_stuck_call_of_a_communicator_that_shares_the_lock() {
    let stuck = Simulation::new(1).env("GPUCOMM_SIM_FAULT", "ncclAllGather=hang");
    stuck.env("NCCL_LAUNCH_ORDER_IMPLICIT", "1").run(|job| {
        let ((first, mut held), (second, mut values)) = (connect(job)?, connect(job)?);
        thread::spawn(move || first.all_gather_in_place(&mut held));
        let aborter = second.clone();
        thread::spawn(move || {
            thread::sleep(Duration::from_secs(1));
            aborter.abort();
        });
        // These succeed until the other call has taken the GPU's lock, and then wait for it.
        let mut results = std::iter::repeat_with(|| {
            thread::sleep(Duration::from_millis(10));
            second.all_reduce_in_place(&mut values, Sum)
        });
        assert_error(results.find(Result::is_err).unwrap(), &["aborted"]);
        Ok(())
    });
}

#[test]
fn windows_released_on_two_threads_are_each_released_once() {
    simulate(1, |job| {
        let (comm, _) = connect(job)?;
        let window = || comm.window(&mut comm.alloc::<u8>(4096)?, WindowOptions::symmetric());
        for _ in 0..200 {
            let (first, second) = (window()?, window()?);
            let other = thread::spawn(|| first.deregister());
            second.deregister()?;
            other.join().unwrap()?;
        }
        Ok(())
    });
}

/// Runs `work` on two communicators of one GPU, on threads that the ranks start in opposite orders.
fn crosswise(
    work: fn(&nccl::Communicator, &mut cudarc::driver::CudaSlice<f32>) -> nccl::Result<()>,
) {
    patient(2).run(|job| {
        let both = [connect(job)?, connect(job)?];
        let threads = both
            .into_iter()
            .enumerate()
            .map(|(index, (comm, mut values))| {
                thread::spawn(move || {
                    pause(300 * u64::from(index != comm.rank()));
                    work(&comm, &mut values).and_then(|()| comm.synchronize())
                })
            });
        Ok(Vec::from_iter(threads)
            .into_iter()
            .try_for_each(|it| it.join().unwrap())?)
    });
}

#[test]
fn two_threads_make_first_calls_in_opposite_orders() {
    crosswise(|comm, values| comm.all_reduce_in_place(values, Sum));
    crosswise(|comm, values| {
        if comm.rank() == 0 {
            comm.send(values, 1)
        } else {
            comm.recv(values, 0)
        }
    });
    crosswise(|comm, _| (0..20).try_for_each(|_| comm.split(Some(0), 0, &Config::new()).map(drop)));
}

#[test]
fn a_registration_is_dropped_at_once_while_a_call_is_stuck() {
    patient(1)
        .env("GPUCOMM_SIM_FAULT", "ncclAllGather=hang")
        .run(|job| {
            let (comm, mut values) = connect(job)?;
            let (registration, stuck) = (comm.register(&comm.alloc::<u8>(8)?)?, comm.clone());
            thread::spawn(move || stuck.all_gather_in_place(&mut values));
            pause(300);
            drop(registration);
            Ok(comm.check()?)
        });
}

#[test]
fn communicators_that_share_resources_fail_together() {
    patient(2).run(|job| {
        let stream = job.device()?.new_stream()?;
        let parent =
            nccl::Communicator::connect_with(job, &stream, &Config::new().split_share(true))?;
        let (child, (stranger, _)) = (
            parent.split(Some(0), 0, &Config::new())?.unwrap(),
            connect(job)?,
        );
        stranger.barrier()?;
        child.abort();
        assert_error(parent.check(), &["it aborted the communicator"]);
        Ok(stranger.barrier()?)
    });
}

/// The worker's read holds up the main thread's stream, on which all work has long finished.
#[test]
fn a_thread_that_only_waits_for_a_worker_need_not_be_told() {
    patient(2).env("GPUCOMM_GRACE", "3").run(|job| {
        let (comm, mut values) = connect(job)?;
        let side = comm.with_stream(&job.device()?.new_stream()?)?;
        let mut sum = side.stream().alloc_zeros::<f32>(values.len())?;
        comm.all_reduce_in_place(&mut values, Sum)?;
        comm.stream().synchronize()?;
        if job.rank() == 1 {
            pause(1000);
            comm.abort();
            return Ok(());
        }
        let worker = || {
            side.all_reduce(&values, &mut sum, Sum)?;
            let mut checks = std::iter::repeat_with(|| job.check()).inspect(|_| pause(10));
            assert_error(checks.find(Result::is_err).unwrap(), &["rank 1"]);
            Ok(side.stream().synchronize()?)
        };
        thread::scope(|scope| scope.spawn(worker).join().unwrap())
    });
}

/// Rank 1 never makes the call.
#[test]
fn an_exit_does_not_wait_for_the_per_thread_stream() {
    let simulation = patient(2).env("GPUCOMM_GRACE", "600");
    simulation.expect_failure("rank 0 left early").run(|job| {
        let (comm, _) = connect(job)?;
        comm.warm_up()?;
        if job.rank() == 1 {
            return Ok(job.barrier()?);
        }
        let comm = comm.with_stream(&job.device()?.per_thread_stream())?;
        let mut values = comm.stream().alloc_zeros::<f32>(8)?;
        comm.all_reduce_in_place(&mut values, Sum)?;
        std::process::exit(7)
    });
}

#[test]
fn a_thread_ends_only_once_its_per_thread_stream_is_idle() {
    patient(2).run(|job| {
        let (comm, _) = connect(job)?;
        comm.warm_up()?;
        let comm = comm.with_stream(&job.device()?.per_thread_stream())?;
        crate::pause(300 * job.rank() as u64);
        let launch = move || {
            let mut values = comm.stream().alloc_zeros::<f32>(8)?;
            comm.all_reduce_in_place(&mut values, Sum)?;
            anyhow::Ok((comm.stream().record_event(None)?, comm))
        };
        let (end, _comm) = std::thread::spawn(launch).join().unwrap()?;
        assert!(end.is_complete());
        Ok(())
    });
}
