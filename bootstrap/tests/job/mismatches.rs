//! Ranks that disagree.

use gpucomm_bootstrap::{
    Error, Job, JobBuilder,
    backend::{Channel, Direction, Operation},
};

use crate::support::*;

/// One rank's wish is enough.
fn checked(rank: usize, builder: JobBuilder) -> JobBuilder {
    builder.checked(rank == 1)
}

fn assert_mismatch(size: usize, odd_rank: usize, odd: Operation, message: &str) {
    on_ranks_with(size, checked, |job| {
        let channel = job.open_channel("test").unwrap();
        channel.begin(&ALL_REDUCE).unwrap();
        let operation = if job.rank() == odd_rank {
            odd
        } else {
            ALL_REDUCE
        };
        channel.begin(&operation).unwrap();
        let error = wait_forever(&channel);
        assert_eq!(error.to_string(), message);
        assert_eq!(error.culprit(), Some(odd_rank));
        assert_eq!(channel.begin(&ALL_REDUCE).unwrap_err().to_string(), message);
        // Only that channel is lost.
        job.open_channel("test")
            .unwrap()
            .begin(&ALL_REDUCE)
            .unwrap();
    });
}

#[test]
fn every_rank_learns_the_operation_and_the_odd_rank() {
    let broadcast = Operation {
        name: "broadcast",
        ..ALL_REDUCE
    };
    assert_mismatch(
        4,
        3,
        broadcast,
        "operation 2: rank 3 called broadcast, the others all_reduce",
    );
    assert_mismatch(
        3,
        0,
        broadcast,
        "operation 2: rank 0 called broadcast, the others all_reduce",
    );
}

#[test]
fn two_ranks_are_both_named_for_each_kind_of_difference() {
    for (odd, shown) in [
        (
            Operation {
                count: 1000,
                ..ALL_REDUCE
            },
            "1000 f32, sum",
        ),
        (
            Operation {
                dtype: "i32",
                ..ALL_REDUCE
            },
            "1024 i32, sum",
        ),
        (
            Operation {
                op: "max",
                ..ALL_REDUCE
            },
            "1024 f32, max",
        ),
        (
            Operation {
                root: Some(1),
                ..ALL_REDUCE
            },
            "1024 f32, sum, root 1",
        ),
    ] {
        let message = format!(
            "operation 2: rank 1 called all_reduce({shown}), rank 0 all_reduce(1024 f32, sum)"
        );
        assert_mismatch(2, 1, odd, &message);
    }
}

#[test]
fn the_collectives_of_a_job_are_always_checked() {
    on_ranks(3, |job| {
        assert_blames(job.broadcast(job.rank() / 2, &[]), 2, "root 1")
    });
}

#[test]
fn an_exchange_that_others_go_past_is_found_without_comparing() {
    on_ranks_with(
        2,
        |_, builder| builder.checked(false),
        |job| {
            let channel = job.open_channel("test").unwrap();
            let error = match job.rank() {
                1 => channel.exchange("finalize", &()).unwrap_err(),
                _ => channel
                    .begin(&ALL_REDUCE)
                    .map(|()| wait_forever(&channel))
                    .unwrap(),
            };
            assert_eq!(
                error.to_string(),
                "operation 1: rank 1 called finalize, rank 0 all_reduce"
            );
        },
    );
}

#[test]
fn transfers_are_compared_in_their_order_without_blocking() {
    let transfer = |job: &Job, channel: &Channel, count| {
        let (name, direction) =
            [("send", Direction::Send), ("recv", Direction::Receive)][job.rank()];
        let operation = Operation {
            name,
            count,
            dtype: "f32",
            ..Operation::default()
        };
        channel
            .begin_transfer(operation, 1 - job.rank(), direction)
            .unwrap();
    };
    on_ranks_with(2, checked, |job| {
        let channel = job.open_channel("test").unwrap();
        for count in [1, 2, 3 + job.rank()] {
            transfer(&job, &channel, count);
        }
        let error = wait_forever(&channel);
        assert!(
            matches!(error, Error::Mismatch { operation: 3, .. }),
            "{error}"
        );
        assert_contains(error, "rank 0 called send(3 f32), rank 1 recv(4 f32)");
        job.barrier().unwrap();
    });
}

#[test]
fn a_rank_that_has_left_after_a_predicted_call_still_fails_a_different_one() {
    for is_transfer in [false, true] {
        on_ranks(2, |job| {
            let (channel, rank) = (job.open_channel("test").unwrap(), job.rank());
            let call = |count| {
                let operation = Operation {
                    count,
                    ..ALL_REDUCE
                };
                let direction = [Direction::Send, Direction::Receive][rank];
                match is_transfer {
                    true => channel
                        .begin_transfer(operation, 1 - rank, direction)
                        .unwrap(),
                    false => channel.begin(&operation).unwrap(),
                }
            };
            call(1);
            channel.await_agreement().unwrap();
            if rank == 0 {
                call(1);
                channel.leave();
            }
            job.barrier().unwrap();
            if rank == 1 {
                call(2);
                assert_contains(channel.await_agreement().unwrap_err(), "another operation");
            }
            job.barrier().unwrap();
        });
    }
}

#[test]
fn a_mismatch_does_not_wait_for_a_rank_that_never_calls() {
    on_ranks(3, |job| {
        let (channel, count) = (job.open_channel("test").unwrap(), job.rank());
        if count > 0 {
            channel
                .begin(&Operation {
                    count,
                    ..ALL_REDUCE
                })
                .unwrap();
        }
        assert_contains(
            wait_forever(&channel),
            "rank 2 called all_reduce(2 f32, sum), rank 1",
        );
    });
}
