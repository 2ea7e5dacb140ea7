//! Processes that die, freeze, exit or fork, with no launcher to help.

use std::{env, mem, process, thread, time::Duration};

use gpucomm_bootstrap::{Error, Job};

use crate::support::*;

pub fn raise(signal: i32) {
    // SAFETY: sending a signal to this process has no preconditions.
    unsafe { libc::kill(libc::getpid(), signal) };
}

fn culprit() -> usize {
    env::var("CULPRIT").unwrap().parse().unwrap()
}

/// A barrier that only the culprit must get through: its death may cut the others short.
fn await_failure(job: &Job, culprit: usize) {
    let done = job.barrier();
    assert!(job.rank() != culprit || done.is_ok());
}

#[test]
fn a_killed_rank_is_named_and_the_survivors_go_on() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        let channel = job.open_channel("test").unwrap();
        await_failure(&job, culprit());
        if job.rank() == culprit() {
            raise(libc::SIGKILL);
        }
        assert_blames::<()>(Err(wait_forever(&channel)), culprit(), "was killed");
        let rest = job.survivors().unwrap();
        assert!(
            rest.original_ranks()
                .iter()
                .copied()
                .eq((0..4).filter(|&rank| rank != culprit()))
        );
        assert_eq!((rest.local_size(), sum(&rest)), (3, 6));
    });
    for (culprit, speaker) in [(0, 1), (1, 0), (3, 0)] {
        let mut ranks = program.run(4, &[("CULPRIT", &culprit.to_string())]);
        assert_contains(
            &ranks[speaker].output,
            &format!("gpucomm[{speaker}]: rank {culprit} was killed"),
        );
        ranks.remove(culprit);
        ranks.iter().for_each(Outcome::assert_success);
    }
}

#[test]
fn the_two_lowest_ranks_can_die_together_and_survivors_can_lose_another() {
    let program = Program::new(|| {
        let mut job = Job::from_env().unwrap();
        for doomed in [&[0, 1][..], &[2]] {
            let _ = job.barrier();
            if doomed.contains(&job.original_ranks()[job.rank()]) {
                raise(libc::SIGKILL);
            }
            assert!(job.barrier().is_err());
            job = job.survivors().unwrap();
        }
        assert_eq!((job.original_ranks(), sum(&job)), (&[3, 4][..], 3));
    });
    program.run(5, &[])[3..]
        .iter()
        .for_each(Outcome::assert_success);
}

#[test]
fn news_still_travels_after_rank_0_has_finished() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        let world = job.open_channel("test").unwrap();
        if job.rank() > 0 {
            let rest = world.split(&[1, 2, 3]).unwrap().unwrap();
            assert_blames(job.barrier(), 0, "left early");
            let met = rest.exchange("meet", &());
            if job.rank() == culprit() {
                met.unwrap();
                raise(libc::SIGKILL);
            }
            assert_blames::<()>(Err(wait_forever(&rest)), culprit(), "was killed");
        }
    });
    for culprit in [1, 3] {
        let mut ranks = program.run(4, &[("CULPRIT", &culprit.to_string())]);
        ranks.remove(culprit);
        ranks.iter().for_each(Outcome::assert_success);
    }
}

#[test]
fn a_rank_that_calls_exit_is_named() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        let [unmatched, in_flight] = [(); 2].map(|()| job.open_channel("test").unwrap());
        in_flight.begin(&ALL_REDUCE).unwrap();
        if job.rank() == culprit() {
            process::exit(0);
        }
        assert_blames(unmatched.exchange("next", &()), culprit(), "exited");
        assert_blames::<()>(Err(wait_forever(&in_flight)), culprit(), "exited");
    });
    for culprit in ["0", "1"] {
        program
            .run(2, &[("CULPRIT", culprit)])
            .iter()
            .for_each(Outcome::assert_success);
    }
}

#[test]
fn a_job_that_is_never_dropped_reports_no_failure() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        let channel = job.open_channel("test").unwrap();
        channel.begin(&ALL_REDUCE).unwrap();
        thread::sleep(Duration::from_millis(750) * job.rank() as u32);
        job.check().unwrap();
        mem::forget((job, channel));
    });
    program.run(3, &[]).iter().for_each(Outcome::assert_healthy);
}

#[test]
fn a_frozen_rank_is_named_and_left_behind() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        let pids = job.all_gather(&process::id().to_ne_bytes()).unwrap();
        if job.rank() == culprit() {
            raise(libc::SIGSTOP);
            return;
        }
        let (failure, rest) = (job.barrier(), job.survivors());
        let frozen = i32::from_ne_bytes(pids[culprit()][..].try_into().unwrap());
        if rest.as_ref().map_or(true, |rest| rest.rank() == 0) {
            // SAFETY: sending a signal has no preconditions.
            unsafe { libc::kill(frozen, libc::SIGCONT) };
        }
        assert_blames(failure, culprit(), "");
        assert_eq!(sum(&rest.unwrap()), 3);
    });
    thread::scope(|scope| {
        for culprit in ["0", "2"] {
            let run = || program.run(3, &[("CULPRIT", culprit), ("GPUCOMM_TIMEOUT", "3")]);
            scope.spawn(move || run().iter().for_each(Outcome::assert_success));
        }
    });
}

#[test]
fn in_a_forked_child_calls_fail_and_drop_does_nothing() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        let channel = job.open_channel("test").unwrap();
        // SAFETY: the child takes no lock but those of `malloc`, which survive a fork.
        if unsafe { libc::fork() } == 0 {
            let results = [
                job.barrier(),
                channel.begin(&ALL_REDUCE),
                Job::from_env().map(drop),
                job.device().map(drop),
            ];
            let refused = results
                .iter()
                .all(|result| matches!(result, Err(Error::Forked)));
            drop((job, channel));
            process::exit(i32::from(!refused));
        }
        let mut status = -1;
        // SAFETY: `status` is writable.
        unsafe { libc::wait(&mut status) };
        assert_eq!((status, sum(&job)), (0, 3));
    });
    program.run(2, &[]).iter().for_each(Outcome::assert_healthy);
}

#[test]
fn a_forked_child_does_not_hide_the_death_of_its_rank() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        let pids = job.all_gather(&process::id().to_ne_bytes()).unwrap();
        if job.rank() == 0 {
            return assert_blames(job.barrier(), 1, "was killed");
        }
        let witness = i32::from_ne_bytes(pids[0][..].try_into().unwrap());
        // SAFETY: the child makes only system calls. It stays for as long as rank 0 does.
        unsafe {
            if libc::fork() == 0 {
                while libc::kill(witness, 0) == 0 {
                    libc::usleep(10_000);
                }
                libc::_exit(0);
            }
        }
        raise(libc::SIGKILL);
    });
    program.run(2, &[("GPUCOMM_TIMEOUT", "20")])[0].assert_success();
}

#[test]
fn a_process_that_is_ended_passes_its_reason_on() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        let channel = job.open_channel("test").unwrap();
        await_failure(&job, 1);
        if job.rank() == 1 {
            channel.fail("no driver");
            let _guard = channel.uninterruptible("a_call");
            thread::sleep(PATIENT);
        }
        assert_blames(job.barrier(), 1, "failed: no driver");
    });
    let ranks = program.run(2, &[("GPUCOMM_GRACE", "0.2")]);
    ranks[0].assert_success();
    ranks[1]
        .assert_failure("gpucomm[1]: ending this process, because a_call cannot be interrupted");
}
