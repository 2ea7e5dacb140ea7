//! Calls from several threads.

use std::thread;
use std::time::Duration;

use gpucomm_testing::{Simulation, simulate};
use nccl::{Sum, WindowOptions};

use crate::{assert_error, connect};

#[test]
fn an_abort_ends_a_wait_behind_another_communicators_stuck_call() {
    let stuck = Simulation::new(1).env("GPUCOMM_SIM_FAULT", "ncclAllGather=hang");
    stuck.run(|job| {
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
