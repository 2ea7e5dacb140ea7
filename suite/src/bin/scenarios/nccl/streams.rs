//! Other streams, other threads, waiting, and raw handles.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use cudarc::driver::{CudaStream, DevicePtr};
use nccl::{Communicator, RawBuffer, Shared, Sum};

use super::{Fixture, needs};
use crate::harness::{Suite, expect_equal, expect_error};

const LEN: usize = 1 << 16;

pub fn run(suite: &mut Suite, f: &Fixture) {
    let context = f.stream.context();
    suite.scenario("dropped_in_flight/owned_by_a_created_stream", || {
        dropped_in_flight(f, &context.new_stream()?)
    });
    suite.scenario("dropped_in_flight/owned_by_the_default_stream", || {
        dropped_in_flight(f, &context.default_stream())
    });
    suite.scenario("dropped_in_flight/owned_by_the_per_thread_stream", || {
        dropped_in_flight(f, &context.per_thread_stream())
    });
    let mut scenario =
        |name: &str, run: fn(&Fixture) -> Result<()>| suite.scenario(name, || run(f));
    scenario("a_stream_for_each_call", stream_for_each_call);
    scenario("one_communicator_from_two_threads", two_threads);
    scenario("a_barrier_waits_for_the_last_rank", barrier);
    scenario("a_completion_can_be_polled_and_waited_on", completion);
    scenario("a_group_of_collectives", group_of_collectives);
    scenario("an_estimate_moves_nothing", estimate);
    scenario("raw_communicator_stream_and_pointer", raw_handles);
}

/// Drops source and destination while their operations wait for a late peer, and has their owner
/// reuse the memory. A second reader replaces cudarc's read event in between.
fn dropped_in_flight(f: &Fixture, owner: &Arc<CudaStream>) -> Result<()> {
    let mine = vec![f.rank as u32 + 1; LEN];
    let (src, mut dst) = (owner.clone_htod(&mine)?, f.zeros::<u32>(LEN)?);
    let shared = Shared::new(owner.clone_htod(&mine)?);
    let mut discarded = owner.alloc_zeros::<u32>(LEN)?;
    let mut from_shared = f.zeros::<u32>(LEN)?;
    owner.synchronize()?;
    if f.rank == 1 {
        std::thread::sleep(Duration::from_millis(30));
    }
    f.comm.all_reduce_in_place(&mut discarded, Sum)?;
    drop(discarded);
    let mut reused = vec![owner.alloc_zeros::<u32>(LEN)?];
    f.comm.all_reduce(&src, &mut dst, Sum)?;
    drop(src.device_ptr(owner));
    drop(src);
    reused.push(owner.alloc_zeros::<u32>(LEN)?);
    f.comm.all_reduce(&shared, &mut from_shared, Sum)?;
    drop(shared);
    reused.push(owner.alloc_zeros::<u32>(LEN)?);
    owner.synchronize()?;

    f.expect(&dst, &vec![f.total(); LEN])?;
    f.expect(&from_shared, &vec![f.total(); LEN])?;
    reused
        .iter()
        .try_for_each(|buffer| expect_equal(&owner.clone_dtoh(buffer)?, &vec![0; LEN]))
}

fn stream_for_each_call(f: &Fixture) -> Result<()> {
    let context = f.stream.context();
    let mut buffer = f.ones(LEN)?;
    for stream in [
        context.new_stream()?,
        context.default_stream(),
        context.new_stream()?,
    ] {
        f.comm
            .with_stream(&stream)?
            .all_reduce_in_place(&mut buffer, Sum)?;
    }
    f.comm.all_reduce_in_place(&mut buffer, nccl::Max)?;
    f.expect(&buffer, &vec![f.total() * (f.size as u32).pow(2); LEN])
}

/// Both threads issue the same operation on the same values, so their order does not matter.
fn two_threads(f: &Fixture) -> Result<()> {
    let work = || {
        let mut buffers = (0..20).map(|_| f.ones(64)).collect::<Result<Vec<_>>>()?;
        buffers
            .iter_mut()
            .try_for_each(|buffer| f.comm.all_reduce_in_place(buffer, Sum))?;
        buffers
            .iter()
            .try_for_each(|buffer| f.expect(buffer, &[f.total(); 64]))
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(work);
        work().and(
            other
                .join()
                .map_err(|_| anyhow!("the other thread panicked"))?,
        )
    })
}

