//! Every rank names the rank that began a failure, and the way from there.

use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::CudaContext;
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
        let stream = comm.stream().context().new_stream()?;
        let freed = stream.alloc_zeros::<u8>(8)?.leak();
        // SAFETY: it is not, but the simulator turns the use after the free into a fault.
        unsafe {
            let other = stream.context().new_stream()?;
            stream.synchronize()?;
            cudarc::driver::result::memset_d8_async(freed, 0, 8, other.cu_stream())?;
            cudarc::driver::result::free_async(freed, stream.cu_stream())?;
            assert!(stream.synchronize().and(other.synchronize()).is_err());
        }
        pause(3000);
        assert_error(job.check(), &["rank 1 had a GPU fault"]);
        Ok(())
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
            pause(4500);
        }
        Ok(())
    });
}
