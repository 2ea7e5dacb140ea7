//! Every rank names the rank that began a failure, and the way from there.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, result};
use nccl::{Communicator, Config, RawBuffer, Sum};

use crate::{assert_error, connect, mesh, patient, pause};

const CHAIN: &str = "rank 0 waits on `data` for rank 2, which waits on `tensor` for rank 3";

/// All ranks but the last take a step on the mesh. Gives what it ends with.
fn step_without_rank_3(job: &nccl::Job, fault: impl FnOnce()) -> anyhow::Result<()> {
    let (world, mut values) = connect(job)?;
    let [tensor, data] = mesh(&world)?;
    let mut step = || {
        tensor.all_reduce_in_place(&mut values, Sum)?;
        data.all_reduce_in_place(&mut values, Sum)?;
        data.synchronize()
    };
    step()?;
    if job.rank() == 3 {
        fault();
        return Ok(());
    }
    let error = step().unwrap_err();
    assert_eq!(error.culprit(), Some(3), "{error}");
    println!("{error}");
    Ok(())
}

#[test]
fn a_stall_is_traced_through_the_communicators_of_a_mesh() {
    let simulation = patient(4).env("GPUCOMM_TIMEOUT", "3");
    simulation
        .expect_output(format!("rank 3 is behind on `tensor`; {CHAIN}"))
        .run(|job| step_without_rank_3(job, || pause(6000)));
}

/// No rank is behind on `data`, and yet its operation waits for rank 3.
#[test]
fn a_stall_is_traced_through_work_that_waits_on_a_stream() {
    patient(4).env("GPUCOMM_TIMEOUT", "6").run(|job| {
        let (world, mut values) = connect(job)?;
        let [tensor, data] = mesh(&world)?;
        tensor.barrier()?;
        data.barrier()?;
        let pair = world.split((job.rank() < 2).then_some(0), 0, &Config::new())?;
        pair.iter().try_for_each(Communicator::barrier)?;
        job.barrier()?;
        // The first deadline to pass is that of rank 1, which waits for rank 0.
        let mut step = || match job.rank() {
            1 => pair.as_ref().unwrap().barrier(),
            rank => {
                pause(700);
                if rank == 2 {
                    tensor.all_reduce_in_place(&mut values, Sum)?;
                }
                data.all_reduce_in_place(&mut values, Sum)?;
                data.synchronize()
            }
        };
        if job.rank() == 3 {
            pause(10_000);
        } else {
            let error = step().unwrap_err();
            assert_eq!(error.culprit(), Some(3), "{error}");
        }
        Ok(())
    });
}

#[test]
fn a_rank_that_is_dealing_with_a_failure_is_not_blamed_for_being_late() {
    patient(4).env("GPUCOMM_TIMEOUT", "3").run(|job| {
        let (world, _) = connect(job)?;
        let [tensor, data] = mesh(&world)?;
        data.barrier()?;
        job.barrier()?;
        match job.rank() {
            3 => tensor.abort(),
            2 => assert_error(tensor.barrier(), &["rank 3 failed"]),
            0 => assert_error(data.barrier(), &["rank 3 has already made `tensor` fail"]),
            _ => {}
        }
        if job.rank() == 2 {
            while data.check().is_ok() {
                pause(50);
            }
        }
        Ok(())
    });
}

#[test]
fn a_death_is_traced_through_the_communicators_of_a_mesh() {
    patient(4)
        .expect_failure(format!("lost its connection; {CHAIN}"))
        .run(|job| {
            step_without_rank_3(job, || {
                pause(1000);
                std::process::abort()
            })
        });
}

#[test]
fn communicators_have_names_on_every_release() {
    patient(3).env("GPUCOMM_SIM_NCCL", "2.18.3").run(|job| {
        let ((first, _), (second, _)) = (connect(job)?, connect(job)?);
        let part = |config| {
            anyhow::Ok(
                first
                    .split(Some(job.rank() % 2), 0, &config)?
                    .unwrap()
                    .name(),
            )
        };
        assert_eq!([first.name(), second.name()], ["nccl", "nccl#2"]);
        assert_eq!(
            part(Config::new())?,
            ["nccl[0,2]", "nccl[1]"][job.rank() % 2]
        );
        assert_eq!(part(Config::new().name("data"))?, "data");
        Ok(())
    });
}

#[test]
fn a_gpu_fault_reaches_the_peers_although_its_rank_makes_no_call() {
    patient(2).run(|job| {
        let (comm, mut values) = connect(job)?;
        comm.barrier()?;
        if job.rank() == 0 {
            let start = Instant::now();
            let summed = comm
                .all_reduce_in_place(&mut values, Sum)
                .and_then(|()| comm.synchronize());
            assert_error(
                summed,
                &["rank 1 had a GPU fault: CUDA_ERROR_ILLEGAL_ADDRESS"],
            );
            assert!(start.elapsed() < Duration::from_secs(5));
            return Ok(());
        }
        cause_gpu_fault(comm.stream().context())?;
        pause(3000);
        assert_error(job.check(), &["rank 1 had a GPU fault"]);
        Ok(())
    });
}

