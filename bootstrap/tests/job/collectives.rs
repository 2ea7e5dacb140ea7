//! Healthy jobs.

use std::{fs, thread};

use gpucomm_bootstrap::{
    Error, Job, Launcher,
    backend::{Channel, Direction},
};

use crate::support::*;

#[test]
fn values_arrive_in_rank_order_whatever_their_length() {
    for size in [1, 2, 5] {
        on_ranks(size, |job| {
            let value = |rank: usize| vec![rank as u8; rank * 200_000];
            assert!(
                job.all_gather(&value(job.rank()))
                    .unwrap()
                    .into_iter()
                    .eq((0..size).map(value))
            );
            assert_eq!(
                job.broadcast(size - 1, &[job.rank() as u8]).unwrap(),
                [size as u8 - 1]
            );
            assert_eq!((job.local_rank(), job.local_size()), (job.rank(), size));
            assert_eq!(job.launcher(), Launcher::None);
        });
    }
}

#[test]
fn bad_arguments_leave_the_job_usable() {
    on_ranks(2, |job| {
        let result = job.all_gather(&vec![0; job.rank() * ((1 << 20) + 1)]);
        assert!(matches!(
            result,
            Err(Error::TooLarge {
                bytes: 1_048_577,
                ..
            })
        ));
        assert!(matches!(
            job.broadcast(2, &[]),
            Err(Error::NoSuchRank {
                rank: 2,
                size: 2,
                ..
            })
        ));
        let channel = job.open_channel("test").unwrap();
        assert!(
            channel
                .begin_transfer(ALL_REDUCE, 2, Direction::Send)
                .is_err()
        );
        for members in [&[0, 1, 2][..], &[0, 1, 1], &[1 - job.rank()]] {
            assert!(channel.split(members).is_err());
        }
        assert_eq!(sum(&job), 3);
    });
}

#[test]
fn impossible_builder_values_are_refused() {
    let message = |builder: gpucomm_bootstrap::JobBuilder| builder.connect().unwrap_err();
    assert_contains(message(Job::builder().rank(2, 2)), "2 must be below size");
    assert_contains(message(Job::builder().rank(0, 0)), "ranks, not 0");
    assert_contains(
        message(Job::builder().rank(0, usize::MAX)),
        "a job has 1 to",
    );
    assert_contains(
        message(Job::builder().rank(1, 2)),
        "needs the address of rank 0",
    );
    assert_contains(
        message(Job::builder().rank(0, 1).local_rank(1, 1)),
        "must be below",
    );
    assert_contains(
        message(Job::builder().timeout(Default::default())),
        "longer than zero",
    );
}

#[test]
fn the_longest_timeout_overflows_nothing() {
    let forever =
        |_, builder: gpucomm_bootstrap::JobBuilder| builder.timeout(std::time::Duration::MAX);
    on_ranks_with(2, forever, |job| {
        assert_eq!(sum(&job.survivors().unwrap()), 3)
    });
}

#[test]
fn channels_exchange_side_by_side_from_several_threads() {
    on_ranks(4, |job| {
        let world = job.open_channel("test").unwrap();
        let members = [job.rank() % 2 + 2, job.rank() % 2];
        let halves = [(); 2].map(|()| world.split(&members).unwrap().unwrap());
        assert_eq!(
            (halves[0].rank(), halves[0].size()),
            (1 - job.rank() / 2, 2)
        );
        thread::scope(|scope| {
            for (tag, half) in (0..).zip(&halves) {
                let own = job.rank() as u8;
                scope.spawn(move || {
                    for round in 0..50 {
                        let values = half.exchange("round", &[own, tag, round]).unwrap();
                        assert_eq!(values, members.map(|rank| [rank as u8, tag, round]));
                    }
                });
            }
            (0..50).for_each(|_| assert_eq!(sum(&job), 10));
        });
    });
}

#[test]
fn a_split_that_some_ranks_skip_does_not_upset_the_next() {
    on_ranks(3, |job| {
        let world = job.open_channel("test").unwrap();
        if job.rank() > 0 {
            world
                .split(&[1, 2])
                .unwrap()
                .unwrap()
                .exchange("pair", &())
                .unwrap();
        }
        let all = world.split(&[0, 1, 2]).unwrap().unwrap();
        assert_eq!(all.exchange("all", &()).unwrap().len(), 3);
    });
}

#[test]
fn a_detached_channel_has_deadlines_but_no_exchange() {
    let channel = Channel::detached(1, 2, std::time::Duration::from_millis(10)).unwrap();
    assert!(matches!(
        channel.exchange("split", &()),
        Err(Error::Detached { .. })
    ));
    channel.begin(&ALL_REDUCE).unwrap();
    assert_contains(wait_forever(&channel), "#1 all_reduce(1024 f32, sum)");
    assert!(matches!(channel.check(), Err(Error::Timeout { .. })));
}

#[test]
fn jobs_and_channels_leak_no_thread_or_descriptor() {
    let program = Program::new(|| {
        let count = |folder| fs::read_dir(folder).unwrap().count();
        let census = || (count("/proc/self/task"), count("/proc/self/fd"));
        let before = census();
        for _ in 0..100 {
            let job = Job::from_env().unwrap();
            let channel = job.open_channel("test").unwrap();
            channel.begin(&ALL_REDUCE).unwrap();
        }
        // The kernel lists a joined thread for a moment longer.
        let started = std::time::Instant::now();
        while census() != before && started.elapsed() < PATIENT {
            thread::yield_now();
        }
        assert_eq!(census(), before);
    });
    program.run(3, &[]).iter().for_each(Outcome::assert_healthy);
}
