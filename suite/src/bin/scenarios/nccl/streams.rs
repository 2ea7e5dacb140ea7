//! Other streams, other threads, waiting, and the doors for raw handles.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use cudarc::driver::{CudaStream, DevicePtr};
use nccl::{Communicator, RawBuffer, Shared, Sum};

use super::{Rig, needs};
use crate::harness::{Suite, expect_equal, expect_error};

const LEN: usize = 1 << 16;

pub fn run(suite: &mut Suite, rig: &Rig) {
    let context = rig.stream.context();
    suite.scenario("dropped_in_flight/owned_by_a_created_stream", || {
        dropped_in_flight(rig, &context.new_stream()?)
    });
    suite.scenario("dropped_in_flight/owned_by_the_default_stream", || {
        dropped_in_flight(rig, &context.default_stream())
    });
    suite.scenario("dropped_in_flight/owned_by_the_per_thread_stream", || {
        dropped_in_flight(rig, &context.per_thread_stream())
    });
    let mut scenario = |name: &str, run: fn(&Rig) -> Result<()>| suite.scenario(name, || run(rig));
    scenario("a_stream_for_each_call", stream_for_each_call);
    scenario("one_communicator_from_two_threads", two_threads);
    scenario("a_barrier_waits_for_the_last_rank", barrier);
    scenario("a_completion_can_be_polled_and_waited_on", completion);
    scenario("a_group_of_collectives", group_of_collectives);
    scenario("an_estimate_moves_nothing", estimate);
    scenario("raw_communicator_stream_and_pointer", raw_doors);
}

/// Drops source and destination while their operations wait for a late peer, and has their owner
/// reuse the memory. A second reader replaces cudarc's read event in between.
fn dropped_in_flight(rig: &Rig, owner: &Arc<CudaStream>) -> Result<()> {
    let mine = vec![rig.rank as u32 + 1; LEN];
    let (src, mut dst) = (owner.clone_htod(&mine)?, rig.zeros::<u32>(LEN)?);
    let shared = Shared::new(owner.clone_htod(&mine)?);
    let mut discarded = owner.alloc_zeros::<u32>(LEN)?;
    let mut from_shared = rig.zeros::<u32>(LEN)?;
    owner.synchronize()?;
    if rig.rank == 1 {
        std::thread::sleep(Duration::from_millis(30));
    }
    rig.comm.all_reduce_in_place(&mut discarded, Sum)?;
    drop(discarded);
    let mut reused = vec![owner.alloc_zeros::<u32>(LEN)?];
    rig.comm.all_reduce(&src, &mut dst, Sum)?;
    drop(src.device_ptr(owner));
    drop(src);
    reused.push(owner.alloc_zeros::<u32>(LEN)?);
    rig.comm.all_reduce(&shared, &mut from_shared, Sum)?;
    drop(shared);
    reused.push(owner.alloc_zeros::<u32>(LEN)?);
    owner.synchronize()?;

    rig.expect(&dst, &vec![rig.total(); LEN])?;
    rig.expect(&from_shared, &vec![rig.total(); LEN])?;
    reused
        .iter()
        .try_for_each(|buffer| expect_equal(&owner.clone_dtoh(buffer)?, &vec![0; LEN]))
}

fn stream_for_each_call(rig: &Rig) -> Result<()> {
    let context = rig.stream.context();
    let mut buffer = rig.ones(LEN)?;
    for stream in [
        context.new_stream()?,
        context.default_stream(),
        context.new_stream()?,
    ] {
        rig.comm
            .with_stream(&stream)?
            .all_reduce_in_place(&mut buffer, Sum)?;
    }
    rig.comm.all_reduce_in_place(&mut buffer, nccl::Max)?;
    rig.expect(&buffer, &vec![rig.total() * (rig.size as u32).pow(2); LEN])
}

