//! Handles, futures, deadlines and a framework's graphs, when a rank is late or lost.

use std::thread;
use std::time::{Duration, Instant};

use futures_lite::future::{block_on, poll_once};
use nccl::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nccl::cudarc::driver::{CudaGraph, CudaStream};
use nccl::{Communicator, Config, Shared, Sum};

use crate::{assert_error, connect, late, patient, pause};

fn captured_sum(comm: &Communicator, values: &mut Shared<f32>) -> anyhow::Result<CudaGraph> {
    let stream = comm.stream();
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    let recorded = comm.all_reduce_in_place(values, Sum);
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?;
    recorded?;
    Ok(graph.unwrap())
}

#[test]
fn every_way_to_wait_for_a_handle_names_a_lost_rank_and_gives_the_buffers_back() {
    for way in ["wait", "await", "cancel"] {
        patient(3).run(|job| {
            let (comm, values) = connect(job)?;
            comm.warm_up()?;
            if job.rank() == 2 {
                job.barrier()?;
                comm.abort();
                return Ok(());
            }
            let work = comm.overlap(values, |side, mut it| {
                side.all_reduce_in_place(&mut it, Sum)
            })?;
            let outcome = match way {
                "wait" => job.barrier().map(|()| work.wait())?,
                "await" => job.barrier().map(|()| block_on(work.into_future()))?,
                _ => {
                    assert!(block_on(poll_once(work.into_future())).is_none());
                    job.barrier()?;
                    assert_eq!(comm.synchronize().unwrap_err().culprit(), Some(2));
                    return Ok(());
                }
            };
            let (error, values) = outcome.unwrap_err().into_parts();
            assert_eq!((error.culprit(), values.unwrap().len()), (Some(2), 8));
            Ok(())
        });
    }
}

#[test]
fn a_handle_that_is_forgotten_or_unwound_frees_nothing_early() {
    late(1).run(|job| {
        let (comm, mut sums) = connect(job)?;
        let sevens = || anyhow::Ok(Shared::new(comm.stream().clone_htod(&[7f32; 8])?));
        let unwound = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            comm.overlap(sevens().unwrap(), |side, it| {
                side.all_reduce(&it, &mut sums, Sum)?;
                std::panic::resume_unwind(Box::new(()))
            })
        }));
        assert!(unwound.is_err());
        assert_eq!(comm.stream().clone_dtoh(&sums)?, [7.0; 8]);
        Ok(())
    });
    late(1).run(|job| {
        let (comm, mut sums) = connect(job)?;
        let sevens = comm.stream().clone_htod(&[7f32; 8])?;
        std::mem::forget(comm.overlap(sevens, |side, it| side.all_reduce(&it, &mut sums, Sum))?);
        assert_eq!(comm.stream().clone_dtoh(&sums)?, [7.0; 8]);
        Ok(())
    });
}

#[test]
fn two_threads_use_their_per_thread_streams_in_opposite_orders() {
    patient(2).run(|job| {
        let stream = job.device()?.per_thread_stream();
        let comms = [
            Communicator::connect(job, &stream)?,
            Communicator::connect(job, &stream)?,
        ];
        comms.iter().try_for_each(Communicator::warm_up)?;
        let work = |index: usize| {
            pause(300 * u64::from(index == job.rank()));
            let mut values = stream.clone_htod(&[1f32; 8])?;
            comms[index].all_reduce_in_place(&mut values, Sum)?;
            comms[index].synchronize()?;
            assert_eq!(stream.clone_dtoh(&values)?, [2.0; 8]);
            anyhow::Ok(())
        };
        thread::scope(|scope| {
            let other = scope.spawn(|| work(0));
            work(1).and(other.join().unwrap())
        })
    });
}

#[test]
fn a_communicator_has_its_own_deadline_which_its_children_inherit() {
    patient(2).run(|job| {
        let (other, _) = connect(job)?;
        let config = Config::new().timeout(Duration::from_secs(2));
        let parent = Communicator::connect_with(job, other.stream(), &config)?;
        let child = parent.split(Some(0), 0, &Config::new())?.unwrap();
        child.barrier()?;
        if job.rank() == 0 {
            assert_error(child.barrier(), &["after 2.0s", "rank 1"]);
        }
        job.barrier()?;
        let zero = Config::new().timeout(Duration::ZERO);
        assert_error(other.split(Some(0), 0, &zero), &["it is zero"]);
        Ok(other.barrier()?)
    });
}

