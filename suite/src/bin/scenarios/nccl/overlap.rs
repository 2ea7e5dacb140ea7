//! Handles that own their buffers, futures, and the per-thread stream.

use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::{Result, anyhow, ensure};
use cudarc::driver::{CudaContext, CudaSlice, sys};
use futures_lite::future::block_on;
use nccl::{Buckets, Communicator, Config, Shared, Sum, Work};

use super::Fixture;
use crate::harness::{Suite, expect_equal, expect_error, runs_on};

const LEN: usize = 1 << 12;

pub fn run(suite: &mut Suite, f: &Fixture) {
    let mut scenario = |name: &str, run: fn(&Fixture) -> Result<()>| {
        suite.scenario(format_args!("overlap/{name}"), || run(f));
    };
    scenario("no_kind_of_buffer_holds_its_stream", kinds_of_buffer);
    scenario("a_stream_a_thread_or_a_task_waits", ways_to_wait);
    scenario("a_handle_may_be_dropped_or_cancelled", dropped);
    scenario("a_refusal_gives_the_buffers_back", refused);
    scenario("a_frameworks_streams_and_events", foreign_streams);
    scenario("the_side_has_priority_and_leaves_tracking_off", side_stream);
    scenario("handles_on_the_per_thread_stream_may_move", per_thread);
    scenario("connecting_and_exchanges_can_be_awaited", futures);
}

fn sum<B: nccl::Lend>(comm: &Communicator, buffer: B) -> Result<Work<B>>
where
    for<'a> B::Lent<'a>: nccl::BufferMut<Element = u32>,
{
    let started = comm.overlap(buffer, |side, mut it| {
        side.all_reduce_in_place(&mut it, Sum)
    });
    Ok(started.map_err(nccl::Error::from)?)
}

/// The peers start only once rank 0 has seen its streams run on.
fn kinds_of_buffer(f: &Fixture) -> Result<()> {
    f.comm.warm_up()?;
    let other = f.stream.context().new_stream()?;
    let (shard, shared) = (Arc::new(f.ones(LEN)?), Shared::new(f.ones(LEN)?));
    let (full, foreign) = (
        f.zeros::<u32>(LEN * f.size)?,
        other.alloc_zeros::<u32>(LEN)?,
    );
    let (halved, mut copy) = (f.ones(LEN)?, f.zeros::<u32>(LEN)?);
    if f.rank > 0 {
        f.job.barrier()?;
    }
    let buffers = ((shard.clone(), full), (shared, foreign), halved);
    let work = f.comm.overlap(
        buffers,
        |side, ((shard, mut full), (shared, mut foreign), mut halved)| {
            side.all_gather(&shard, &mut full)?;
            side.all_reduce(&shared, &mut foreign, Sum)?;
            side.all_reduce_in_place(&mut halved.slice(LEN / 2..)?, Sum)
        },
    )?;
    f.stream.memcpy_dtod(&*shard, &mut copy)?;
    if f.rank == 0 {
        let (ran_on, is_early) = (runs_on(&f.stream)? && runs_on(&other)?, work.is_complete()?);
        f.job.barrier()?;
        ensure!(ran_on, "a stream was held");
        ensure!(
            !is_early || f.size == 1,
            "complete before the peers had started"
        );
    }
    let ((_, full), (_, foreign), halved) = work.join(&f.stream)?;
    let (mine, third) = (f.rank as u32 + 1, f.stream.context().new_stream()?);
    expect_equal(
        &third.clone_dtoh(&halved)?,
        &[[mine; LEN / 2], [f.total(); LEN / 2]].concat(),
    )?;
    expect_equal(&other.clone_dtoh(&foreign)?, &[f.total(); LEN])?;
    f.expect(
        &full,
        &Vec::from_iter((1..=f.size as u32).flat_map(|it| [it; LEN])),
    )
}

fn ways_to_wait(f: &Fixture) -> Result<()> {
    let works = (0..4).map(|_| sum(&f.comm, Shared::new(f.ones(LEN)?)));
    let [joined, waited, moved, awaited] = works.collect::<Result<Vec<_>>>()?.try_into().unwrap();
    let other = f.stream.context().new_stream()?;
    expect_equal(&other.clone_dtoh(&joined.join(&other)?)?, &[f.total(); LEN])?;
    let moved = thread::spawn(|| moved.wait()).join();
    let moved = moved.map_err(|_| anyhow!("the other thread panicked"))??;
    [waited.wait()?, moved, block_on(awaited.into_future())?]
        .iter()
        .try_for_each(|sums| expect_equal(&other.clone_dtoh(sums)?, &[f.total(); LEN]))
}

