//! Calls that differ between the ranks are refused, with no setting.

use cudarc::driver::CudaContext;
use nccl::{Buckets, Communicator, Job, Max, Shared, Sum, WindowOptions};

use crate::{assert_error, connect, patient, pause};

type Calls = fn(&Communicator, bool) -> anyhow::Result<()>;

/// All ranks make the usual `calls` for some `rounds`, and then the last one makes the odd ones. From
/// the third round on the usual calls are predicted, and so are launched without a word.
fn assert_refused(job: &Job, rounds: usize, calls: Calls, message: &str) -> anyhow::Result<()> {
    let comm = connect(job)?.0;
    (0..rounds).try_for_each(|_| calls(&comm, false))?;
    comm.synchronize()?;
    job.barrier()?;
    let outcome = calls(&comm, job.rank() == job.size() - 1).and_then(|()| Ok(comm.synchronize()?));
    // A rank that only sends may be done before it hears, and has no wrong data.
    let outcome = outcome.and_then(|()| Ok(comm.barrier()?));
    assert_error(outcome, &[message]);
    Ok(())
}

fn all_are_refused(ranks: usize, cases: &[(Calls, &str)]) {
    patient(ranks).run(|job| {
        for &(calls, message) in cases {
            assert_refused(job, 0, calls, message)?;
            assert_refused(job, 3, calls, message)?;
        }
        Ok(())
    });
}

fn zeros(comm: &Communicator, len: usize) -> anyhow::Result<cudarc::driver::CudaSlice<f32>> {
    Ok(comm.stream().alloc_zeros(len)?)
}

#[test]
fn every_argument_of_a_collective_is_compared() {
    let name: Calls = |comm, is_odd| match is_odd {
        true => Ok(comm.all_gather_in_place(&mut zeros(comm, 6)?)?),
        false => Ok(comm.all_reduce_in_place(&mut zeros(comm, 6)?, Sum)?),
    };
    let count: Calls = |comm, is_odd| {
        Ok(comm.all_reduce_in_place(&mut zeros(comm, 6 + usize::from(is_odd))?, Sum)?)
    };
    let data_type: Calls = |comm, is_odd| match is_odd {
        true => Ok(comm.broadcast_in_place(&mut comm.stream().alloc_zeros::<i32>(6)?, 0)?),
        false => Ok(comm.broadcast_in_place(&mut zeros(comm, 6)?, 0)?),
    };
    let operator: Calls = |comm, is_odd| {
        Ok(comm.all_reduce_in_place(&mut zeros(comm, 6)?, if is_odd { Max } else { Sum })?)
    };
    let root: Calls =
        |comm, is_odd| Ok(comm.broadcast_in_place(&mut zeros(comm, 6)?, is_odd.into())?);
    let empty: Calls = |comm, is_odd| {
        comm.all_reduce_in_place(&mut zeros(comm, if is_odd { 0 } else { 6 })?, Sum)?;
        Ok(comm.all_reduce_in_place(&mut zeros(comm, 6)?, Sum)?)
    };
    all_are_refused(
        3,
        &[
            (name, "rank 2 called all_gather, the others all_reduce"),
            (
                count,
                "rank 2 called all_reduce(7 f32, sum), the others all_reduce(6 f32, sum)",
            ),
            (data_type, "rank 2 called broadcast(6 i32, root 0)"),
            (operator, "rank 2 called all_reduce(6 f32, max)"),
            (root, "rank 2 called broadcast(6 f32, root 1)"),
            (empty, "rank 2 called all_reduce(0 f32, sum)"),
        ],
    );
}

