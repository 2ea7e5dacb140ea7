//! Operations in a graph that a framework captures.

use std::sync::Arc;

use anyhow::{Result, ensure};
use cudarc::driver::{CudaContext, DevicePtr};
use nccl::{Buckets, Communicator, RawBuffer, Shared, Sum};

use super::Fixture;
use crate::harness::{Suite, capture, eventually, expect_equal, expect_error};

pub fn run(suite: &mut Suite, f: &Fixture) {
    let mut scenario = |name: &str, run: fn(&Fixture) -> Result<()>| {
        suite.scenario(format_args!("framework_graph/{name}"), || run(f));
    };
    scenario("keeps_its_buffers_and_lets_go_of_them", keeps);
    scenario("takes_slices_only_with_a_promise", slices);
    scenario("holds_groups_handles_and_buckets", forks);
    scenario("refuses_what_it_cannot_hold", refusals);
    scenario("does_not_hang_a_finalize_or_an_abort", endings);
}

fn keeps(f: &Fixture) -> Result<()> {
    let comm = Communicator::connect(&f.job, &f.stream)?;
    let owner = Arc::new(f.ones(64)?);
    let (at, life) = (owner.device_ptr(&f.stream).0, Arc::downgrade(&owner));
    // SAFETY: the owner holds these elements.
    let src = unsafe { Shared::<u32>::from_raw(&f.stream, at, 64, owner) };
    let mut dst = Shared::new(f.zeros::<u32>(64)?);
    let graph = capture(&f.stream, || Ok(comm.all_reduce(&src, &mut dst, Sum)?))?;
    drop((comm, src));
    f.expect(&dst, &[0; 64])?;
    ensure!(
        life.strong_count() == 1,
        "the graph did not keep its source"
    );
    graph.launch()?;
    drop(graph);
    f.expect(&dst, &[f.total(); 64])?;
    eventually("the source is freed", || {
        f.comm.synchronize().map(|()| life.strong_count() == 0)
    })
}

/// A stream as mistral.rs has it.
fn slices(f: &Fixture) -> Result<()> {
    let context = CudaContext::new(f.stream.context().ordinal())?;
    // SAFETY: its slices are used on one stream only.
    unsafe { context.disable_event_tracking() };
    let stream = context.per_thread_stream();
    let comm = f.comm.with_stream(&stream)?;
    let mut values = stream.clone_htod(&[f.rank as u32 + 1; 8])?;
    // SAFETY: `values` outlives the replays.
    let vouched = unsafe { comm.allow_slices_in_graphs() };
    let graph = capture(&stream, || {
        expect_error(
            comm.all_reduce_in_place(&mut values, Sum),
            "allow_slices_in_graphs",
        )?;
        Ok(vouched.all_reduce_in_place(&mut values.slice_mut(4..), Sum)?)
    })?;
    graph.launch()?;
    graph.launch()?;
    comm.synchronize()?;
    let halves = [[f.rank as u32 + 1; 4], [f.total() * f.size as u32; 4]];
    expect_equal(&stream.clone_dtoh(&values)?, &halves.concat())
}

fn forks(f: &Fixture) -> Result<()> {
    let (mine, mut passed) = (Shared::new(f.ones(8)?), Shared::new(f.zeros::<u32>(8)?));
    let (sums, mut result) = (
        Shared::new(f.zeros::<u32>(8)?),
        Shared::new(f.zeros::<u32>(8)?),
    );
    let (mut buckets, mut returned) = (Buckets::new(&f.comm, &[8, 3], Sum)?, None);
    let graph = capture(&f.stream, || {
        f.comm.group(|group| {
            group.send(&mine, f.next())?;
            group.recv(&mut passed, f.previous())
        })?;
        let work = f.comm.overlap(sums, |side, mut sums| {
            side.all_reduce(&passed, &mut sums, Sum)
        })?;
        let sums = returned.insert(work.join(&f.stream)?);
        buckets.accumulate(0, sums)?;
        buckets.pack(0, sums)?;
        buckets.finish()?;
        Ok(buckets.unpack(0, &mut result)?)
    })?;
    drop((buckets, mine, passed, returned));
    let _reused = f.zeros::<u32>(8)?;
    (0..2).try_for_each(|_| graph.launch())?;
    f.expect(&result, &[2 * f.total() * f.size as u32; 8])
}

/// None of them spoils the capture.
fn refusals(f: &Fixture) -> Result<()> {
    let (mut slice, mut shared) = (f.ones(8)?, Shared::new(f.ones(8)?));
    let mut ours = f
        .comm
        .capture(|it| it.step(|it| it.all_reduce_in_place(&mut shared, Sum)))?;
    // SAFETY: `slice` outlives the replay.
    let vouched = unsafe { f.comm.allow_slices_in_graphs() };
    let graph = capture(&f.stream, || {
        expect_error(
            vouched.all_reduce_in_place(&mut slice, Sum),
            "event tracking off",
        )?;
        [
            f.comm.synchronize(),
            f.comm.barrier(),
            f.comm.warm_up(),
            ours.launch(),
        ]
        .into_iter()
        .try_for_each(|refusal| expect_error(refusal, "cannot hold this call"))?;
        expect_error(
            f.comm.overlap((), |_, ()| Ok(()))?.wait(),
            "cannot hold this call",
        )?;
        Ok(f.comm.all_reduce_in_place(&mut shared, Sum)?)
    })?;
    graph.launch()?;
    f.expect(&shared, &[f.total(); 8])
}

fn endings(f: &Fixture) -> Result<()> {
    let values = f.ones(8)?;
    // SAFETY: `values` holds 8 elements, and outlives the replays.
    let mut raw = unsafe { RawBuffer::<u32>::new(values.device_ptr(&f.stream).0, 8) };
    for aborts in [false, true] {
        let comm = Communicator::connect(&f.job, &f.stream)?;
        let graph = capture(&f.stream, || Ok(comm.all_reduce_in_place(&mut raw, Sum)?))?;
        expect_error(comm.clone().finalize(), "a graph uses the communicator")?;
        graph.launch()?;
        comm.synchronize()?;
        f.job.barrier()?;
        if aborts {
            comm.abort();
            expect_error(comm.check(), "aborted")?;
        } else {
            drop(graph);
            comm.finalize()?;
        }
    }
    f.expect(&values, &[f.total() * f.size as u32; 8])
}
