//! Failures end in an error that says why.

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;
use gpucomm_testing::{Simulation, simulate};
use nccl::{Communicator, Config, Shared, Sum};

use crate::{assert_error, connect};

fn with_fault(ranks: usize, fault: &str) -> Simulation {
    Simulation::new(ranks).env("GPUCOMM_SIM_FAULT", fault)
}

#[test]
fn an_error_of_nccls_names_the_call_and_reaches_the_peers() {
    with_fault(2, "ncclAllReduce@1=3").run(|job| {
        let (comm, mut values) = connect(job)?;
        job.barrier()?;
        let result = comm
            .all_reduce_in_place(&mut values, Sum)
            .and_then(|()| comm.synchronize());
        assert_eq!(
            result.as_ref().unwrap_err().culprit(),
            (job.rank() == 0).then_some(1)
        );
        assert_error(
            result,
            &["ncclAllReduce failed: internal error", "last error: "],
        );
        assert_error(comm.barrier(), &["ncclAllReduce failed"]);
        Ok(())
    });
}

#[test]
fn an_error_in_the_background_is_found_by_a_check() {
    // Connecting asks first.
    with_fault(1, "ncclCommGetAsyncError#2=6").run(|job| {
        assert_error(
            connect(job)?.0.check(),
            &["remote process", "a peer has exited"],
        );
        Ok(())
    });
}

#[test]
fn an_init_that_never_returns_ends_at_the_deadline() {
    with_fault(2, "ncclCommInitRank@1=hang")
        .env("GPUCOMM_TIMEOUT", "3")
        .run(|job| {
            assert_error(connect(job), &["connecting NCCL timed out"]);
            Ok(())
        });
}

#[test]
fn a_call_that_cannot_be_interrupted_ends_the_process_with_the_reason() {
    with_fault(2, "ncclAllReduce@0=hang,ncclAllReduce@1=kill")
        .env("GPUCOMM_SIM_NCCL", "2.18.3")
        .env("GPUCOMM_GRACE", "1")
        .expect_failure("gpucomm[0]: rank 1")
        .run(|job| Ok(connect(job)?.0.barrier()?));
}

#[test]
fn in_a_forked_child_calls_fail_and_drop_does_nothing() {
    simulate(2, |job| {
        let (comm, mut values) = connect(job)?;
        comm.barrier()?;
        // SAFETY: the child only uses the communicator, and leaves through `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let refused = comm.all_reduce_in_place(&mut values, Sum).is_err()
                && comm.synchronize().is_err()
                && comm.clone().finalize().is_err();
            comm.abort();
            drop(comm);
            // SAFETY: ending the process is always sound.
            unsafe { libc::_exit((!refused).into()) };
        }
        let mut status = -1;
        // SAFETY: `status` is writable.
        assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
        assert_eq!(status, 0);
        comm.all_reduce_in_place(&mut values, Sum)?;
        assert_eq!(comm.stream().clone_dtoh(&values)?, [2.0; 8]);
        Ok(())
    });
}

#[test]
fn an_estimate_that_would_run_is_refused() {
    simulate(2, |job| {
        let stream = job.device()?.new_stream()?;
        let comm = Communicator::connect_with(job, &stream, &Config::new().nonblocking(true))?;
        let mut values = stream.alloc_zeros::<f32>(8)?;
        let estimate = comm.estimate(|group| group.all_reduce_in_place(&mut values, Sum));
        assert_error(estimate, &["non-blocking"]);
        Ok(comm.barrier()?)
    });
}

#[test]
fn an_error_that_cudarc_has_put_aside_is_returned_and_causes_no_panic() {
    simulate(1, |job| {
        let (comm, values) = connect(job)?;
        let error = DriverError(CUresult::CUDA_ERROR_INVALID_VALUE);
        comm.stream().context().record_err::<()>(Err(error));
        let shared = Shared::new(values);
        assert_error(shared.slice(..4), &["CUDA_ERROR_INVALID_VALUE"]);
        assert_eq!(comm.stream().clone_dtoh(&shared.slice(..4)?)?, [1.0; 4]);
        Ok(())
    });
}
