//! `gpucomm-peer` with the rest of the crates. `peer_stress` checks its numbers.

use std::thread;

use anyhow::{Result, ensure};
use cudarc::driver::CudaSlice;
use gpucomm_peer::{Operation, Options, Peer, Route};
use nccl::{Buckets, Communicator, DataType, Max, Shared, Sum};

use super::Fixture;
use crate::harness::{Suite, capture, expect_equal, expect_error, replay_on_two_streams, require};

const LEN: usize = 300_000;

pub fn run(suite: &mut Suite, f: &Fixture) {
    let mut scenario = |name: &str, run: fn(&Fixture) -> Result<()>| {
        suite.scenario(format_args!("peer/{name}"), || run(f));
    };
    scenario("handles_buckets_groups_and_other_types", mixed);
    scenario("a_frameworks_graph_keeps_the_workspace", graph);
    scenario("replays_on_two_streams_take_turns", replays);
    scenario("two_communicators_on_two_threads", threads);
    scenario("rows_go_out_and_come_back", rows);
    scenario("counts_may_change_between_replays", rows_in_graph);
    scenario("too_many_rows_are_an_error", overflow);
    scenario("calls_that_differ_are_refused", differing);
}

/// It does not measure, and has a workspace that large calls must reuse.
fn quick(comm: &Communicator, route: Route) -> Result<Peer> {
    Ok(Peer::with_options(
        comm,
        &Options::new().workspace(2 << 20).pin(route),
    )?)
}

fn needs_kernels(peer: &Peer) -> Result<()> {
    let choice = peer.route(Operation::AllReduce, DataType::F32, 1, false);
    require(choice.route != Route::Nccl, choice)
}

fn another(f: &Fixture) -> Result<Communicator> {
    Ok(Communicator::connect(
        &f.job,
        &f.stream.context().new_stream()?,
    )?)
}

fn floats(f: &Fixture, len: usize) -> Result<CudaSlice<f32>> {
    f.upload(&vec![f.rank as f32 + 1.0; len])
}

fn mixed(f: &Fixture) -> Result<()> {
    let (peer, total) = (quick(&f.comm, Route::Flagged)?, f.total() as f32);
    let work = peer.overlap(floats(f, LEN)?, |side, mut it| {
        side.all_reduce_in_place(&mut it, Sum)
    })?;
    let [mut small, mut largest, mut first, mut second] =
        [(); 4].map(|()| floats(f, 9).expect("it fits"));
    let mut integers = f.ones(9)?;
    peer.all_reduce_in_place(&mut small, Sum)?;
    peer.all_reduce_in_place(&mut largest, Max)?;
    peer.all_reduce_in_place(&mut integers, Sum)?;
    peer.group(|group| {
        group.all_reduce_in_place(&mut first, Sum)?;
        group.all_reduce_in_place(&mut second, Sum)
    })?;
    let mut gradients = [floats(f, 9)?];
    Buckets::new(&peer, &[9], Sum)?.all_reduce(&mut gradients)?;
    f.expect(&work.join(&f.stream)?, &vec![total; LEN])?;
    [&small, &first, &second, &gradients[0]]
        .into_iter()
        .try_for_each(|it| f.expect(it, &[total; 9]))?;
    f.expect(&largest, &[f.size as f32; 9])?;
    f.expect(&integers, &[f.total(); 9])
}

fn graph(f: &Fixture) -> Result<()> {
    let peer = quick(&f.comm, Route::Direct)?;
    let (mut own, mut ordinary) = (peer.alloc::<f32>(LEN)?, Shared::new(floats(f, LEN)?));
    let (whole, mut returned) = (own.slice(..)?, None);
    let graph = capture(&f.stream, || {
        let work = peer.overlap(whole, |side, mut it| side.all_reduce_in_place(&mut it, Sum))?;
        peer.all_reduce_in_place(&mut ordinary, Sum)?;
        // Its drop would wait for events from outside the capture.
        returned = Some(work.join(&f.stream)?);
        Ok(())
    })?;
    drop((peer, returned));
    // This would free a workspace that has no user.
    quick(&f.comm, Route::Staged)?;
    f.stream.memcpy_dtod(&floats(f, LEN)?, &mut own)?;
    graph.launch()?;
    graph.launch()?;
    [&own, &ordinary]
        .into_iter()
        .try_for_each(|it| f.expect(it, &vec![(f.total() * f.size as u32) as f32; LEN]))
}

