//! Versions, devices, faults and the leak check.

use std::collections::BTreeSet;

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, DriverError};
use gpucomm_testing::{Simulation, simulate};
use nccl_sys::Version;

#[test]
fn every_rank_gets_a_gpu_of_its_own() {
    simulate(9, |job| {
        let uuids = job.all_gather(&job.device()?.uuid()?.bytes.map(|byte| byte as u8))?;
        assert_eq!(uuids.into_iter().collect::<BTreeSet<_>>().len(), 9);
        Ok(())
    });
}

#[test]
fn the_number_of_devices_can_be_chosen() {
    let none = Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE));
    for (name, value, count) in [
        ("GPUCOMM_SIM_DEVICES", "3", Ok(3)),
        ("GPUCOMM_SIM_DEVICES", "0", none),
        ("CUDA_VISIBLE_DEVICES", "", none),
        ("CUDA_VISIBLE_DEVICES", "5,GPU-00000002,99,1", Ok(2)),
    ] {
        Simulation::new(1).env(name, value).run(|_| {
            assert_eq!(CudaContext::device_count(), count);
            Ok(())
        });
    }
}

#[test]
fn an_old_version_lacks_the_newer_functions() {
    Simulation::new(1)
        .env("GPUCOMM_SIM_NCCL", "2.18.3")
        .run(|_| {
            let nccl = nccl_sys::load()?;
            assert_eq!(nccl.version(), Version::new(2, 18, 3));
            assert!(nccl.ncclCommSplit().is_ok() && nccl.ncclMemAlloc().is_err());
            Ok(())
        });
}

#[test]
fn a_malformed_setting_ends_the_process_and_is_named() {
    for (name, value) in [
        ("NCCL", "new"),
        ("DEVICES", "-1"),
        ("FAULT", "cuInit"),
        ("NVSHMEM_MODE", "fast"),
    ] {
        let name = format!("GPUCOMM_SIM_{name}");
        let simulation = Simulation::new(1).env(&name, value);
        simulation
            .expect_failure(format!("{name} is {value:?}; expected"))
            .run(|job| Ok(job.device().map(drop)?));
    }
}

#[test]
fn an_injected_death_is_heard_of_by_the_other_rank() {
    for action in ["exit", "kill"] {
        let simulation =
            Simulation::new(2).env("GPUCOMM_SIM_FAULT", format!("cuStreamCreate@1={action}"));
        simulation
            .expect_failure("the culprit is Some(1)")
            .run(|job| {
                job.device()?.new_stream()?;
                println!("the culprit is {:?}", job.barrier().unwrap_err().culprit());
                Ok(())
            });
    }
}

#[test]
fn the_leak_check_fails_only_a_process_that_leaks() {
    let simulation = Simulation::new(1).env("GPUCOMM_SIM_LEAKS", "1");
    simulation
        .clone()
        .run(|job| Ok(job.device()?.new_stream()?.alloc_zeros::<u8>(1).map(drop)?));
    simulation
        .expect_failure("leaked: 1 x allocation, 2 x event, 1 x stream")
        .run(|job| {
            std::mem::forget(job.device()?.new_stream()?.alloc_zeros::<u8>(1)?);
            Ok(())
        });
}