/// The memory is used again at once, which shows a free that came too early.
fn dropped(f: &Fixture) -> Result<()> {
    let mut reused = Vec::new();
    let mut kept = Shared::new(f.ones(LEN)?);
    if f.rank == 1 {
        thread::sleep(std::time::Duration::from_millis(30));
    }
    drop(sum(&f.comm, Shared::new(f.ones(LEN)?))?);
    reused.push(f.zeros::<u32>(LEN)?);
    let mut future = sum(&f.comm, Shared::new(f.ones(LEN)?))?.into_future();
    drop(block_on(futures_lite::future::poll_once(&mut future)));
    drop(future);
    reused.push(f.zeros::<u32>(LEN)?);
    // What the handle does not own is kept in the usual way.
    drop(
        f.comm
            .overlap((), |side, ()| side.all_reduce_in_place(&mut kept, Sum))?,
    );
    f.expect(&kept, &[f.total(); LEN])?;
    reused.iter().try_for_each(|it| f.expect(it, &[0; LEN]))
}

fn refused(f: &Fixture) -> Result<()> {
    let buffers = (f.ones(3)?, f.ones(4)?);
    let refusal = f.comm.overlap(buffers, |side, (src, mut dst)| {
        side.all_reduce(&src, &mut dst, Sum)
    });
    let (error, buffers) = refusal
        .err()
        .ok_or(anyhow!("it was accepted"))?
        .into_parts();
    expect_error(Err::<(), _>(error), "give it exactly 3")?;
    let (src, _) = buffers.ok_or(anyhow!("the buffers are lost"))?;
    f.expect(&sum(&f.comm, src)?.wait()?, &[f.total(); 3])?;
    let elsewhere = f.comm.overlap(f.ones(3)?, |_, mut it| {
        f.comm.all_reduce_in_place(&mut it, Sum)
    });
    expect_error(elsewhere, "lent to a side stream")?;
    expect_error(
        f.comm
            .overlap(f.ones(3)?, |_, mut it| Ok(it.slice(..4).map(drop)?)),
        "does not fit",
    )
}

/// No event of cudarc's orders a raw buffer, so only the waits under test do.
fn foreign_streams(f: &Fixture) -> Result<()> {
    use cudarc::driver::{DevicePtr, result};
    let context = f.stream.context();
    let [producer, consumer] = [context.new_stream()?, context.new_stream()?];
    let (values, copies) = (f.zeros::<u32>(LEN)?, f.zeros::<u32>(2 * LEN)?);
    let [at, to] = [&values, &copies].map(|it| it.device_ptr(&f.stream).0);
    f.comm.synchronize()?;
    // SAFETY: the buffers have these sizes, and outlive the waits below. So do the streams and events.
    unsafe {
        result::memset_d8_async(at, 1, 4 * LEN, producer.cu_stream())?;
        let work = f
            .comm
            .overlap(nccl::RawBuffer::<u32>::new(at, LEN), |side, mut it| {
                side.stream().wait(&producer.record_event(None)?)?;
                side.all_reduce_in_place(&mut it, Sum)
            })?;
        sys::cuStreamWaitEvent(consumer.cu_stream(), work.cu_event(), 0).result()?;
        result::memcpy_dtod_async(to, at, 4 * LEN, consumer.cu_stream())?;
        consumer.synchronize()?;
        f.comm.all_reduce_in_place(&mut work.wait()?, Sum)?;
        f.comm.completion()?.join(&consumer)?;
        result::memcpy_dtod_async(to + 4 * LEN as u64, at, 4 * LEN, consumer.cu_stream())?;
        consumer.synchronize()?;
    }
    let sums = [1, 2].map(|power| [0x0101_0101 * (f.size as u32).pow(power); LEN]);
    f.expect(&copies, &sums.concat())
}