#[test]
fn a_long_deadline_outlasts_the_jobs() {
    for of_communicator in [true, false] {
        patient(3).env("GPUCOMM_TIMEOUT", "3").run(|job| {
            let stream = job.device()?.new_stream()?;
            let config = match of_communicator {
                true => Config::new().timeout(Duration::MAX),
                false => Config::new(),
            };
            let comm = Communicator::connect_with(job, &stream, &config)?;
            let mut request = stream.clone_htod(&[job.rank() as u32 + 1])?;
            comm.broadcast_in_place(&mut request, 1)?;
            comm.synchronize()?;
            pause(6000 * u64::from(job.rank() == 0));
            comm.broadcast_in_place(&mut request, 0)?;
            match of_communicator {
                true => block_on(comm.completion()?.into_future())?,
                false => comm.completion()?.wait_timeout(Duration::from_secs(3600))?,
            }
            assert_eq!(stream.clone_dtoh(&request)?, [2]);
            Ok(comm.barrier()?)
        });
    }
}

#[test]
fn a_future_ends_at_its_deadline_with_the_rank_that_is_behind() {
    patient(2).env("GPUCOMM_TIMEOUT", "2").run(|job| {
        if job.rank() == 0 {
            assert_error(block_on(job.barrier_async()), &["rank 1"]);
        }
        while job.check().is_ok() {
            pause(20);
        }
        Ok(())
    });
}

/// Rank 1 makes its calls only when rank 0 has returned from all of its own.
#[test]
fn after_a_warm_up_no_call_waits_for_a_peer() {
    patient(2).run(|job| {
        let stream = job.device()?.new_stream()?;
        let comm = block_on(Communicator::connect_async(job, &stream, &Config::new()))?;
        let (src, mut dst) = (
            stream.clone_htod(&[1u32; 2])?,
            stream.alloc_zeros::<u32>(4)?,
        );
        if job.rank() == 1 {
            job.barrier()?;
        }
        comm.gather(&src, Some(&mut dst), 0)?;
        comm.all_gather_uneven(&src, &mut dst, &[2, 2])?;
        comm.all_reduce_in_place(&mut dst, nccl::Sum)?;
        if job.rank() == 0 {
            job.barrier()?;
        }
        comm.synchronize()?;
        assert_eq!(stream.clone_dtoh(&dst)?, [2; 4]);
        Ok(())
    });
}

#[test]
fn a_poll_and_a_first_call_on_a_stream_do_not_spoil_a_strict_capture() {
    patient(1).run(|job| {
        let (comm, values) = connect(job)?;
        let (mut values, context) = (Shared::new(values), job.device()?);
        let stream = context.new_stream()?;
        (comm.with_stream(&context.new_stream()?)?).all_reduce_in_place(&mut values, Sum)?;
        let earlier = comm.completion()?;
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        earlier.is_complete()?;
        (comm.with_stream(&stream)?).all_reduce_in_place(&mut values, Sum)?;
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        assert!(stream.end_capture(flags)?.is_some());
        Ok(())
    });
}

#[test]
fn a_death_during_a_frameworks_replays_is_reported() {
    patient(3)
        .expect_failure("rank 2")
        .expect_output("told in time")
        .run(|job| {
            let (comm, values) = connect(job)?;
            let graph = captured_sum(&comm, &mut Shared::new(values))?;
            graph.launch()?;
            comm.synchronize()?;
            job.barrier()?;
            if job.rank() == 2 {
                pause(200);
                std::process::abort();
            }
            let start = Instant::now();
            graph.launch()?;
            assert_eq!(comm.synchronize().unwrap_err().culprit(), Some(2));
            assert!(start.elapsed() < job.timeout() / 20);
            println!("told in time");
            Ok(())
        });
}

#[test]
fn a_replay_on_a_stream_that_we_never_saw_is_held_too() {
    let simulation = patient(2).env("GPUCOMM_GRACE", "1");
    simulation
        .expect_failure("no call has returned the error: rank 1")
        .run(|job| {
            let (comm, values) = connect(job)?;
            let unknown: std::sync::Arc<CudaStream> = job.device()?.new_stream()?;
            let mut values = Shared::new(values);
            let graph = captured_sum(&comm, &mut values)?;
            comm.synchronize()?;
            job.barrier()?;
            if job.rank() == 1 {
                pause(200);
                comm.abort();
                pause(10_000);
                return Ok(());
            }
            // SAFETY: the graph and the stream are live.
            unsafe {
                nccl::cudarc::driver::result::graph::launch(
                    graph.cu_graph_exec(),
                    unknown.cu_stream(),
                )
            }?;
            unknown.synchronize()?;
            std::process::abort()
        });
}

#[test]
fn captures_that_differ_are_refused_and_a_captured_communicator_cannot_be_suspended() {
    patient(2).run(|job| {
        let (comm, values) = connect(job)?;
        let values = Shared::new(values);
        let graph = captured_sum(&comm, &mut values.slice(..)?)?;
        assert_error(comm.suspend(), &["a graph uses the communicator"]);
        drop(graph);
        job.barrier()?;
        let own = captured_sum(&comm, &mut values.slice(..3 + job.rank())?);
        assert_error(own.and_then(|_| Ok(comm.barrier()?)), &["3", "4", "rank 1"]);
        Ok(())
    });
}
