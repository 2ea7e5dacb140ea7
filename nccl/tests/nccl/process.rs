//! The host program can switch off what touches the whole process.

use std::sync::mpsc;

use nccl::Sum;
use nccl::process::{self, Effect};

use crate::{assert_error, connect, patient, pause};

#[test]
fn with_the_exit_off_stuck_work_stays_stuck_and_a_callback_hears_why() {
    for variable in ["exit", ""] {
        patient(2).env("GPUCOMM_DISABLE", variable).run(|job| {
            if variable.is_empty() {
                process::disable(Effect::Exit);
            }
            let (sender, stuck) = mpsc::channel();
            process::set_grace(std::time::Duration::from_millis(300));
            process::on_stuck(move |error| sender.send(error.culprit()).unwrap());
            let (comm, mut values) = connect(job)?;
            comm.barrier()?;
            if job.rank() == 1 {
                return Ok(job.barrier()?);
            }
            comm.all_reduce_in_place(&mut values, Sum)?;
            job.barrier()?;
            assert_eq!(stuck.recv()?, Some(1));
            let event = comm.stream().record_event(None)?;
            pause(500);
            assert!(!event.is_complete());
            assert_error(comm.check(), &["rank 1 left early"]);
            Ok(event.synchronize()?)
        });
    }
}

#[test]
fn with_the_exit_hook_off_the_program_asks_for_its_status() {
    patient(2)
        .env("GPUCOMM_DISABLE", "exit-hook, stderr")
        .run(|job| {
            let (comm, mut values) = connect(job)?;
            comm.barrier()?;
            if job.rank() == 0 {
                comm.all_reduce_in_place(&mut values, Sum)?;
            }
            job.barrier()?;
            drop(comm);
            assert_eq!(process::finish(0), i32::from(job.rank() == 0));
            Ok(())
        });
}

#[test]
fn an_unknown_effect_is_refused() {
    let simulation = patient(1).env("GPUCOMM_DISABLE", "exit,hook");
    simulation
        .expect_failure("GPUCOMM_DISABLE: \"hook\" is none of exit, exit-hook")
        .run(|_| Ok(()));
}
