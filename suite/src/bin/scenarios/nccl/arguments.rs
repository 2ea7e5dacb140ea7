//! Bad arguments give an error, write nothing and leave the communicator usable.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use anyhow::{Result, ensure};
use cudarc::driver::{CudaContext, CudaSlice};
use nccl::{Communicator, DataType, Dynamic, Shared, Sum};

use super::Rig;
use crate::harness::{Suite, expect_error, skip};

pub fn run(suite: &mut Suite, rig: &Rig) {
    let mut scenario = |name: &str, run: fn(&Rig) -> Result<()>| {
        suite.scenario(format_args!("refuses/{name}"), || {
            run(rig)?;
            rig.expect_everyone(&rig.comm)
        });
    };
    scenario("wrong_lengths", wrong_lengths);
    scenario("wrong_counts", wrong_counts);
    scenario("ranks_out_of_range", ranks_out_of_range);
    scenario("a_root_without_its_buffer", root_without_buffer);
    scenario("overlap", overlap);
    scenario("wrong_types", wrong_types);
    scenario("unmatched_transfers_to_itself", unmatched_self_transfers);
    scenario("another_gpu", another_gpu);
    scenario("a_group_that_fails_or_panics", failed_groups);
}

fn wrong_lengths(rig: &Rig) -> Result<()> {
    let (comm, me, size) = (&rig.comm, rig.rank, rig.size);
    let (long, mut whole) = (rig.ones(256 * size)?, rig.zeros::<u32>(256 * size)?);
    let short = &mut whole.slice_mut(..4);
    let dst_is_short = "dst has 4 elements; give it exactly";
    expect_error(comm.all_reduce(&long, short, Sum), dst_is_short)?;
    expect_error(comm.reduce(&long, Some(short), Sum, me), dst_is_short)?;
    expect_error(comm.broadcast(Some(&long), short, me), dst_is_short)?;
    expect_error(comm.all_gather(&long, short), dst_is_short)?;
    expect_error(comm.all_to_all(&long, short), dst_is_short)?;
    expect_error(comm.gather(&long, Some(short), me), dst_is_short)?;
    let src_is_short = "src has 3 elements; give it exactly";
    expect_error(
        comm.reduce_scatter(&long.slice(..3), short, Sum),
        src_is_short,
    )?;
    expect_error(
        comm.scatter(Some(&long.slice(..3)), short, me),
        src_is_short,
    )?;
    if size > 1 {
        let odd = &mut whole.slice_mut(..=size);
        expect_error(comm.all_gather_in_place(odd), "do not divide")?;
        expect_error(comm.reduce_scatter_in_place(odd, Sum), "do not divide")?;
        expect_error(comm.all_to_all(&long.slice(..=size), odd), "do not divide")?;
    }
    rig.expect(&whole, &vec![0; 256 * size])
}

fn wrong_counts(rig: &Rig) -> Result<()> {
    let (comm, size) = (&rig.comm, rig.size);
    let (src, mut dst) = (rig.ones(size)?, rig.zeros::<u32>(size)?);
    let (ones, twos, huge) = (vec![1; size], vec![2; size], vec![usize::MAX; size]);
    expect_error(comm.all_gather_uneven(&src, &mut dst, &[]), "counts has 0")?;
    expect_error(comm.all_gather_uneven(&src, &mut dst, &huge), "dst has")?;
    expect_error(
        comm.all_gather_uneven(&src.slice(..0), &mut dst, &ones),
        "src has 0",
    )?;
    expect_error(
        comm.all_to_all_uneven(&src, &twos, &mut dst, &ones),
        "src has",
    )?;
    expect_error(
        comm.all_to_all_uneven(&src, &ones, &mut dst, &twos),
        "dst has",
    )?;
    let long = rig.ones(2 * size)?;
    expect_error(
        comm.all_to_all_uneven(&long, &twos, &mut dst, &ones),
        "from this rank",
    )?;
    rig.expect(&dst, &vec![0; size])
}

fn ranks_out_of_range(rig: &Rig) -> Result<()> {
    let (comm, src, dst) = (&rig.comm, rig.ones(4)?, &mut rig.zeros::<u32>(4)?);
    for rank in [rig.size, usize::MAX] {
        let text = &format!("there is no rank {rank}");
        expect_error(comm.send(&src, rank), text)?;
        expect_error(comm.recv(dst, rank), text)?;
        expect_error(comm.broadcast(Some(&src), dst, rank), text)?;
        expect_error(comm.broadcast_in_place(dst, rank), text)?;
        expect_error(comm.reduce(&src, Some(dst), Sum, rank), text)?;
        expect_error(comm.reduce_in_place(dst, Sum, rank), text)?;
        expect_error(comm.gather(&src, Some(dst), rank), text)?;
        expect_error(comm.scatter(Some(&src), dst, rank), text)?;
    }
    Ok(())
}

