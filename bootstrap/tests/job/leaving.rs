//! Ranks that finish, give up or panic.

use std::{
    panic,
    sync::{Barrier, mpsc},
};

use gpucomm_bootstrap::{
    Job,
    backend::{Direction, Operation},
};

use crate::support::*;

#[test]
fn ranks_may_finish_in_any_order_while_the_rest_work_on() {
    for seed in 0..20 {
        let mut order: Vec<_> = (0..6).collect();
        if seed > 0 {
            fastrand::Rng::with_seed(seed).shuffle(&mut order);
        }
        on_ranks(6, |job| {
            let world = job.open_channel("test").unwrap();
            world.begin(&ALL_REDUCE).unwrap();
            let turn = order.iter().position(|&rank| rank == job.rank()).unwrap();
            for gone in 0..=turn {
                let rest = world.split(&order[gone..]).unwrap().unwrap();
                for _ in 0..3 {
                    assert_eq!(
                        rest.exchange("work", &()).unwrap().len(),
                        6 - gone,
                        "seed {seed}"
                    );
                }
            }
            world.check().and(job.check()).unwrap();
        });
    }
}

#[test]
fn a_slow_rank_may_issue_what_a_departed_one_has_matched_and_no_more() {
    for early in 0..2 {
        on_ranks(2, |job| {
            let channel = job.open_channel("test").unwrap();
            if job.rank() != early {
                assert_blames(job.barrier(), early, "left early");
            }
            let direction = if job.rank() == early {
                Direction::Send
            } else {
                Direction::Receive
            };
            channel.begin(&ALL_REDUCE).unwrap();
            channel
                .begin_transfer(ALL_REDUCE, 1 - job.rank(), direction)
                .unwrap();
            if job.rank() != early {
                let error = channel
                    .begin(&ALL_REDUCE)
                    .map_or_else(|error| error, |()| wait_forever(&channel));
                assert_blames::<()>(Err(error), early, "test operation 2 (all_reduce)");
            }
        });
    }
}

#[test]
fn leaving_early_ends_a_wait_in_progress() {
    for (early, transfer) in [(0, false), (2, false), (0, true), (2, true)] {
        let issued = Barrier::new(3);
        on_ranks(3, |job| {
            let channel = job.open_channel("test").unwrap();
            match (job.rank(), transfer) {
                (1, true) => channel
                    .begin_transfer(ALL_REDUCE, early, Direction::Receive)
                    .unwrap(),
                (1, false) => channel.begin(&ALL_REDUCE).unwrap(),
                _ => {}
            }
            issued.wait();
            if job.rank() != early {
                assert_blames::<()>(Err(wait_forever(&channel)), early, "left early");
            }
        });
    }
}

#[test]
fn a_departed_rank_owes_the_signals_that_it_did_not_send_and_no_others() {
    let signals = |count| Operation {
        count,
        ..Operation::named("signal")
    };
    on_ranks(2, |job| {
        let channel = job.open_channel("test").unwrap();
        let (count, peer) = [(1, 1), (3, 0)][job.rank()];
        channel
            .begin_signals(signals(count), peer, Direction::Send)
            .unwrap();
        if job.rank() == 1 {
            channel.leave();
        }
        // The first of these may overtake the news of the departure, and the second cannot.
        job.barrier().and_then(|()| job.barrier()).unwrap();
        if job.rank() == 1 {
            return;
        }
        channel
            .begin_signals(signals(3), 1, Direction::Receive)
            .unwrap();
        let one_more = channel.begin_signals(signals(1), 1, Direction::Receive);
        assert_blames(one_more, 1, "a test transfer or signal");
    });
}

#[test]
fn a_rank_that_never_opens_its_part_is_named() {
    on_ranks(2, |job| {
        let world = job.open_channel("test").unwrap();
        if job.rank() == 0 {
            let part = world.split(&[0, 1]).unwrap().unwrap();
            assert_blames(part.exchange("init", &()), 1, "left early");
        }
    });
}

#[test]
fn a_rank_that_leaves_because_of_another_passes_the_blame_on() {
    on_ranks(3, |job| {
        let world = job.open_channel("test").unwrap();
        let part = |members: &[usize]| world.split(members).unwrap().unwrap();
        match job.rank() {
            0 => assert_blames(part(&[0, 1]).exchange("next", &()), 2, "out of memory"),
            1 => {
                let _with_rank_0 = part(&[0, 1]);
                assert_blames(part(&[1, 2]).exchange("first", &()), 2, "out of memory");
            }
            _ => part(&[1, 2]).fail("out of memory"),
        }
    });
}

#[test]
fn a_panic_fails_every_channel_and_the_survivors_go_on() {
    for culprit in [0, 2] {
        let ready = Barrier::new(3);
        on_ranks(3, |job| {
            let channel = job.open_channel("test").unwrap();
            ready.wait();
            if job.rank() == culprit {
                let owned = panic::AssertUnwindSafe((channel, job));
                let unwound = panic::catch_unwind(|| {
                    let _owned = owned;
                    panic::resume_unwind(Box::new(()));
                });
                return assert!(unwound.is_err());
            }
            assert_blames::<()>(Err(wait_forever(&channel)), culprit, "panicked");
            assert_blames(job.barrier(), culprit, "panicked");
            let rest = job.survivors().unwrap();
            assert_eq!(
                rest.original_ranks(),
                if culprit == 0 { [1, 2] } else { [0, 1] }
            );
            assert_eq!(sum(&rest), 3);
        });
    }
}

#[test]
fn a_channel_keeps_its_first_failure() {
    let job = Job::builder().rank(0, 1).connect().unwrap();
    let channel = job.open_channel("test").unwrap();
    channel.fail("first");
    channel.fail("second");
    assert_eq!(
        channel.check().unwrap_err().to_string(),
        "rank 0 failed: first"
    );
}

#[test]
fn a_rank_that_has_left_still_hears_of_failures() {
    on_ranks(2, |job| {
        let channel = job.open_channel("test").unwrap();
        if job.rank() == 0 {
            channel.leave();
        }
        job.barrier().unwrap();
        if job.rank() == 1 {
            channel.fail("gave up");
        }
        assert_blames::<()>(Err(wait_forever(&channel)), 1, "gave up");
    });
}

#[test]
fn a_failure_that_the_ranks_got_over_is_not_blamed_for_a_later_one() {
    on_ranks(2, |job| {
        let first = job.open_channel("test").unwrap();
        if job.rank() == 0 {
            first.fail("aborted");
        }
        assert_eq!(wait_forever(&first).culprit(), Some(0));
        let second = job.open_channel("test").unwrap();
        if job.rank() == 0 {
            assert_blames(second.exchange("next", &()), 1, "left early");
        }
    });
}

#[test]
fn a_rank_that_has_left_takes_no_offence_when_the_others_finish() {
    let (sender, receiver) = mpsc::channel();
    on_ranks(2, |job| {
        let channel = job.open_channel("test").unwrap();
        channel.begin(&ALL_REDUCE).unwrap();
        if job.rank() == 0 {
            channel.leave();
        }
        job.barrier().unwrap();
        if job.rank() == 0 {
            sender.send((job, channel)).unwrap();
        }
    });
    let (job, channel) = receiver.recv().unwrap();
    // The control thread has dealt with the goodbye by the time that it answers this.
    assert_eq!(job.survivors().unwrap().size(), 1);
    channel.check().unwrap();
}
