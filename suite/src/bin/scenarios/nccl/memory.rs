//! NCCL's allocator, registration, windows and one-sided operations.

use anyhow::{Result, ensure};
use nccl::{Buffer, Shared, Signal, Sum, WindowOptions};

use super::{Rig, needs};
use crate::harness::{Suite, expect_error};

const LEN: usize = 5000;

pub fn run(suite: &mut Suite, rig: &Rig) {
    let mut scenario = |name: &str, run: fn(&Rig) -> Result<()>| {
        suite.scenario(format_args!("memory/{name}"), || run(rig));
    };
    scenario("alloc_is_zeroed_and_bounded", alloc);
    scenario("registration_keeps_its_buffer", registration);
    scenario("windows_serve_collectives", windows);
    scenario("windows_must_agree", window_mismatch);
    scenario("put_and_signal", put);
    scenario("symmetric_memory_serves_as_a_buffer", symmetric);
}

fn filled(rig: &Rig) -> Result<Shared<u32>> {
    let mut buffer = rig.comm.alloc(LEN)?;
    rig.stream.memcpy_dtod(&rig.ones(LEN)?, &mut buffer)?;
    Ok(buffer)
}

fn alloc(rig: &Rig) -> Result<()> {
    needs(19, 0)?;
    rig.expect(&rig.comm.alloc::<u32>(LEN)?, &[0; LEN])?;
    rig.expect(&rig.comm.alloc::<u32>(0)?, &[])?;
    expect_error(rig.comm.alloc::<u64>(usize::MAX / 4), "free bytes")?;
    let mut sum = rig.zeros(LEN)?;
    // The source is dropped while the operation is in flight.
    rig.comm.all_reduce(&filled(rig)?, &mut sum, Sum)?;
    rig.expect(&sum, &[rig.total(); LEN])
}

fn registration(rig: &Rig) -> Result<()> {
    needs(19, 0)?;
    expect_error(
        rig.comm.register(&rig.ones(LEN)?),
        "must be reference-counted",
    )?;
    let (src, mut dst) = (filled(rig)?, rig.comm.alloc(LEN)?);
    let (first, second) = (rig.comm.register(&src)?, rig.comm.register(&dst)?);
    rig.comm.all_reduce(&src, &mut dst, Sum)?;
    drop((src, first));
    second.deregister()?;
    rig.expect(&dst, &[rig.total(); LEN])
}

fn windows(rig: &Rig) -> Result<()> {
    needs(27, 0)?;
    let symmetric = WindowOptions::symmetric();
    for options in [
        symmetric,
        symmetric.strict_ordering(),
        WindowOptions::asymmetric(),
    ] {
        let (mut src, mut dst) = (filled(rig)?, rig.comm.alloc(LEN)?);
        let mut early = Some(rig.comm.window(&mut src, options)?);
        // One rank drops its window before the others do.
        early.take_if(|_| rig.rank == 0).into_iter().for_each(drop);
        let window = rig.comm.window(&mut dst, options)?;
        ensure!(
            window.len() == LEN,
            "the window has {} elements",
            window.len()
        );
        rig.comm.all_reduce(&src, &mut dst, Sum)?;
        drop((early, src));
        window.deregister()?;
        rig.expect(&dst, &[rig.total(); LEN])?;
    }
    Ok(())
}

fn window_mismatch(rig: &Rig) -> Result<()> {
    needs(27, 0)?;
    let (buffer, options) = (filled(rig)?, WindowOptions::symmetric());
    let start = usize::from(rig.rank == 0);
    expect_error(
        rig.comm.window(&mut buffer.slice(start..)?, options),
        "rank 0 is empty or not",
    )?;
    if rig.size > 1 {
        let mut uneven = buffer.slice(..LEN - start)?;
        expect_error(
            rig.comm.window(&mut uneven, options),
            "give the same on every rank",
        )?;
    }
    rig.expect_everyone(&rig.comm)
}

fn put(rig: &Rig) -> Result<()> {
    needs(29, 2)?;
    let (comm, options) = (&rig.comm, WindowOptions::symmetric());
    let (mut src, mut inbox) = (filled(rig)?, comm.alloc::<u32>(LEN + 2)?);
    let (_source, window) = (
        comm.window(&mut src, options)?,
        comm.window(&mut inbox, options)?,
    );
    ensure!(
        Some(window.address()?) == inbox.region().map(|it| it.ptr()),
        "wrong window address"
    );
    let (next, previous) = (Signal::peer(rig.next()), Signal::peer(rig.previous()));
    expect_error(window.put(&src, 3, next), "do not fit")?;
    expect_error(window.put(&src, usize::MAX, next), "do not fit")?;
    expect_error(window.put(&rig.ones(4)?, 0, next), "in no window")?;
    expect_error(comm.signal(Signal::peer(rig.size)), "there is no rank")?;
    window.put(&src, 1, next)?;
    comm.signal(next)?;
    comm.wait_signal(previous, 2)?;
    rig.expect(
        &inbox,
        &[&[0][..], &[rig.previous() as u32 + 1; LEN], &[0]].concat(),
    )?;
    Ok(comm.barrier()?)
}

fn symmetric(rig: &Rig) -> Result<()> {
    let world = nvshmem::World::init(&rig.job)?;
    let mut buffer = world.alloc::<u32>(LEN)?;
    rig.comm.all_reduce(&rig.ones(LEN)?, &mut buffer, Sum)?;
    let mut graph = rig
        .comm
        .capture(|it| it.step(|it| it.all_reduce_in_place(&mut buffer, Sum)))?;
    graph.launch()?;
    rig.expect(&buffer.as_view()?, &[rig.total() * rig.size as u32; LEN])
}