fn root_without_buffer(rig: &Rig) -> Result<()> {
    let (comm, me, buffer) = (&rig.comm, rig.rank, &mut rig.ones(4)?);
    let mut none: Option<CudaSlice<u32>> = None;
    expect_error(comm.broadcast(none.as_ref(), buffer, me), "is the root")?;
    expect_error(comm.scatter(none.as_ref(), buffer, me), "is the root")?;
    expect_error(comm.reduce(buffer, none.as_mut(), Sum, me), "is the root")?;
    expect_error(comm.gather(buffer, none.as_mut(), me), "is the root")
}

fn overlap(rig: &Rig) -> Result<()> {
    let (comm, size) = (&rig.comm, rig.size);
    let whole = Shared::new(rig.ones(4 * size + 1)?);
    let (front, back) = (whole.slice(..4 * size)?, &mut whole.slice(1..)?);
    expect_error(comm.all_reduce(&front, back, Sum), "overlap")?;
    expect_error(comm.all_to_all(&front, &mut front.slice(..)?), "overlap")?;
    expect_error(comm.all_gather(&whole.slice(..4)?, back), "overlap")?;
    expect_error(whole.slice(..=whole.len()), "does not fit")?;
    // NCCL's own in-place layout is the one overlap that is allowed.
    comm.all_gather(
        &front.slice(4 * rig.rank..4 * rig.rank + 4)?,
        &mut front.slice(..)?,
    )?;
    rig.expect(
        &front,
        &Vec::from_iter((1..=size as u32).flat_map(|value| [value; 4])),
    )
}

fn wrong_types(rig: &Rig) -> Result<()> {
    let (comm, src, mut dst) = (&rig.comm, rig.zeros::<u8>(9)?, rig.zeros::<u8>(8)?);
    expect_error(
        comm.all_reduce_in_place(&mut rig.zeros::<i16>(4)?, Sum),
        "cannot reduce i16",
    )?;
    expect_error(Dynamic::new(&src, DataType::F32), "multiples of 4")?;
    let dst = &mut Dynamic::new(&mut dst, DataType::I32)?;
    let floats = Dynamic::new(src.slice(..8), DataType::F32)?;
    expect_error(
        comm.all_reduce(&floats, dst, Sum),
        "holds f32 and the destination i32",
    )?;
    let shifted = Dynamic::new(src.slice(1..), DataType::I32)?;
    expect_error(comm.all_reduce(&shifted, dst, Sum), "aligned")
}

fn unmatched_self_transfers(rig: &Rig) -> Result<()> {
    let (src, mut dst) = (rig.ones(8)?, rig.zeros::<u32>(4)?);
    expect_error(rig.comm.send(&src, rig.rank), "in the same group")?;
    let unequal = rig.comm.group(|group| {
        group.send(&src, rig.rank)?;
        group.recv(&mut dst, rig.rank)
    });
    expect_error(unequal, "of the same length")?;
    let (mut long, ones) = (rig.zeros::<u32>(8)?, vec![1; rig.size]);
    let (parts, mut gathered) = (rig.ones(rig.size)?, rig.zeros::<u32>(rig.size)?);
    let interleaved = rig.comm.group(|group| {
        group.send(&src, rig.rank)?;
        group.all_to_all_uneven(&parts, &ones, &mut gathered, &ones)?;
        group.recv(&mut long, rig.rank)
    });
    expect_error(interleaved, "cannot share its group")
}

fn another_gpu(rig: &Rig) -> Result<()> {
    let count = CudaContext::device_count()? as usize;
    if count < 2 {
        return skip("needs two GPUs");
    }
    let other = CudaContext::new((rig.stream.context().ordinal() + 1) % count)?.new_stream()?;
    expect_error(rig.comm.with_stream(&other), "make the stream from")?;
    let mut buffer = other.alloc_zeros::<f32>(4)?;
    expect_error(
        rig.comm.all_reduce_in_place(&mut buffer, Sum),
        "allocate the buffer in",
    )?;
    let twice = [other.clone(), other];
    expect_error(
        Communicator::for_devices(&twice),
        "rank 0 and rank 1 use the same GPU",
    )
}

fn failed_groups(rig: &Rig) -> Result<()> {
    let (src, mut dst) = (rig.ones(4)?, rig.zeros::<u32>(4)?);
    let failed = rig.comm.group(|group| {
        group.all_reduce(&src, &mut dst, Sum)?;
        group.send(&src, rig.size)
    });
    expect_error(failed, "there is no rank")?;
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        rig.comm.group::<()>(|group| {
            group.all_reduce(&src, &mut dst, Sum)?;
            resume_unwind(Box::new(()))
        })
    }));
    ensure!(panicked.is_err(), "the panic was swallowed");
    rig.expect(&dst, &[0; 4])
}
