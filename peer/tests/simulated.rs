//! The simulator runs no kernels, so here every call goes to NCCL.

use gpucomm_peer::{Operation, Options, Peer, Route};
use gpucomm_testing::simulate;
use nccl::{Communicator, DataType, Job, Shared, Sum};

fn connect(job: &Job) -> anyhow::Result<Communicator> {
    Ok(Communicator::connect(job, &job.device()?.new_stream()?)?)
}

#[track_caller]
fn assert_error<T>(result: nccl::Result<T>, text: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(text), "{message}");
}

#[test]
fn all_ranks_say_alike_why_the_calls_go_to_nccl() {
    for (ranks, reason) in [
        (1, "serve 2 to 8 ranks, and there are 1"),
        (2, "the simulator runs no kernels"),
        (9, "and there are 9"),
    ] {
        simulate(ranks, |job| {
            let peer = Peer::new(&connect(job)?)?;
            let choice = peer.route(Operation::AllReduce, DataType::F32, 8, true);
            assert!(
                choice.route == Route::Nccl && choice.reason.contains(reason),
                "{choice}"
            );
            let all = job.all_gather(choice.reason.as_bytes())?;
            assert!(all.iter().all(|theirs| *theirs == all[0]));

            let mut values = peer.alloc::<f32>(2)?;
            peer.stream().memcpy_htod(&[1.0, 2.0], &mut values)?;
            peer.all_reduce_in_place(&mut values, Sum)?;
            assert_eq!(
                peer.stream().clone_dtoh(&values)?,
                [1.0, 2.0].map(|it| it * ranks as f32)
            );
            Ok(())
        });
    }
}

#[test]
fn options_that_differ_or_are_out_of_range_are_refused_on_all_ranks() {
    simulate(2, |job| {
        let comm = connect(job)?;
        for (options, problem) in [
            (
                Options::new().max_blocks(job.rank() as u32),
                "give all the same",
            ),
            (Options::new().max_blocks(0), "0 blocks"),
            (Options::new().workspace(1), "2 MiB to 2 GiB"),
            (
                Options::new().exact_sums(true).pin(Route::Nccl),
                "not exact",
            ),
        ] {
            assert_error(Peer::with_options(&comm, &options), problem);
        }
        let peer = Peer::new(&comm)?;
        assert_error(peer.alloc::<u64>(usize::MAX), "with room for");
        assert_error(peer.alloc::<u8>(job.rank()), "rank 1 for 1 with");
        Ok(())
    });
}

#[test]
fn bad_arguments_of_a_dispatch_leave_the_communicator_usable_and_bad_counts_fail_it() {
    simulate(2, |job| {
        let peer = Peer::new(&connect(job)?)?;
        let stream = peer.stream();
        let (rows, counts) = (
            Shared::new(stream.clone_htod(&[7u8; 6])?),
            stream.clone_htod(&[1, 2])?,
        );
        let (mut dst, mut arrived) = (stream.alloc_zeros::<u8>(6)?, stream.alloc_zeros(2)?);
        assert_error(
            peer.dispatch(&rows, &counts, &mut dst, &mut arrived, 4),
            "whole rows",
        );
        assert_error(
            peer.dispatch(&rows, &counts, &mut dst, &mut arrived, 0),
            "whole rows",
        );
        assert_error(
            peer.combine(&rows, &counts.slice(..1), &mut dst, 2),
            "1 counts",
        );
        assert_error(
            peer.combine(&rows, &counts, &mut rows.slice(4..)?, 2),
            "overlap",
        );
        let aliased = peer.combine(&rows.as_view(), &counts, &mut rows.slice(4..)?, 2);
        assert_error(aliased, "overlap");
        peer.check()?;
        job.barrier()?;
        let outcome = peer.dispatch(&rows, &counts, &mut dst, &mut arrived, 2);
        assert_error(outcome, "rank 1 is sent 4 rows, and has room for 3");
        assert_eq!(stream.clone_dtoh(&dst)?, [0; 6]);
        assert!(peer.check().is_err());
        Ok(())
    });
}

#[test]
fn a_dispatch_that_meets_a_combine_is_refused() {
    simulate(2, |job| {
        let peer = Peer::new(&connect(job)?)?;
        let stream = peer.stream();
        let (rows, counts) = (stream.clone_htod(&[7u8; 2])?, stream.clone_htod(&[1, 1])?);
        let (mut dst, mut arrived) = (stream.alloc_zeros::<u8>(2)?, stream.alloc_zeros(2)?);
        let outcome = match job.rank() {
            0 => peer.dispatch(&rows, &counts, &mut dst, &mut arrived, 1),
            _ => peer.combine(&rows, &counts, &mut dst, 1),
        };
        assert_error(outcome, "dispatch of u8, and rank 1 combine of u8");
        Ok(())
    });
}
