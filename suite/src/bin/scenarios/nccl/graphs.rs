//! Capture and replay.

use anyhow::Result;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nccl::{Communicator, Shared, Sum};

use super::Rig;
use crate::harness::{Suite, expect_error};

pub fn run(suite: &mut Suite, rig: &Rig) {
    let mut scenario = |name: &str, run: fn(&Rig) -> Result<()>| {
        suite.scenario(format_args!("graph/{name}"), || run(rig));
    };
    scenario("replays_steps_in_order", replays);
    scenario("outlives_its_communicator_and_buffers", outlives);
    scenario("holds_the_callers_own_work", own_work);
    scenario("refuses_borrowed_buffers", refuses_slices);
    scenario("must_be_ours", refuses_foreign_capture);
    scenario("does_not_hang_an_abort", abort);
}

fn replays(rig: &Rig) -> Result<()> {
    let (mut sum, mut passed) = (
        Shared::new(rig.ones(37)?),
        Shared::new(rig.zeros::<u32>(37)?),
    );
    let mut graph = rig.comm.capture(|capture| {
        capture.step(|group| group.all_reduce_in_place(&mut sum, Sum))?;
        capture.step(|group| {
            group.send(&sum, rig.next())?;
            group.recv(&mut passed, rig.previous())
        })
    })?;
    rig.expect(&passed, &[0; 37])?;
    (0..3).try_for_each(|_| graph.launch())?;
    rig.expect(&passed, &[rig.total() * (rig.size as u32).pow(2); 37])
}

fn outlives(rig: &Rig) -> Result<()> {
    let comm = Communicator::connect(&rig.job, &rig.stream)?;
    let other = rig.stream.context().new_stream()?;
    let src = Shared::new(other.clone_htod(&[rig.rank as u32 + 1; 64])?);
    let mut dst = Shared::new(rig.zeros::<u32>(64)?);
    let mut graph = comm.capture(|it| it.step(|group| group.all_reduce(&src, &mut dst, Sum)))?;
    expect_error(comm.clone().finalize(), "a graph uses the communicator")?;
    drop((comm, src));
    let _reused = other.alloc_zeros::<u32>(64)?;
    graph.launch()?;
    drop(graph);
    rig.expect(&dst, &[rig.total(); 64])
}

fn own_work(rig: &Rig) -> Result<()> {
    use cudarc::driver::{DevicePtr, result};
    let (mut sum, copy) = (Shared::new(rig.ones(8)?), rig.zeros::<u32>(8)?);
    let (from, to) = (
        sum.device_ptr(&rig.stream).0,
        copy.device_ptr(&rig.stream).0,
    );
    let mut graph = rig.comm.capture(|capture| {
        capture.step(|group| group.all_reduce_in_place(&mut sum, Sum))?;
        // SAFETY: both buffers hold 32 bytes, and outlive the graph and the wait below.
        Ok(unsafe { result::memcpy_dtod_async(to, from, 32, capture.stream().cu_stream()) }?)
    })?;
    graph.launch()?;
    rig.expect(&copy, &[rig.total(); 8])
}

fn refuses_slices(rig: &Rig) -> Result<()> {
    let mut slice = rig.ones(8)?;
    let graph = rig
        .comm
        .capture(|it| it.step(|group| group.all_reduce_in_place(&mut slice, Sum)));
    expect_error(graph, "must be reference-counted")?;
    rig.expect_everyone(&rig.comm)
}

fn refuses_foreign_capture(rig: &Rig) -> Result<()> {
    let stream = rig.stream.context().new_stream()?;
    let comm = rig.comm.with_stream(&stream)?;
    let mut buffer = Shared::new(rig.ones(8)?);
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    let refused = comm.all_reduce_in_place(&mut buffer, Sum);
    stream
        .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
    expect_error(refused, "use `Communicator::capture`")?;
    rig.expect(&buffer, &[rig.rank as u32 + 1; 8])
}

fn abort(rig: &Rig) -> Result<()> {
    let comm = Communicator::connect(&rig.job, &rig.stream)?;
    let mut buffer = Shared::new(rig.ones(8)?);
    let mut graph =
        comm.capture(|it| it.step(|group| group.all_reduce_in_place(&mut buffer, Sum)))?;
    graph.launch()?;
    comm.synchronize()?;
    rig.job.barrier()?;
    comm.abort();
    expect_error(graph.launch(), "aborted")
}
