//! Capture and replay.

use anyhow::Result;
use nccl::{Communicator, Shared, Sum};

use super::Fixture;
use crate::harness::{Suite, expect_error};

pub fn run(suite: &mut Suite, f: &Fixture) {
    let mut scenario = |name: &str, run: fn(&Fixture) -> Result<()>| {
        suite.scenario(format_args!("graph/{name}"), || run(f));
    };
    scenario("replays_steps_in_order", replays);
    scenario("outlives_its_communicator_and_buffers", outlives);
    scenario("holds_the_callers_own_work", own_work);
    scenario("refuses_borrowed_buffers", refuses_slices);
    scenario("does_not_hang_an_abort", abort);
}

fn replays(f: &Fixture) -> Result<()> {
    let (mut sum, mut passed) = (Shared::new(f.ones(37)?), Shared::new(f.zeros::<u32>(37)?));
    let mut graph = f.comm.capture(|capture| {
        capture.step(|group| group.all_reduce_in_place(&mut sum, Sum))?;
        capture.step(|group| {
            group.send(&sum, f.next())?;
            group.recv(&mut passed, f.previous())
        })
    })?;
    f.expect(&passed, &[0; 37])?;
    (0..3).try_for_each(|_| graph.launch())?;
    f.expect(&passed, &[f.total() * (f.size as u32).pow(2); 37])
}

fn outlives(f: &Fixture) -> Result<()> {
    let comm = Communicator::connect(&f.job, &f.stream)?;
    let other = f.stream.context().new_stream()?;
    let src = Shared::new(other.clone_htod(&[f.rank as u32 + 1; 64])?);
    let mut dst = Shared::new(f.zeros::<u32>(64)?);
    let mut graph = comm.capture(|it| it.step(|group| group.all_reduce(&src, &mut dst, Sum)))?;
    expect_error(comm.clone().finalize(), "a graph uses the communicator")?;
    drop((comm, src));
    let _reused = other.alloc_zeros::<u32>(64)?;
    graph.launch()?;
    drop(graph);
    f.expect(&dst, &[f.total(); 64])
}

fn own_work(f: &Fixture) -> Result<()> {
    use cudarc::driver::{DevicePtr, result};
    let (mut sum, copy) = (Shared::new(f.ones(8)?), f.zeros::<u32>(8)?);
    let (from, to) = (sum.device_ptr(&f.stream).0, copy.device_ptr(&f.stream).0);
    let mut graph = f.comm.capture(|capture| {
        capture.step(|group| group.all_reduce_in_place(&mut sum, Sum))?;
        // SAFETY: both buffers hold 32 bytes, and outlive the graph and the wait below.
        Ok(unsafe { result::memcpy_dtod_async(to, from, 32, capture.stream().cu_stream()) }?)
    })?;
    graph.launch()?;
    f.expect(&copy, &[f.total(); 8])
}

fn refuses_slices(f: &Fixture) -> Result<()> {
    let mut slice = f.ones(8)?;
    let graph = f
        .comm
        .capture(|it| it.step(|group| group.all_reduce_in_place(&mut slice, Sum)));
    expect_error(graph, "must be reference-counted")?;
    f.expect_everyone(&f.comm)
}

fn abort(f: &Fixture) -> Result<()> {
    let comm = Communicator::connect(&f.job, &f.stream)?;
    let mut buffer = Shared::new(f.ones(8)?);
    let mut graph =
        comm.capture(|it| it.step(|group| group.all_reduce_in_place(&mut buffer, Sum)))?;
    graph.launch()?;
    comm.synchronize()?;
    f.job.barrier()?;
    comm.abort();
    expect_error(graph.launch(), "aborted")
}
