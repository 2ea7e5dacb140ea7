//! Ranks that stall.

use std::{
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use gpucomm_bootstrap::{
    Error, Job, JobBuilder, Result,
    backend::{Channel, Direction, Operation},
};

use crate::support::*;

fn impatient(_: usize, builder: JobBuilder) -> JobBuilder {
    builder.timeout(Duration::from_secs(2))
}

/// Once all ranks have come here, rank `waiter` runs out of time.
fn time_out(job: &Job, channel: &Channel, waiter: usize) -> Error {
    job.barrier().unwrap();
    let timeout = (job.rank() == waiter).then_some(Duration::ZERO);
    channel
        .wait("synchronize", timeout, || Result::<Option<()>>::Ok(None))
        .unwrap_err()
}

#[test]
fn a_timeout_tells_all_who_is_behind_and_what_each_did_last() {
    for slow in [0, 2] {
        on_ranks(3, |job| {
            let channel = job.open_channel("test").unwrap();
            for _ in 0..if job.rank() == slow { 411 } else { 412 } {
                channel.begin(&ALL_REDUCE).unwrap();
            }
            let error = time_out(&job, &channel, 1);
            assert!(
                matches!(&error, Error::Timeout { behind, .. } if *behind == [slow]),
                "{error}"
            );
            assert_contains(&error, &format!("rank {slow} is behind"));
            assert_contains(
                &error,
                &format!("rank {slow}: #408 all_reduce(1024 f32, sum)"),
            );
            assert_contains(&error, "#412 all_reduce");
        });
    }
}

#[test]
fn a_timeout_finds_a_mismatch_that_was_not_checked() {
    on_ranks(3, |job| {
        let channel = job.open_channel("test").unwrap();
        channel
            .begin(&Operation {
                count: 1024 - job.rank() / 2,
                ..ALL_REDUCE
            })
            .unwrap();
        assert_blames::<()>(
            Err(time_out(&job, &channel, 0)),
            2,
            "called all_reduce(1023 f32, sum)",
        );
    });
}

#[test]
fn a_timeout_blames_the_end_of_a_chain_of_transfers() {
    on_ranks(3, |job| {
        let channel = job.open_channel("test").unwrap();
        if job.rank() < 2 {
            channel
                .begin_transfer(ALL_REDUCE, job.rank() + 1, Direction::Receive)
                .unwrap();
        }
        assert_blames::<()>(
            Err(time_out(&job, &channel, 0)),
            2,
            "is behind on `test`, and also rank 1",
        );
    });
}

#[test]
fn a_timeout_says_when_the_rank_behind_waits_elsewhere() {
    on_ranks_with(2, impatient, |job| {
        let [first, second] = [(); 2].map(|()| job.open_channel("test").unwrap());
        if job.rank() == 0 {
            let is_over = || Ok::<_, Error>((!first.is_healthy()).then_some(()));
            second.wait("a signal", Some(PATIENT), is_over).unwrap();
        } else {
            let hint = "rank 0 itself waits in a signal, perhaps for rank 1";
            assert_blames(first.exchange("finalize", &()), 0, hint);
        }
    });
}

#[test]
fn a_timeout_blames_nobody_when_all_are_level() {
    on_ranks(2, |job| {
        let channel = job.open_channel("test").unwrap();
        channel.begin(&ALL_REDUCE).unwrap();
        assert_eq!(time_out(&job, &channel, 0).culprit(), None);
    });
}

#[test]
fn a_stall_is_found_while_no_rank_is_in_a_wait_of_ours() {
    on_ranks_with(2, impatient, |job| {
        let channel = job.open_channel("test").unwrap();
        if job.rank() == 0 {
            channel.begin(&ALL_REDUCE).unwrap();
        }
        let started = Instant::now();
        while channel.is_healthy() && started.elapsed() < PATIENT {
            thread::sleep(Duration::from_millis(10));
        }
        assert_blames(channel.check(), 1, "is behind");
    });
}

#[test]
fn neither_lagging_nor_resting_together_is_a_stall() {
    on_ranks_with(2, impatient, |job| {
        let [lagging, resting] = [(); 2].map(|()| job.open_channel("test").unwrap());
        resting.begin(&ALL_REDUCE).unwrap();
        (0..30)
            .filter(|_| job.rank() == 0)
            .for_each(|_| lagging.begin(&ALL_REDUCE).unwrap());
        for _ in 0..30 {
            thread::sleep(Duration::from_millis(100));
            job.barrier().unwrap();
            if job.rank() == 1 {
                lagging.begin(&ALL_REDUCE).unwrap();
            }
        }
        lagging.check().and(resting.check()).unwrap();
    });
}

#[test]
fn survivors_go_on_without_a_stalled_rank_which_is_then_told_so() {
    for slow in [0, 2] {
        let regrouped = Barrier::new(3);
        on_ranks(3, |job| {
            let channel = job.open_channel("test").unwrap();
            if job.rank() != slow {
                channel.begin(&ALL_REDUCE).unwrap();
            }
            assert_eq!(time_out(&job, &channel, 1).culprit(), Some(slow));
            if job.rank() == slow {
                regrouped.wait();
                assert!(matches!(job.survivors(), Err(Error::Excluded { .. })));
            } else {
                let rest = job.survivors();
                regrouped.wait();
                assert_eq!(sum(&rest.unwrap()), 3);
            }
        });
    }
}

#[test]
fn a_call_that_cannot_be_interrupted_ends_the_process_with_the_report() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        let channel = job.open_channel("test").unwrap();
        drop(channel.uninterruptible("an_earlier_call"));
        if job.rank() == 0 {
            channel.begin(&ALL_REDUCE).unwrap();
            let _guard = channel.uninterruptible("nvshmem_barrier");
            thread::sleep(PATIENT);
        } else {
            // Outlives the grace, to show that a rank without a guard is left alone.
            thread::sleep(Duration::from_secs(6));
            assert_blames(channel.check(), 1, "is behind");
        }
    });
    let ranks = program.run(2, &[("GPUCOMM_TIMEOUT", "2")]);
    ranks[0].assert_failure("because nvshmem_barrier cannot be interrupted");
    ranks[0].assert_failure("rank 1 is behind");
    ranks[1].assert_success();
}

#[test]
fn a_stuck_launch_ends_the_process_but_many_short_ones_do_not() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        let channel = job.open_channel("test").unwrap();
        channel.begin(&ALL_REDUCE).unwrap();
        channel.fail("a test");
        for _ in 0..60 {
            let _launching = channel.launching();
            thread::sleep(Duration::from_millis(50));
        }
        eprintln!("outlived the short ones");
        let _launching = channel.launching();
        thread::sleep(PATIENT);
    });
    let ranks = program.run(1, &[("GPUCOMM_GRACE", "1")]);
    ranks[0].assert_failure("outlived the short ones");
    ranks[0].assert_failure("because all_reduce cannot be interrupted");
}