fn replays(f: &Fixture) -> Result<()> {
    let peer = quick(&f.comm, Route::Flagged)?;
    needs_kernels(&peer)?;
    let mut buffers = Vec::new();
    for value in [1.0, 100.0] {
        buffers.push([f.upload(&[value; 8])?, f.zeros::<f32>(8)?].map(Shared::new));
    }
    let reduce = |nth: usize, stream: &_| {
        let [values, sums] = &buffers[nth];
        Ok((peer.with_stream(stream)?).all_reduce(values, &mut sums.slice(..)?, Sum)?)
    };
    replay_on_two_streams(&f.job, reduce, || {
        for ([_, sums], value) in buffers.iter().zip([1.0, 100.0]) {
            f.expect(sums, &[value * f.size as f32; 8])?;
            f.stream.memset_zeros(&mut sums.slice(..)?)?;
        }
        Ok(f.stream.synchronize()?)
    })
}

fn threads(f: &Fixture) -> Result<()> {
    let options = Options::new()
        .workspace(2 << 20)
        .max_blocks(2)
        .pin(Route::Flagged);
    let peers = [
        Peer::with_options(&f.comm, &options)?,
        Peer::with_options(&another(f)?, &options)?,
    ];
    let run = |nth: usize| {
        let peer = &peers[nth];
        let src = peer.stream().clone_htod(&vec![f.rank as f32 + 1.0; LEN])?;
        let mut dst = peer.stream().alloc_zeros::<f32>(LEN)?;
        for len in [7, LEN].repeat(5) {
            peer.all_reduce(&src.slice(..len), &mut dst.slice_mut(..len), Sum)?;
        }
        peer.synchronize()?;
        expect_equal(
            &peer.stream().clone_dtoh(&dst)?,
            &vec![f.total() as f32; LEN],
        )
    };
    // A first launch may wait for the whole GPU.
    run(0).and(run(1))?;
    thread::scope(|scope| {
        let other = scope.spawn(|| run(1));
        run(0).and(other.join().expect("it does not panic"))
    })
}

/// What one rank sends to another.
fn part(seed: usize, (from, to): (usize, usize), width: usize) -> Vec<u16> {
    let rows = [0, 1, 5, 60][(seed + 3 * from + to * to) % 4];
    (0..rows * width)
        .map(|at| (seed + 1000 * from + 100 * to + at) as u16)
        .collect()
}

/// The buffers of a dispatch and its combine, with room for any of those parts.
struct Experts {
    rows: [Shared<u16>; 3],
    counts: [Shared<u32>; 2],
    width: usize,
}

impl Experts {
    fn new(f: &Fixture, width: usize) -> Result<Self> {
        let (rows, counts) = (|| f.zeros(60 * f.size * width), || f.zeros(f.size));
        Ok(Self {
            rows: [rows()?, rows()?, rows()?].map(Shared::new),
            counts: [counts()?, counts()?].map(Shared::new),
            width,
        })
    }

    fn enqueue(&mut self, peer: &Peer) -> Result<()> {
        let ([src, inbox, back], [counts, arrived]) = (&mut self.rows, &mut self.counts);
        peer.dispatch(src, counts, inbox, arrived, self.width)?;
        Ok(peer.combine(inbox, arrived, back, self.width)?)
    }

