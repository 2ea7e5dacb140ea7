//! Machines that lack something.

use gpucomm_testing::Simulation;
use nccl::{Communicator, Config, F8E4M3, Shared, Sum, Tuning};

use crate::{assert_error, connect};

#[test]
fn no_gpu_is_an_error() {
    Simulation::new(1)
        .env("GPUCOMM_SIM_DEVICES", "0")
        .run(|job| {
            assert_error(connect(job), &["GPU"]);
            Ok(())
        });
}

#[test]
fn a_missing_library_names_the_setting() {
    Simulation::new(2)
        .env("NCCL_LIB_DIR", "/nowhere")
        .run(|job| {
            assert_error(connect(job), &["NCCL_LIB_DIR", "/nowhere"]);
            Ok(())
        });
}

#[test]
fn two_ranks_on_one_gpu_are_named_before_init() {
    let init_would_end_it = "ncclCommInitRank=exit";
    Simulation::new(3)
        .env("GPUCOMM_SIM_FAULT", init_would_end_it)
        .run(|job| {
            let stream = cudarc::driver::CudaContext::new(job.rank() % 2)?.new_stream()?;
            assert_error(
                Communicator::connect(job, &stream),
                &["rank 0 and rank 2", "--share-gpu"],
            );
            Ok(())
        });
}

#[test]
fn an_old_library_names_both_versions_and_stays_usable() {
    Simulation::new(2)
        .env("GPUCOMM_SIM_NCCL", "2.16.2")
        .run(|job| {
            let (comm, values) = connect(job)?;
            let loaded = &format!("loaded 2.16.2 from {}", nccl::library_path()?.display());
            assert_error(
                comm.register(&Shared::new(values)),
                &["needs NCCL 2.19", loaded],
            );
            assert_error(
                comm.split(Some(0), 0, &Config::new()),
                &["needs NCCL 2.18", loaded],
            );
            assert_error(
                comm.with_tuning(&Tuning::new()),
                &["needs NCCL 2.31", loaded],
            );
            let mut small = comm.stream().alloc_zeros::<F8E4M3>(4)?;
            assert_error(
                comm.all_reduce_in_place(&mut small, Sum),
                &["needs NCCL 2.24", loaded],
            );
            let limited =
                Communicator::connect_with(job, comm.stream(), &Config::new().max_ctas(4));
            assert_error(limited, &["max_ctas needs NCCL 2.17", loaded]);
            Ok(comm.barrier()?)
        });
}

#[test]
fn calls_that_need_no_peer_stay_out_of_a_release_that_leaks_for_them() {
    let calls = ["AllReduce", "AllGather", "AlltoAll", "GroupStart"];
    let would_end_it = calls.map(|call| format!("nccl{call}=exit")).join(",");
    Simulation::new(2)
        .env("GPUCOMM_SIM_NCCL", "2.28.9")
        .env("GPUCOMM_SIM_FAULT", would_end_it)
        .run(|job| {
            let (comm, ones) = connect(job)?;
            let stream = comm.stream();
            let (none, mut empty) = (stream.null::<f32>()?, stream.null::<f32>()?);
            comm.all_reduce_in_place(&mut empty, Sum)?;
            comm.all_to_all_uneven(&none, &[0, 0], &mut empty, &[0, 0])?;

            let alone = comm.split(Some(job.rank()), 0, &Config::new())?.unwrap();
            let zeros = || stream.alloc_zeros::<f32>(8).map(Shared::new);
            let (mut eager, mut grouped, mut replayed) = (zeros()?, zeros()?, zeros()?);
            alone.all_reduce(&ones, &mut eager, Sum)?;
            alone.group(|group| group.all_gather(&eager, &mut grouped))?;
            alone
                .capture(|graph| graph.step(|step| step.all_to_all(&grouped, &mut replayed)))?
                .launch()?;
            assert_eq!(stream.clone_dtoh(&replayed)?, [1.0; 8]);
            Ok(())
        });
}
