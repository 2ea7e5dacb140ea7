//! Who goes on after a failure, and who does not.

use std::{
    env, process, thread,
    time::{Duration, Instant},
};

use gpucomm_bootstrap::{Error, Job, backend::Operation};

use crate::{deaths::raise, support::*};

/// Makes barriers until the job fails. The survivors then make a few more, and say who they are.
fn survive() {
    let job = Job::from_env().unwrap();
    job.barrier().unwrap();
    println!("UP");
    while job.barrier().is_ok() {
        thread::sleep(Duration::from_millis(100));
    }
    match job.survivors() {
        Ok(rest) => {
            (0..3).for_each(|_| rest.barrier().unwrap());
            println!("finished as {:?}", rest.original_ranks());
        }
        Err(error) => println!("turned down: {error}"),
    }
}

fn assert_all_say(ranks: impl IntoIterator<Item = Running>, words: &str) {
    for outcome in ranks.into_iter().map(Running::finish) {
        outcome.assert_success();
        assert_contains(outcome.output, words);
    }
}

#[test]
#[ignore = "needs root"]
fn the_loss_of_the_first_host_leaves_one_job_soon_after_one_deadline_as_root() {
    let program = Program::new(survive);
    let switch = Switch::new(3);
    let mut ranks = switch.start(&program, &[8, 8, 8], 10);
    switch.cut_off(0);
    let started = Instant::now();
    drop(ranks.drain(..8));
    assert_all_say(ranks, &format!("finished as {:?}", Vec::from_iter(8..24)));
    assert!(
        started.elapsed() < Duration::from_secs(19),
        "{:?}",
        started.elapsed()
    );
}

#[test]
#[ignore = "needs root"]
fn of_two_halves_only_that_of_rank_0_goes_on_as_root() {
    let program = Program::new(survive);
    let switch = Switch::new(2);
    let mut ranks = switch.start(&program, &[2, 2], 4);
    switch.cut_off(1);
    assert_all_say(ranks.drain(..2), "finished as [0, 1]");
    assert_all_say(ranks, "of 4 ranks, only rank 2 and rank 3 asked to go on");
}

#[test]
fn a_frozen_rank_does_not_go_on_alone_when_it_finds_the_others_gone() {
    let program = Program::new(survive);
    side_by_side(
        [(4, 0, "[1, 2, 3]"), (2, 1, "[0]")],
        |(size, frozen, rest)| {
            let mut ranks = program.start(size, &[("GPUCOMM_TIMEOUT", "3")]);
            ranks.iter().for_each(|rank| rank.await_output("UP"));
            let sleeper = ranks.remove(frozen);
            sleeper.signal(libc::SIGSTOP);
            assert_all_say(ranks, &format!("finished as {rest}"));
            sleeper.signal(libc::SIGCONT);
            assert_all_say([sleeper], &format!("gave up on rank {frozen} and went on"));
        },
    );
}

#[test]
fn a_minority_goes_on_when_it_has_seen_the_others_killed_however_late_it_asks() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        let _ = job.barrier();
        if job.rank().to_string() != env::var("LAST").unwrap() {
            raise(libc::SIGKILL);
        }
        // Longer than a lease.
        thread::sleep(Duration::from_secs(6));
        assert_eq!(job.survivors().unwrap().original_ranks(), [job.rank()]);
    });
    side_by_side([(2, 0), (2, 1), (4, 3)], |(size, last)| {
        let variables = [("GPUCOMM_TIMEOUT", "5"), ("LAST", &last.to_string())];
        program.run(size, &variables)[last].assert_success();
    });
}

#[test]
fn a_minority_is_told_why_and_can_ask_again() {
    let refused = std::sync::Barrier::new(2);
    let impatient =
        |_, builder: gpucomm_bootstrap::JobBuilder| builder.timeout(Duration::from_secs(2));
    on_ranks_with(2, impatient, |job| {
        if job.rank() == 1 {
            let error = job.survivors().unwrap_err();
            let is_minority =
                matches!(&error, Error::Minority { survivors, size: 2, .. } if *survivors == [1]);
            assert!(is_minority, "{error}");
        }
        refused.wait();
        assert_eq!(sum(&job.survivors().unwrap()), 3);
    });
}

#[test]
fn ranks_that_die_during_the_recovery_are_left_behind_too() {
    let program = Program::new(|| {
        let mut job = Job::from_env().unwrap();
        let (rank, delay) = (job.rank(), env::var("DELAY").unwrap().parse().unwrap());
        let _ = job.barrier();
        if rank == 0 {
            raise(libc::SIGKILL);
        }
        assert!(job.barrier().is_err());
        // Rank 1 leads the recovery, and would be rank 0 of the survivors.
        if rank == 1 {
            thread::spawn(move || {
                thread::sleep(Duration::from_micros(delay));
                raise(libc::SIGKILL);
            });
        }
        while job.original_ranks() != [2, 3] {
            job = job.survivors().unwrap();
            while job.size() > 2 && job.barrier().is_ok() {}
        }
        assert_eq!(sum(&job), 3);
    });
    for delay in [0, 500, 1000, 2000, 4000, 8000, 16_000, 32_000] {
        let ranks = program.run(4, &[("DELAY", &delay.to_string())]);
        ranks[2..].iter().for_each(Outcome::assert_success);
    }
}

#[test]
fn every_call_and_every_thread_gets_the_one_successor() {
    on_ranks(3, |job| {
        if job.rank() == 0 {
            return;
        }
        let ask = || job.survivors().unwrap();
        let (first, second) = thread::scope(|scope| {
            let other = scope.spawn(ask);
            (ask(), other.join().unwrap())
        });
        // The ranks use different handles, so these must be one job.
        assert_eq!(sum([&first, &second][job.rank() - 1]), 3);
        drop((first, second));
        let again = ask();
        assert!(again.broadcast(again.rank(), &[]).is_err());
        assert_eq!(sum(&ask()), 3);
    });
}

#[test]
fn a_rank_0_that_exits_with_an_error_fails_the_job_and_does_not_wait() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        if job.rank() == 0 {
            drop(job);
            process::exit(3);
        }
        let started = Instant::now();
        while job.check().is_ok() && started.elapsed() < PATIENT {
            thread::sleep(Duration::from_millis(10));
        }
        assert_blames(job.check(), 0, "exited with status 3");
        assert_eq!(job.survivors().unwrap().original_ranks(), [1]);
    });
    let ranks = program.run(2, &[]);
    assert_eq!(ranks[0].status.code(), Some(3));
    ranks[1].assert_success();
}

#[test]
fn rank_0_does_not_wait_at_its_exit_for_a_rank_that_was_left_behind() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        let channel = job.open_channel("test").unwrap();
        if job.rank() == 2 {
            thread::sleep(4 * PATIENT);
        }
        channel.begin(&Operation::named("work")).unwrap();
        let stuck = || gpucomm_bootstrap::Result::<Option<()>>::Ok(None);
        assert_blames(
            channel.wait("work", Some(Duration::from_millis(300)), stuck),
            2,
            "behind",
        );
        assert_eq!(sum(&job.survivors().unwrap()), 3);
    });
    let mut ranks = program.start(3, &[]);
    ranks
        .drain(..2)
        .for_each(|rank| rank.finish().assert_success());
}