    fn check(
        &mut self,
        f: &Fixture,
        seed: usize,
        run: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let (width, room) = (self.width, self.rows[0].len());
        let sent = Vec::from_iter((0..f.size).map(|to| part(seed, (f.rank, to), width)));
        let got = Vec::from_iter((0..f.size).map(|from| part(seed, (from, f.rank), width)));
        let counts =
            |parts: &[Vec<u16>]| Vec::from_iter(parts.iter().map(|it| (it.len() / width) as u32));
        let padded = |parts: &[Vec<u16>]| {
            Vec::from_iter(
                parts
                    .concat()
                    .into_iter()
                    .chain([0].repeat(room))
                    .take(room),
            )
        };
        self.rows
            .iter_mut()
            .try_for_each(|it| f.stream.memset_zeros(it))?;
        f.stream.memcpy_htod(&padded(&sent), &mut self.rows[0])?;
        f.stream.memcpy_htod(&counts(&sent), &mut self.counts[0])?;
        run(self)?;
        f.expect(&self.counts[1], &counts(&got))?;
        f.expect(&self.rows[1], &padded(&got))?;
        f.expect(&self.rows[2], &padded(&sent))
    }
}

fn rows(f: &Fixture) -> Result<()> {
    let peer = quick(&f.comm, Route::Staged)?;
    for width in [1, 37, 7168] {
        let mut experts = Experts::new(f, width)?;
        (0..4).try_for_each(|seed| experts.check(f, seed, |it| it.enqueue(&peer)))?;
    }
    Ok(())
}

fn rows_in_graph(f: &Fixture) -> Result<()> {
    let (peer, mut experts) = (quick(&f.comm, Route::Staged)?, Experts::new(f, 4096)?);
    needs_kernels(&peer)?;
    let graph = capture(&f.stream, || experts.enqueue(&peer))?;
    (0..4).try_for_each(|seed| experts.check(f, seed, |_| Ok(graph.launch()?)))
}

fn overflow(f: &Fixture) -> Result<()> {
    let peer = quick(&another(f)?, Route::Staged)?;
    let stream = peer.stream();
    let (src, counts) = (
        stream.clone_htod(&vec![1u8; 2 * f.size])?,
        stream.clone_htod(&vec![2; f.size])?,
    );
    let (mut dst, mut arrived) = (
        stream.alloc_zeros::<u8>(2 * f.size)?,
        stream.alloc_zeros(f.size)?,
    );
    let mut room = dst.slice_mut(..2 * f.size - usize::from(f.rank == 0));
    f.job.barrier()?;
    let outcome = peer.dispatch(&src, &counts, &mut room, &mut arrived, 1);
    let outcome = outcome
        .and_then(|()| peer.barrier())
        .and_then(|()| peer.synchronize());
    expect_error(
        outcome,
        &format!("is sent {} rows, and has room for", 2 * f.size),
    )?;
    let last = stream.clone_dtoh(&dst)?[2 * f.size - 1];
    ensure!(f.rank > 0 || last == 0, "it wrote out of bounds");
    Ok(())
}

fn differing(f: &Fixture) -> Result<()> {
    for is_plain in [false, true] {
        let comm = another(f)?;
        let peer = quick(&comm, Route::Direct)?;
        needs_kernels(&peer)?;
        let mut memory = peer.alloc::<f32>(64)?;
        comm.stream()
            .memcpy_htod(&[f.rank as f32 + 1.0; 64], &mut memory)?;
        let (handle, start): (&Communicator, _) = match f.rank {
            0 if is_plain => (&comm, 0),
            0 => (&peer, 32),
            _ => (&peer, 0),
        };
        f.job.barrier()?;
        let outcome = handle.all_reduce_in_place(&mut memory.slice(start..start + 32)?, Sum);
        expect_error(outcome.and_then(|()| comm.synchronize()), "through a Peer")?;
        f.job.barrier()?;
        let other = comm
            .stream()
            .clone_dtoh(&memory.slice(32 - start..64 - start)?)?;
        expect_equal(&other, &[f.rank as f32 + 1.0; 32])?;
    }
    let peer = quick(&another(f)?, Route::Staged)?;
    let Experts {
        rows: [src, mut dst, _],
        counts: [counts, mut arrived],
        ..
    } = Experts::new(f, 1)?;
    f.job.barrier()?;
    let outcome = match f.rank {
        0 => peer.dispatch(&src, &counts, &mut dst, &mut arrived, 1),
        _ => peer.combine(&src, &counts, &mut dst, 1),
    };
    expect_error(outcome.and_then(|()| peer.synchronize()), "combine")
}
