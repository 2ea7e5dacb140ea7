//! Bad arguments give an error, write nothing and leave the communicator usable.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use anyhow::{Result, ensure};
use cudarc::driver::{CudaContext, CudaSlice};
use nccl::{Communicator, DataType, Dynamic, Shared, Sum};

use super::Fixture;
use crate::harness::{Suite, expect_error, require};

pub fn run(suite: &mut Suite, f: &Fixture) {
    let mut scenario = |name: &str, run: fn(&Fixture) -> Result<()>| {
        suite.scenario(format_args!("refuses/{name}"), || {
            run(f)?;
            f.expect_everyone(&f.comm)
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

fn wrong_lengths(f: &Fixture) -> Result<()> {
    let (comm, me, size) = (&f.comm, f.rank, f.size);
    let (long, mut whole) = (f.ones(256 * size)?, f.zeros::<u32>(256 * size)?);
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
    f.expect(&whole, &vec![0; 256 * size])
}

fn wrong_counts(f: &Fixture) -> Result<()> {
    let (comm, size) = (&f.comm, f.size);
    let (src, mut dst) = (f.ones(size)?, f.zeros::<u32>(size)?);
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
    let long = f.ones(2 * size)?;
    expect_error(
        comm.all_to_all_uneven(&long, &twos, &mut dst, &ones),
        "from this rank",
    )?;
    f.expect(&dst, &vec![0; size])
}

fn ranks_out_of_range(f: &Fixture) -> Result<()> {
    let (comm, src, dst) = (&f.comm, f.ones(4)?, &mut f.zeros::<u32>(4)?);
    for rank in [f.size, usize::MAX] {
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

fn root_without_buffer(f: &Fixture) -> Result<()> {
    let (comm, me, buffer) = (&f.comm, f.rank, &mut f.ones(4)?);
    let mut none: Option<CudaSlice<u32>> = None;
    expect_error(comm.broadcast(none.as_ref(), buffer, me), "is the root")?;
    expect_error(comm.scatter(none.as_ref(), buffer, me), "is the root")?;
    expect_error(comm.reduce(buffer, none.as_mut(), Sum, me), "is the root")?;
    expect_error(comm.gather(buffer, none.as_mut(), me), "is the root")
}

fn overlap(f: &Fixture) -> Result<()> {
    let (comm, size) = (&f.comm, f.size);
    let whole = Shared::new(f.ones(4 * size + 1)?);
    let (front, back) = (whole.slice(..4 * size)?, &mut whole.slice(1..)?);
    expect_error(comm.all_reduce(&front, back, Sum), "overlap")?;
    expect_error(comm.all_to_all(&front, &mut front.slice(..)?), "overlap")?;
    expect_error(comm.all_gather(&whole.slice(..4)?, back), "overlap")?;
    expect_error(whole.slice(..=whole.len()), "does not fit")?;
    // NCCL's own in-place layout is the one overlap that is allowed.
    comm.all_gather(
        &front.slice(4 * f.rank..4 * f.rank + 4)?,
        &mut front.slice(..)?,
    )?;
    f.expect(
        &front,
        &Vec::from_iter((1..=size as u32).flat_map(|value| [value; 4])),
    )
}

fn wrong_types(f: &Fixture) -> Result<()> {
    let (comm, src, mut dst) = (&f.comm, f.zeros::<u8>(9)?, f.zeros::<u8>(8)?);
    expect_error(
        comm.all_reduce_in_place(&mut f.zeros::<i16>(4)?, Sum),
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

fn unmatched_self_transfers(f: &Fixture) -> Result<()> {
    let (src, mut dst) = (f.ones(8)?, f.zeros::<u32>(4)?);
    expect_error(f.comm.send(&src, f.rank), "in the same group")?;
    let unequal = f.comm.group(|group| {
        group.send(&src, f.rank)?;
        group.recv(&mut dst, f.rank)
    });
    expect_error(unequal, "of the same length")?;
    let (mut long, ones) = (f.zeros::<u32>(8)?, vec![1; f.size]);
    let (parts, mut gathered) = (f.ones(f.size)?, f.zeros::<u32>(f.size)?);
    let interleaved = f.comm.group(|group| {
        group.send(&src, f.rank)?;
        group.all_to_all_uneven(&parts, &ones, &mut gathered, &ones)?;
        group.recv(&mut long, f.rank)
    });
    expect_error(interleaved, "cannot share its group")
}

fn another_gpu(f: &Fixture) -> Result<()> {
    let count = CudaContext::device_count()? as usize;
    require(count > 1, "needs two GPUs")?;
    let other = CudaContext::new((f.stream.context().ordinal() + 1) % count)?.new_stream()?;
    expect_error(f.comm.with_stream(&other), "make the stream from")?;
    let mut buffer = other.alloc_zeros::<f32>(4)?;
    expect_error(
        f.comm.all_reduce_in_place(&mut buffer, Sum),
        "allocate the buffer in",
    )?;
    let twice = [other.clone(), other];
    expect_error(
        Communicator::for_devices(&twice),
        "rank 0 and rank 1 use the same GPU",
    )
}

fn failed_groups(f: &Fixture) -> Result<()> {
    let (src, mut dst) = (f.ones(4)?, f.zeros::<u32>(4)?);
    let failed = f.comm.group(|group| {
        group.all_reduce(&src, &mut dst, Sum)?;
        group.send(&src, f.size)
    });
    expect_error(failed, "there is no rank")?;
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        f.comm.group::<()>(|group| {
            group.all_reduce(&src, &mut dst, Sum)?;
            resume_unwind(Box::new(()))
        })
    }));
    ensure!(panicked.is_err(), "the panic was swallowed");
    f.expect(&dst, &[0; 4])
}