#[test]
fn transfers_and_the_collectives_made_of_them_are_compared() {
    let receiver: Calls = |comm, is_odd| match (comm.rank(), is_odd) {
        (0, _) => Ok(comm.send(&zeros(comm, 2)?, 1)?),
        (_, true) => Ok(comm.recv(&mut comm.stream().alloc_zeros::<i32>(2)?, 0)?),
        _ => Ok(comm.recv(&mut zeros(comm, 2)?, 0)?),
    };
    let sender: Calls = |comm, is_odd| match comm.rank() {
        0 => Ok(comm.recv(&mut zeros(comm, 2)?, 1)?),
        _ => Ok(comm.send(&zeros(comm, 2 + usize::from(is_odd))?, 0)?),
    };
    let uneven: Calls = |comm, is_odd| {
        let counts = [1 + usize::from(is_odd), 1];
        let mut received = zeros(comm, counts.iter().sum())?;
        Ok(comm.all_to_all_uneven(&zeros(comm, 2)?, &[1, 1], &mut received, &counts)?)
    };
    // NCCL would give the receive the all-to-all's data, and the all-to-all the send's.
    let order: Calls = |comm, is_odd| {
        let (src, mut dst, mut one) = (zeros(comm, 2)?, zeros(comm, 2)?, zeros(comm, 1)?);
        let transfer = |one: &mut _| match comm.rank() {
            0 => comm.send(one, 1),
            _ => comm.recv(one, 0),
        };
        (!is_odd).then(|| transfer(&mut one)).transpose()?;
        comm.all_to_all(&src, &mut dst)?;
        Ok(is_odd.then(|| transfer(&mut one)).transpose().map(drop)?)
    };
    all_are_refused(
        2,
        &[
            (receiver, "rank 0 called send(2 f32), rank 1 recv(2 i32)"),
            (sender, "rank 1 called send(3 f32), rank 0 recv(2 f32)"),
            (uneven, "rank 0 sends 1 elements to rank 1, which expects 2"),
            // Both of the two transfers differ, and either may be found first.
            (order, "a part of a collective"),
        ],
    );
}

#[test]
fn groups_graphs_windows_and_buckets_are_compared() {
    let group: Calls = |comm, is_odd| {
        let mut both = [zeros(comm, 2)?, zeros(comm, 2)?];
        let mut both = both.iter_mut();
        Ok(match is_odd {
            true => both.try_for_each(|it| comm.all_reduce_in_place(it, Sum)),
            false => comm.group(|group| both.try_for_each(|it| group.all_reduce_in_place(it, Sum))),
        }?)
    };
    let capture: Calls = |comm, is_odd| {
        let mut values = Shared::new(zeros(comm, 2 + usize::from(is_odd))?);
        let graph = comm.capture(|it| it.step(|it| it.all_reduce_in_place(&mut values, Sum)));
        Ok(graph?.launch()?)
    };
    let window: Calls = |comm, is_odd| {
        let mut memory = comm.alloc::<f32>(1024)?;
        let _window = comm.window(&mut memory, WindowOptions::symmetric())?;
        let start = 4 * usize::from(is_odd);
        Ok(comm.all_reduce_in_place(&mut memory.slice(start..start + 4)?, Sum)?)
    };
    let layout: Calls = |comm, is_odd| {
        let lengths = if is_odd { [8, 4] } else { [4, 8] };
        Ok(Buckets::<f32>::new(comm, &lengths, Sum)?.finish()?)
    };
    let bucket_order: Calls = |comm, is_odd| {
        let new = || Buckets::<f32>::new(comm, &[2], Sum);
        let mut layers = [new()?, new()?];
        layers.rotate_left(is_odd.into());
        Ok(layers.iter_mut().try_for_each(Buckets::finish)?)
    };
    all_are_refused(
        2,
        &[
            (group, "rank 0 all_reduce(2 f32, sum, in a group of 2)"),
            (capture, "rank 1 called all_reduce(3 f32, sum)"),
            (
                window,
                "rank 1 called all_reduce(4 f32, sum, from byte 16 of window 1 to byte 16",
            ),
            (
                layout,
                "rank 1 called all_reduce(12 f32, sum, bucket 0 of Buckets 0 with layout",
            ),
            (
                bucket_order,
                "rank 1 called all_reduce(2 f32, sum, bucket 0 of Buckets 1",
            ),
        ],
    );
}