fn barrier(f: &Fixture) -> Result<()> {
    const DELAY: Duration = Duration::from_millis(100);
    let start = Instant::now();
    f.job.barrier()?;
    if f.rank + 1 == f.size {
        std::thread::sleep(DELAY);
    }
    f.comm.barrier()?;
    ensure!(
        start.elapsed() >= DELAY,
        "the barrier ended before the last rank came"
    );
    Ok(())
}

fn completion(f: &Fixture) -> Result<()> {
    // The first operation of a kind connects, which waits for the peers.
    f.expect_everyone(&f.comm)?;
    let mut buffer = f.ones(1)?;
    let is_first = f.rank == 0 && f.size > 1;
    if !is_first {
        f.job.barrier()?;
    }
    f.comm.all_reduce_in_place(&mut buffer, Sum)?;
    let completion = f.comm.completion()?;
    if is_first {
        let is_early = completion.is_complete()?;
        f.job.barrier()?;
        ensure!(!is_early, "complete before the peers had started");
    }
    completion.wait_timeout(Duration::from_secs(60))?;
    completion.wait()?;
    ensure!(completion.is_complete()?, "not complete after the wait");
    f.expect(&buffer, &[f.total()])
}

fn group_of_collectives(f: &Fixture) -> Result<()> {
    let mut sums = (1..40).map(|len| f.ones(len)).collect::<Result<Vec<_>>>()?;
    let mut first = f.ones(3)?;
    f.comm.group(|group| {
        sums.iter_mut()
            .try_for_each(|sum| group.all_reduce_in_place(sum, Sum))?;
        group.broadcast_in_place(&mut first, 0)
    })?;
    sums.iter()
        .try_for_each(|sum| f.expect(sum, &vec![f.total(); sum.len()]))?;
    f.expect(&first, &[1; 3])
}

fn estimate(f: &Fixture) -> Result<()> {
    needs(22, 0)?;
    f.needs_two_ranks()?;
    let (src, mut dst) = (f.ones(LEN)?, f.zeros::<u32>(LEN)?);
    let time = f
        .comm
        .estimate(|group| group.all_reduce(&src, &mut dst, Sum))?;
    ensure!(!time.is_zero(), "the estimate is zero");
    let transfer = f.comm.estimate(|group| group.send(&src, f.next()));
    expect_error(transfer, "no estimate for send")?;
    f.expect_everyone(&f.comm)?;
    f.expect(&dst, &vec![0; LEN])
}

fn raw_handles(f: &Fixture) -> Result<()> {
    let owner = Communicator::connect(&f.job, &f.stream)?;
    let (foreign, mut ours) = (f.ones(8)?, f.ones(8)?);
    f.comm.synchronize()?;
    // SAFETY: the closure only copies the pointer. No rank fails here, so it stays valid while
    // `owner` exists, and `owner` is idle meanwhile.
    let borrowed = unsafe { Communicator::borrow_raw(owner.with_raw(|raw| raw)?, &f.stream) }?;
    let raw_stream = f.stream.context().new_stream()?;
    // SAFETY: `raw_stream` is in that context, and is dropped after the handles.
    let on_raw = unsafe { borrowed.with_raw_stream(raw_stream.cu_stream()) };
    // SAFETY: `foreign` holds 8 elements, and outlives the wait below.
    let mut raw = unsafe { RawBuffer::<u32>::new(foreign.device_ptr(&f.stream).0, 8) };
    let summed = on_raw.all_reduce_in_place(&mut raw, Sum);
    let summed = summed.and_then(|()| on_raw.all_reduce_in_place(&mut ours, Sum));
    let summed = summed.and_then(|()| on_raw.synchronize());
    drop((on_raw, borrowed));
    summed?;
    f.expect(&foreign, &[f.total(); 8])?;
    f.expect(&ours, &[f.total(); 8])?;
    // Dropping the borrowed handles has not freed it.
    f.expect_everyone(&owner)
}
