//! NCCL's allocator, registration, windows and one-sided operations.

use anyhow::{Result, ensure};
use nccl::{Buffer, Shared, Signal, Sum, WindowOptions};

use super::{Fixture, needs};
use crate::harness::{Suite, expect_error, skip};

const LEN: usize = 5000;

pub fn run(suite: &mut Suite, f: &Fixture) {
    let mut scenario = |name: &str, run: fn(&Fixture) -> Result<()>| {
        suite.scenario(format_args!("memory/{name}"), || run(f));
    };
    scenario("alloc_is_zeroed_and_bounded", alloc);
    scenario("registration_keeps_its_buffer", registration);
    scenario("windows_serve_collectives", windows);
    scenario("windows_must_agree", window_mismatch);
    scenario("put_and_signal", put);
    scenario("symmetric_memory_serves_as_a_buffer", symmetric);
}

fn filled(f: &Fixture) -> Result<Shared<u32>> {
    let mut buffer = f.comm.alloc(LEN)?;
    f.stream.memcpy_dtod(&f.ones(LEN)?, &mut buffer)?;
    Ok(buffer)
}

fn alloc(f: &Fixture) -> Result<()> {
    needs(19, 0)?;
    f.expect(&f.comm.alloc::<u32>(LEN)?, &[0; LEN])?;
    f.expect(&f.comm.alloc::<u32>(0)?, &[])?;
    expect_error(f.comm.alloc::<u64>(usize::MAX / 4), "free bytes")?;
    let mut sum = f.zeros(LEN)?;
    // The source is dropped while the operation is in flight.
    f.comm.all_reduce(&filled(f)?, &mut sum, Sum)?;
    f.expect(&sum, &[f.total(); LEN])
}

fn registration(f: &Fixture) -> Result<()> {
    needs(19, 0)?;
    expect_error(f.comm.register(&f.ones(LEN)?), "must be reference-counted")?;
    let (src, mut dst) = (filled(f)?, f.comm.alloc(LEN)?);
    let (first, second) = (f.comm.register(&src)?, f.comm.register(&dst)?);
    f.comm.all_reduce(&src, &mut dst, Sum)?;
    drop((src, first));
    second.deregister()?;
    f.expect(&dst, &[f.total(); LEN])
}

fn windows(f: &Fixture) -> Result<()> {
    needs(27, 0)?;
    let symmetric = WindowOptions::symmetric();
    for options in [
        symmetric,
        symmetric.strict_ordering(),
        WindowOptions::asymmetric(),
    ] {
        let (mut src, mut dst) = (filled(f)?, f.comm.alloc(LEN)?);
        let mut early = Some(f.comm.window(&mut src, options)?);
        // One rank drops its window before the others do.
        early.take_if(|_| f.rank == 0).into_iter().for_each(drop);
        let window = f.comm.window(&mut dst, options)?;
        ensure!(
            window.len() == LEN,
            "the window has {} elements",
            window.len()
        );
        f.comm.all_reduce(&src, &mut dst, Sum)?;
        drop((early, src));
        window.deregister()?;
        f.expect(&dst, &[f.total(); LEN])?;
    }
    Ok(())
}

fn window_mismatch(f: &Fixture) -> Result<()> {
    needs(27, 0)?;
    let (buffer, options) = (filled(f)?, WindowOptions::symmetric());
    let start = usize::from(f.rank == 0);
    expect_error(
        f.comm.window(&mut buffer.slice(start..)?, options),
        "rank 0 is empty or not",
    )?;
    if f.size > 1 {
        let mut uneven = buffer.slice(..LEN - start)?;
        expect_error(
            f.comm.window(&mut uneven, options),
            "give the same on every rank",
        )?;
    }
    f.expect_everyone(&f.comm)
}

fn put(f: &Fixture) -> Result<()> {
    needs(29, 2)?;
    let (comm, options) = (&f.comm, WindowOptions::symmetric());
    let (mut src, mut inbox) = (filled(f)?, comm.alloc::<u32>(LEN + 2)?);
    let (_source, window) = (
        comm.window(&mut src, options)?,
        comm.window(&mut inbox, options)?,
    );
    let address = match window.address() {
        Err(nccl::Error::Usage { .. }) => return skip("this transport has no symmetric windows"),
        address => address?,
    };
    ensure!(
        Some(address) == inbox.region().map(|it| it.ptr()),
        "wrong window address"
    );
    let (next, previous) = (Signal::peer(f.next()), Signal::peer(f.previous()));
    expect_error(window.put(&src, 3, next), "do not fit")?;
    expect_error(window.put(&src, usize::MAX, next), "do not fit")?;
    expect_error(window.put(&f.ones(4)?, 0, next), "in no window")?;
    expect_error(comm.signal(Signal::peer(f.size)), "there is no rank")?;
    let work = comm.overlap(src, |side, src| {
        window.on(side)?.put(&src, 1, next)?;
        side.signal(next)
    })?;
    let _src = work.join(&f.stream)?;
    comm.wait_signal(previous, 2)?;
    f.expect(
        &inbox,
        &[&[0][..], &[f.previous() as u32 + 1; LEN], &[0]].concat(),
    )?;
    Ok(comm.barrier()?)
}

fn symmetric(f: &Fixture) -> Result<()> {
    let world = nvshmem::World::init(&f.job)?;
    let mut buffer = world.alloc::<u32>(LEN)?;
    f.comm.all_reduce(&f.ones(LEN)?, &mut buffer, Sum)?;
    let mut graph = f
        .comm
        .capture(|it| it.step(|it| it.all_reduce_in_place(&mut buffer, Sum)))?;
    graph.launch()?;
    f.expect(&buffer.as_view()?, &[f.total() * f.size as u32; LEN])
}
