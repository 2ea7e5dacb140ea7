//! Handles that own their buffers, and operations in a graph that a framework captures.

use anyhow::{Result, ensure};
use futures_lite::future::block_on;
use nvshmem::cudarc::driver::CudaContext;
use nvshmem::{Compare, Shared, SignalOp, Sum};

use super::Fixture;
use super::sample::data;
use crate::harness::{Suite, capture, expect_equal, expect_error, replay_on_two_streams, runs_on};

pub fn run(suite: &mut Suite, f: &Fixture) {
    let mut scenario =
        |name: &str, run: fn(&Fixture) -> Result<()>| suite.scenario(name, || run(f));
    scenario("overlap/a late peer does not hold the stream", overlap);
    scenario("overlap/a task can await a collective", awaited);
    scenario("framework_graph/transfers and signals", transfers);
    scenario(
        "framework_graph/a team's collectives on two streams",
        collectives,
    );
    scenario("framework_graph/replays keep a team's order", replays);
    scenario("framework_graph/slices need a promise", slices);
}

fn overlap(f: &Fixture) -> Result<()> {
    f.need_mapping()?;
    let (source, target) = (
        f.stream.clone_htod(&data::<u32>(f.me, 0..37))?,
        f.target::<u32>(37)?,
    );
    f.barrier()?;
    f.world.synchronize(&f.stream)?;
    if f.me > 0 {
        f.job.barrier()?;
    }
    let work = f.world.overlap(
        &f.stream,
        (source, target.buffer.clone()),
        |side, (source, target)| {
            f.world.barrier_all(side)?;
            target.put(&source, f.next, side)?;
            f.world.barrier_all(side)
        },
    )?;
    if f.me == 0 {
        let ran_on = runs_on(&f.stream)?;
        f.job.barrier()?;
        ensure!(ran_on, "the stream was held");
    }
    drop(work);
    let _reused = f.stream.alloc_zeros::<u32>(37)?;
    target.expect(&data(f.previous, 0..37))
}

fn awaited(f: &Fixture) -> Result<()> {
    f.need_mps()?;
    let buffers = (f.source::<u32>(37)?, f.world.alloc::<u32>(37)?);
    let work = f
        .world
        .overlap(&f.stream, buffers, |side, (source, target)| {
            f.world.team().broadcast(source, target, 0, side)
        })?;
    expect_equal(
        &block_on(work.into_future())?.1.to_vec(&f.stream)?,
        &data(0, 0..37),
    )
}

/// An allocation frees what all PEs have dropped, and zeroes it if it uses it again.
fn transfers(f: &Fixture) -> Result<()> {
    f.need_mps()?;
    let (stream, source, target) = (&f.stream, f.source::<u32>(8)?, f.target::<u32>(25)?);
    let (signal, count) = (
        f.world.alloc::<u64>(1)?.signal(0)?,
        f.world.alloc::<u64>(1)?,
    );
    source.get_nbi(&mut f.world.alloc(8)?, f.next, stream)?;
    drop(capture(stream, || {
        expect_error(f.barrier(), "call `quiet` before")
    })?);
    f.world.quiet(stream)?;
    let graph = capture(stream, || {
        target.buffer.slice(..8)?.put_nbi(&source, f.next, stream)?;
        source.get_nbi(&mut target.buffer.slice(8..16)?, f.next, stream)?;
        target.buffer.put_value(24, 7, f.next, stream)?;
        (target.buffer.slice(16..24)?).put_signal(
            &source,
            &signal,
            SignalOp::Set(1),
            f.next,
            stream,
        )?;
        signal.wait_until(Compare::Eq, 1, stream)?;
        count.signal(0)?.update(SignalOp::Add(1), f.next, stream)?;
        expect_error(source.to_vec(stream), "cannot hold this call")?;
        f.world.quiet(stream)?;
        f.barrier()
    })?;
    drop((source, signal));
    let _reused = [f.world.alloc::<u32>(8)?, f.world.alloc(8)?];
    target.expect(&[0; 25])?;
    f.barrier()?;
    (0..3).try_for_each(|_| graph.launch())?;
    let (behind, ahead) = (data(f.previous, 0..8), data(f.next, 0..8));
    target.expect(&[&behind[..], &ahead, &behind, &[7]].concat())?;
    expect_equal(&count.to_vec(stream)?, &[3])
}

fn collectives(f: &Fixture) -> Result<()> {
    f.need_mps()?;
    let team = f
        .world
        .team()
        .split_strided(0, 1, f.n)?
        .expect("it has every PE");
    let (mut ones, mut sums) = (f.world.alloc::<u32>(8)?, f.target::<u32>(8)?);
    ones.copy_from_host(&[1; 8], &f.stream)?;
    team.reduce(&ones, &mut sums.buffer, Sum, &f.stream)?;
    let graph = capture(&f.stream, || {
        let work = f.world.overlap(&f.stream, (), |side, ()| {
            team.reduce(&sums.buffer, &mut ones, Sum, side)
        })?;
        // Only the team's own order puts this after the other.
        team.reduce(&ones, &mut sums.buffer, Sum, &f.stream)?;
        Ok(work.join(&f.stream)?)
    })?;
    drop((team, ones));
    f.world.reclaim()?;
    (0..2).try_for_each(|_| graph.launch())?;
    sums.expect(&[(f.n as u32).pow(5); 8])
}

fn replays(f: &Fixture) -> Result<()> {
    f.need_mps()?;
    let (values, sums) = (f.world.alloc::<u32>(16)?, f.world.alloc::<u32>(16)?);
    let times = |factor: usize| Vec::from_iter((1..=16).map(|it| it * factor as u32));
    values.copy_from_host(&times(1), &f.stream)?;
    let reduce = |nth: usize, stream: &_| {
        let half = 8 * nth..8 * nth + 8;
        let (values, mut sums) = (values.slice(half.clone())?, sums.slice(half)?);
        Ok(f.world.team().reduce(&values, &mut sums, Sum, stream)?)
    };
    replay_on_two_streams(&f.job, reduce, || {
        expect_equal(&sums.to_vec(&f.stream)?, &times(f.n))?;
        sums.copy_from_host(&[0; 16], &f.stream)?;
        Ok(f.world.synchronize(&f.stream)?)
    })
}

fn slices(f: &Fixture) -> Result<()> {
    f.need_mps()?;
    f.need_mapping()?;
    let stream = CudaContext::new(f.world.context().ordinal())?.per_thread_stream();
    let values = data::<u32>(f.me, 0..8);
    let (slice, shared) = (
        stream.clone_htod(&values)?,
        Shared::new(stream.clone_htod(&values)?),
    );
    let target = f.target::<u32>(16)?;
    let graph = capture(&stream, || {
        let half = target.buffer.slice(..8)?;
        expect_error(half.put(&slice, f.next, &stream), "allow_slices_in_graphs")?;
        // SAFETY: `slice` outlives the replay, and no later scenario captures one.
        unsafe { f.world.allow_slices_in_graphs() };
        half.put(&slice, f.next, &stream)?;
        target.buffer.slice(8..)?.put(&shared, f.next, &stream)?;
        Ok(f.world.barrier_all(&stream)?)
    })?;
    drop(shared);
    let _reused = stream.alloc_zeros::<u32>(8)?;
    graph.launch()?;
    f.world.synchronize(&stream)?;
    target.expect(&data::<u32>(f.previous, 0..8).repeat(2))
}