/// If rank 1 is early, it is let through on the promise of rank 0, whose call is the predicted one.
#[test]
fn neither_stream_runs_on_whichever_rank_is_late() {
    patient(2).run(|job| {
        for late in 0..2 {
            let (comm, mut values) = connect(job)?;
            (0..3).try_for_each(|_| comm.all_reduce_in_place(&mut values, Sum))?;
            comm.synchronize()?;
            pause(500 * u64::from(job.rank() == late));
            // Once a call has returned the error, the stream may be released.
            if comm
                .all_reduce_in_place(&mut values, [Sum, Max][job.rank()])
                .is_ok()
            {
                let end = comm.stream().record_event(None)?;
                for _ in 0..20 {
                    pause(50);
                    assert!(!end.is_complete());
                }
            }
            assert_error(
                comm.synchronize(),
                &["rank 1 called all_reduce(8 f32, max)"],
            );
        }
        Ok(())
    });
}

#[test]
fn a_new_call_neither_blocks_the_host_nor_waits_for_a_late_rank() {
    patient(2).run(|job| {
        let (comm, mut values) = connect(job)?;
        comm.all_reduce_in_place(&mut values, Sum)?;
        let mut empty = zeros(&comm, 0)?;
        if job.rank() == 1 {
            job.barrier()?;
        }
        // NCCL finishes the first of these without its peer, and only enqueues the second.
        comm.all_reduce_in_place(&mut empty, Sum)?;
        comm.synchronize()?;
        comm.all_reduce_in_place(&mut values.slice_mut(..4), Sum)?;
        if job.rank() == 0 {
            job.barrier()?;
        }
        assert_eq!(comm.stream().clone_dtoh(&values)?[3..5], [4.0, 2.0]);
        Ok(())
    });
}

#[test]
fn with_registered_memory_a_call_that_differs_is_never_launched() {
    patient(2).run(|job| {
        let comm = connect(job)?.0;
        let mut values = comm.alloc::<f32>(8)?;
        let _registration = comm.register(&values)?;
        (0..3).try_for_each(|_| comm.all_reduce_in_place(&mut values.slice(..4)?, Sum))?;
        if job.rank() == 0 {
            comm.all_reduce_in_place(&mut values.slice(..4)?, Sum)?;
        }
        job.barrier()?;
        let outcome = match job.rank() {
            0 => comm.synchronize(),
            _ => comm.all_reduce_in_place(&mut values, Sum),
        };
        assert_error(outcome, &["rank 1 called all_reduce(8 f32, sum)"]);
        Ok(())
    });
}

#[test]
fn the_gpus_of_one_thread_are_compared() {
    patient(1).env("GPUCOMM_SIM_DEVICES", "2").run(|_| {
        let streams = [
            CudaContext::new(0)?.new_stream()?,
            CudaContext::new(1)?.new_stream()?,
        ];
        let comms = Communicator::for_devices(&streams)?;
        let (mut first, mut second) = (zeros(&comms[0], 2)?, zeros(&comms[1], 3)?);
        let launched = comms[0].group(|group| {
            group.all_reduce_in_place(&mut first, Sum)?;
            group.on(&comms[1]).all_reduce_in_place(&mut second, Sum)
        });
        for comm in &comms {
            let outcome = launched.clone().and_then(|()| comm.synchronize());
            assert_error(outcome, &["rank 1 called all_reduce(3 f32, sum)"]);
        }
        Ok(())
    });
}

#[test]
fn all_ranks_together_can_switch_it_off() {
    patient(2).env("GPUCOMM_CHECK", "0").run(|job| {
        let (comm, mut values) = connect(job)?;
        match job.rank() {
            0 => comm.broadcast_in_place(&mut values, 0)?,
            _ => comm.broadcast_in_place(&mut comm.stream().alloc_zeros::<i32>(8)?, 0)?,
        }
        assert!(!job.is_checked());
        Ok(comm.synchronize()?)
    });
}