/// A context as candle's default device has it.
fn on_per_thread_stream(f: &Fixture, config: &Config) -> Result<Communicator> {
    let stream = CudaContext::new(f.stream.context().ordinal())?.per_thread_stream();
    Ok(Communicator::connect_with(&f.job, &stream, config)?)
}

fn side_stream(f: &Fixture) -> Result<()> {
    for has_priority in [true, false] {
        let comm = on_per_thread_stream(f, &Config::new().high_priority(has_priority))?;
        let (stream, mut priority, mut highest) = (comm.stream(), 0, 0);
        let mut values = [stream.clone_htod(&[f.rank as u32 + 1; LEN])?];
        Buckets::new(&comm, &[LEN], Sum)?.all_reduce(&mut values)?;
        let [values] = values;
        let work = comm.overlap(values, |side, mut values| {
            // SAFETY: the stream is live, and the outputs are writable or not wanted.
            unsafe {
                sys::cuCtxGetStreamPriorityRange(std::ptr::null_mut(), &mut highest).result()?;
                sys::cuStreamGetPriority(side.stream().cu_stream(), &mut priority).result()?;
            }
            side.all_reduce_in_place(&mut values, Sum)
        })?;
        expect_equal(
            &stream.clone_dtoh(&work.join(stream)?)?,
            &[f.total() * f.size as u32; LEN],
        )?;
        expect_equal(&[priority], &[if has_priority { highest } else { 0 }])?;
        ensure!(
            !stream.context().is_managing_stream_synchronization(),
            "tracking is on"
        );
    }
    Ok(())
}

/// Runs `step` on a new thread, which ends while the caller goes on.
fn elsewhere<T: Send + 'static>(step: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (give, result) = mpsc::channel();
    thread::spawn(move || give.send(step()).is_ok());
    result.recv()?
}

fn per_thread(f: &Fixture) -> Result<()> {
    let comm = on_per_thread_stream(f, &Config::new())?;
    (0..10).try_for_each(|_| pass_between_threads(f, comm.clone()))
}

/// Each thread ends with its work in flight, and the next goes on from there.
fn pass_between_threads(f: &Fixture, comm: Communicator) -> Result<()> {
    type State = (Communicator, Buckets<u32>, CudaSlice<u32>);
    let buckets = Buckets::new(&comm, &[LEN, 1], Sum)?;
    let mut values = comm.stream().clone_htod(&[f.rank as u32 + 1; LEN])?;
    comm.all_reduce_in_place(&mut values, Sum)?;
    let steps: [fn(&mut State) -> nccl::Result<()>; 4] = [
        |(_, buckets, values)| buckets.pack(0, values),
        |(_, buckets, _)| buckets.finish(),
        |(_, buckets, values)| buckets.unpack(0, values),
        |(comm, _, values)| comm.all_reduce_in_place(values, Sum),
    ];
    let mut state = (comm.clone(), buckets, values);
    for step in steps {
        state = elsewhere(move || Ok(step(&mut state).map(|()| state)?))?;
    }
    let (moved, _buckets, values) = state;
    let work = elsewhere(move || sum(&moved, values))?;
    let mut values = work.join(comm.stream())?;
    comm.all_reduce_in_place(&mut values, Sum)?;
    let got = elsewhere(move || {
        comm.synchronize()?;
        Ok(comm.stream().clone_dtoh(&values)?)
    })?;
    expect_equal(&got, &[f.total() * (f.size as u32).pow(4); LEN])
}

fn futures(f: &Fixture) -> Result<()> {
    block_on(async {
        let connecting = Communicator::connect_async(&f.job, &f.stream, &Config::new());
        let (all, root) = (
            f.job.all_gather_async(&[f.rank as u8]),
            f.job.broadcast_async(0, &[7]),
        );
        // It takes place all the same.
        drop(f.job.barrier_async());
        expect_equal(&root.await?, &[7])?;
        expect_equal(&all.await?.concat(), &Vec::from_iter(0..f.size as u8))?;
        let started = Communicator::start(&f.job, &f.stream, &Config::new())?.await?;
        for comm in [connecting.await?, started] {
            let mut values = f.ones(LEN)?;
            comm.all_reduce_in_place(&mut values, Sum)?;
            comm.completion()?.await?;
            expect_equal(&f.stream.clone_dtoh(&values)?, &[f.total(); LEN])?;
        }
        Ok(f.job.barrier_async().await?)
    })
}