#[test]
fn a_gpu_fault_reaches_the_peers_although_its_rank_drops_everything_at_once() {
    patient(2)
        .expect_failure("rank 1 had a GPU fault")
        .run(|job| {
            let stream = job.device()?.new_stream()?;
            let comm = Communicator::connect(job, &stream)?;
            job.barrier()?;
            if job.rank() == 1 {
                cause_gpu_fault(stream.context())?;
                drop(comm);
            }
            loop {
                job.check()?;
                pause(10);
            }
        });
}

fn cause_gpu_fault(context: &Arc<CudaContext>) -> anyhow::Result<()> {
    let (stream, other) = (context.new_stream()?, context.new_stream()?);
    while other.synchronize().is_ok() {
        // SAFETY: it is not, but the simulator turns the use after the free into a fault.
        let _ = unsafe {
            result::malloc_async(stream.cu_stream(), 8).and_then(|freed| {
                result::memset_d8_async(freed, 0, 8, other.cu_stream())?;
                result::free_async(freed, stream.cu_stream())
            })
        };
    }
    Ok(())
}

#[test]
fn a_rank_that_goes_on_with_the_survivors_tells_those_that_have_met_no_failure() {
    patient(4).run(|job| {
        let (world, _) = connect(job)?;
        let [tensor, _] = mesh(&world)?;
        job.barrier()?;
        match job.rank() {
            3 => tensor.abort(),
            2 => assert_error(tensor.barrier(), &["rank 3 failed"]),
            _ => assert_error(job.barrier(), &["rank 3 failed"]),
        }
        Ok(job.survivors()?.barrier()?)
    });
}

#[test]
fn the_threads_of_one_process_hear_of_each_other_under_their_own_ranks() {
    for panics in [true, false] {
        patient(1).run(|_| {
            let streams = (0..4)
                .map(|gpu| CudaContext::new(gpu)?.new_stream())
                .collect::<Result<Vec<_>, _>>()?;
            let work = move |world: Communicator| {
                let [tensor, _] = mesh(&world).unwrap();
                world.barrier().unwrap();
                match world.rank() {
                    3 => {
                        pause(500);
                        assert!(!panics, "a bug in one thread");
                        tensor.abort();
                    }
                    2 => assert_eq!(tensor.barrier().unwrap_err().culprit(), Some(3)),
                    _ => {}
                }
            };
            let threads: Vec<_> = Communicator::for_devices(&streams)?
                .into_iter()
                .map(|comm| thread::spawn(move || work(comm)))
                .collect();
            let succeeded: Vec<_> = threads.into_iter().map(|it| it.join().is_ok()).collect();
            assert_eq!(succeeded, [true, true, true, !panics]);
            Ok(())
        });
    }
}

#[test]
fn a_replay_that_one_rank_skips_is_not_blamed_on_the_hardware() {
    patient(2).env("GPUCOMM_TIMEOUT", "2").run(|job| {
        use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
        let (comm, values) = connect(job)?;
        let stream = comm.stream();
        comm.barrier()?;
        // SAFETY: the memory is never freed.
        let mut raw = unsafe { RawBuffer::<f32>::new(values.leak(), 8) };
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        comm.all_reduce_in_place(&mut raw, Sum)?;
        // The GPU is asked for faults meanwhile, which must not spoil the capture.
        pause(600);
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = stream.end_capture(flags)?.unwrap();
        if job.rank() == 0 {
            graph.launch()?;
            assert_error(
                comm.synchronize(),
                &["Either a rank has skipped work that is not counted"],
            );
        } else {
            while comm.check().is_ok() {
                pause(20);
            }
        }
        Ok(())
    });
}

/// Ranks 1 and 2 have issued the same operation, which rank 2 cannot launch until it has connected.
#[test]
fn a_stall_is_traced_through_a_call_that_waits_to_connect() {
    let simulation = patient(4).env("GPUCOMM_TIMEOUT", "6");
    simulation.run(|job| {
        let ((world, mut first), rank) = (connect(job)?, job.rank());
        let mut second = first.clone();
        let pair = |low: usize| {
            let is_member = (low..=low + 1).contains(&rank);
            world.split(is_member.then_some(0), 0, &Config::new())
        };
        let mut pairs = [pair(0)?, pair(1)?, pair(2)?].into_iter().flatten();
        let (lower, upper) = (pairs.next().unwrap(), pairs.next());
        let outcome = match (rank, &upper) {
            (0, _) => lower.barrier(),
            (1, Some(upper)) => {
                pause(700);
                upper
                    .all_reduce_in_place(&mut first, Sum)
                    .and_then(|()| upper.synchronize())
            }
            (2, Some(upper)) => {
                pause(700);
                lower.group(|group| {
                    group.all_reduce_in_place(&mut first, Sum)?;
                    group.on(upper).all_reduce_in_place(&mut second, Sum)
                })
            }
            _ => {
                pause(10_000);
                return Ok(());
            }
        };
        let error = outcome.unwrap_err();
        assert_eq!(error.culprit(), Some(3), "{error}");
        Ok(())
    });
}