/// Both threads issue the same operation on the same values, so their order does not matter.
fn two_threads(rig: &Rig) -> Result<()> {
    let work = || {
        let mut buffers = (0..20).map(|_| rig.ones(64)).collect::<Result<Vec<_>>>()?;
        buffers
            .iter_mut()
            .try_for_each(|buffer| rig.comm.all_reduce_in_place(buffer, Sum))?;
        buffers
            .iter()
            .try_for_each(|buffer| rig.expect(buffer, &[rig.total(); 64]))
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

fn barrier(rig: &Rig) -> Result<()> {
    const DELAY: Duration = Duration::from_millis(100);
    let start = Instant::now();
    rig.job.barrier()?;
    if rig.rank + 1 == rig.size {
        std::thread::sleep(DELAY);
    }
    rig.comm.barrier()?;
    ensure!(
        start.elapsed() >= DELAY,
        "the barrier ended before the last rank came"
    );
    Ok(())
}

fn completion(rig: &Rig) -> Result<()> {
    // The first operation of a kind connects, which waits for the peers.
    rig.expect_everyone(&rig.comm)?;
    let mut buffer = rig.ones(1)?;
    // Rank 0 starts alone, which checked mode would not let it do.
    let is_first = rig.rank == 0 && rig.size > 1 && !rig.job.is_checked();
    if !is_first {
        rig.job.barrier()?;
    }
    rig.comm.all_reduce_in_place(&mut buffer, Sum)?;
    let completion = rig.comm.completion()?;
    if is_first {
        let is_early = completion.is_complete()?;
        rig.job.barrier()?;
        ensure!(!is_early, "complete before the peers had started");
    }
    completion.wait_timeout(Duration::from_secs(60))?;
    completion.wait()?;
    ensure!(completion.is_complete()?, "not complete after the wait");
    rig.expect(&buffer, &[rig.total()])
}

fn group_of_collectives(rig: &Rig) -> Result<()> {
    let mut sums = (1..40)
        .map(|len| rig.ones(len))
        .collect::<Result<Vec<_>>>()?;
    let mut first = rig.ones(3)?;
    rig.comm.group(|group| {
        sums.iter_mut()
            .try_for_each(|sum| group.all_reduce_in_place(sum, Sum))?;
        group.broadcast_in_place(&mut first, 0)
    })?;
    sums.iter()
        .try_for_each(|sum| rig.expect(sum, &vec![rig.total(); sum.len()]))?;
    rig.expect(&first, &[1; 3])
}

fn estimate(rig: &Rig) -> Result<()> {
    needs(22, 0)?;
    rig.needs_two_ranks()?;
    let (src, mut dst) = (rig.ones(LEN)?, rig.zeros::<u32>(LEN)?);
    let time = rig
        .comm
        .estimate(|group| group.all_reduce(&src, &mut dst, Sum))?;
    ensure!(!time.is_zero(), "the estimate is zero");
    let transfer = rig.comm.estimate(|group| group.send(&src, rig.next()));
    expect_error(transfer, "no estimate for send")?;
    rig.expect_everyone(&rig.comm)?;
    rig.expect(&dst, &vec![0; LEN])
}

fn raw_doors(rig: &Rig) -> Result<()> {
    let owner = Communicator::connect(&rig.job, &rig.stream)?;
    let (foreign, mut ours) = (rig.ones(8)?, rig.ones(8)?);
    rig.comm.synchronize()?;
    // SAFETY: the closure only copies the pointer. No rank fails here, so it stays valid while
    // `owner` exists, and `owner` is idle meanwhile.
    let borrowed = unsafe { Communicator::borrow_raw(owner.with_raw(|raw| raw)?, &rig.stream) }?;
    let lent = rig.stream.context().new_stream()?;
    // SAFETY: `lent` is in that context, and is dropped after the handles.
    let on_lent = unsafe { borrowed.with_raw_stream(lent.cu_stream()) };
    // SAFETY: `foreign` holds 8 elements, and outlives the wait below.
    let mut raw = unsafe { RawBuffer::<u32>::new(foreign.device_ptr(&rig.stream).0, 8) };
    let summed = on_lent.all_reduce_in_place(&mut raw, Sum);
    let summed = summed.and_then(|()| on_lent.all_reduce_in_place(&mut ours, Sum));
    let summed = summed.and_then(|()| on_lent.synchronize());
    drop((on_lent, borrowed));
    summed?;
    rig.expect(&foreign, &[rig.total(); 8])?;
    rig.expect(&ours, &[rig.total(); 8])?;
    // Dropping the borrowed handles has not freed it.
    rig.expect_everyone(&owner)
}
