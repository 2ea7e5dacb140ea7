//! Every way to make, change and end a communicator.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cudarc::driver::CudaContext;
use nccl::{Communicator, Config, CtaPolicy, Sum, Tuning, UniqueId, WindowOptions};

use super::{Fixture, needs};
use crate::harness::{Suite, expect_equal, expect_error, require};

pub fn run(suite: &mut Suite, f: &Fixture) {
    let mut scenario = |name: &str, run: fn(&Fixture) -> Result<()>| {
        suite.scenario(format_args!("communicator/{name}"), || run(f));
    };
    scenario("settings", settings);
    scenario("non_blocking", non_blocking);
    scenario("from_an_id", from_an_id);
    scenario("scalable_init", scalable_init);
    scenario("many_devices_in_one_process", many_devices);
    scenario("split", split);
    scenario("a_group_spans_two", spanning_group);
    scenario("shrink", shrink);
    scenario("grow", grow);
    scenario("revoke_then_split", revoke);
    scenario("suspend_and_resume", suspend);
    scenario("tuned_collectives", tuning);
    scenario("finalize_ends_all_handles", finalize);
    scenario("a_receive_outlasts_the_drop", outlasting_receive);
    scenario("abort_twice_from_another_thread", abort);
    scenario("a_timeout_names_who_is_behind", timeout);
    scenario("a_call_stuck_on_a_peer_is_interrupted", stuck_call);
    scenario(
        "a_stuck_call_of_a_split_is_interrupted",
        stuck_call_of_child,
    );
    scenario("uneven_counts_are_compared", uneven_counts);
}

fn connect(f: &Fixture, config: Config) -> Result<Communicator> {
    Ok(Communicator::connect_with(&f.job, &f.stream, &config)?)
}

/// A split of `comm` with the same ranks in the same order.
fn duplicate(comm: &Communicator) -> Result<Communicator> {
    let child = comm.split(Some(0), 0, &Config::new())?;
    child.context("a rank with a color got no communicator")
}

/// An id from rank `from`, sent as a framework would through its own control plane.
fn shared_id(
    f: &Fixture,
    from: usize,
    make: impl FnOnce() -> nccl::Result<UniqueId>,
) -> Result<UniqueId> {
    let id = (f.rank == from)
        .then(make)
        .transpose()?
        .map(|id| id.to_bytes());
    Ok(UniqueId::from_bytes(
        &f.job.broadcast(from, id.as_ref().map_or(&[], |id| id))?,
    )?)
}

fn settings(f: &Fixture) -> Result<()> {
    needs(28, 0)?;
    let config = Config::new()
        .name("scenario")
        .network("Socket")
        .cga_cluster_size(2)
        .min_ctas(1)
        .max_ctas(4)
        .split_share(true)
        .shrink_share(false)
        .traffic_class(0)
        .collnet(false)
        .cta_policy(CtaPolicy::Efficiency)
        .nvls_ctas(2)
        .channels_per_net_peer(1)
        .nvlink_centric_scheduling(false);
    f.expect_everyone(&connect(f, config)?)
}

fn non_blocking(f: &Fixture) -> Result<()> {
    needs(18, 0)?;
    let connecting = Communicator::start(&f.job, &f.stream, &Config::new().nonblocking(true))?;
    while !connecting.is_ready() {
        std::thread::sleep(Duration::from_millis(1));
    }
    let comm = connecting.wait()?;
    f.expect_everyone(&comm)?;
    let (src, mut dst) = (f.ones(f.size)?, f.zeros::<u32>(f.size)?);
    comm.all_to_all_uneven(&src, &vec![1; f.size], &mut dst, &vec![1; f.size])?;
    f.expect(&dst, &Vec::from_iter(1..=f.size as u32))?;
    f.expect_everyone(&duplicate(&comm)?)?;
    // NCCL reports these as done while they are not, and refuses the next call until they are.
    let rest = comm.split((f.rank > 0).then_some(0), 0, &Config::new())?;
    let size = rest.as_ref().map(Communicator::size);
    ensure!(
        size == (f.rank > 0).then_some(f.size - 1),
        "the split gave {size:?} ranks"
    );
    f.expect_everyone(&comm)?;
    if needs(27, 0).is_ok() {
        let mut buffer = comm.alloc::<u32>(1024)?;
        let window = comm.window(&mut buffer, WindowOptions::symmetric())?;
        f.expect_everyone(&comm)?;
        window.deregister()?;
    }
    Ok(comm.finalize()?)
}

fn from_an_id(f: &Fixture) -> Result<()> {
    let (ids, config) = ([shared_id(f, 0, UniqueId::new)?], Config::new());
    let from = |ids, rank| Communicator::from_ids(ids, rank, f.size, &f.stream, &config);
    expect_error(from(&ids, f.size), "there is no rank")?;
    expect_error(from(&[], f.rank), "there are 0 ids")?;
    let comm = from(&ids, f.rank)?;
    f.expect_everyone(&comm)?;
    if needs(18, 0).is_ok() {
        let reversed = comm
            .split(Some(0), f.size - f.rank, &config)?
            .context("no child")?;
        f.expect_members(&reversed, &Vec::from_iter((0..f.size).rev()))?;
    }
    Ok(())
}

fn scalable_init(f: &Fixture) -> Result<()> {
    needs(23, 0)?;
    f.needs_two_ranks()?;
    f.expect_everyone(&connect(f, Config::new().bootstrap_roots(2))?)
}

fn many_devices(_: &Fixture) -> Result<()> {
    let count = (CudaContext::device_count()? as usize).min(3);
    let streams = (0..count).map(|device| CudaContext::new(device)?.new_stream());
    let streams = streams.collect::<Result<Vec<_>, _>>()?;
    let comms = Communicator::for_devices(&streams)?;
    let values = streams
        .iter()
        .zip(1u32..)
        .map(|(stream, value)| stream.clone_htod(&[value]));
    let mut values = values.collect::<Result<Vec<_>, _>>()?;
    comms[0].group(|group| {
        let mut ranks = comms.iter().zip(&mut values);
        ranks.try_for_each(|(comm, value)| group.on(comm).all_reduce_in_place(value, Sum))
    })?;
    comms.iter().zip(&values).try_for_each(|(comm, value)| {
        comm.synchronize()?;
        expect_equal(
            &comm.stream().clone_dtoh(value)?,
            &[(1..=count as u32).sum()],
        )
    })
}

fn split(f: &Fixture) -> Result<()> {
    needs(18, 0)?;
    // Rank 1 stays out, and the others form the evens and the odds, each in reverse.
    let color = (f.rank != 1).then_some(f.rank % 2);
    let part = f.comm.split(color, f.size - f.rank, &Config::new())?;
    ensure!(
        part.is_some() == color.is_some(),
        "a part needs exactly a color"
    );
    let members = (0..f.size)
        .rev()
        .filter(|&rank| rank != 1 && rank % 2 == f.rank % 2);
    part.map_or(Ok(()), |part| {
        f.expect_members(&part, &Vec::from_iter(members))
    })
}

fn spanning_group(f: &Fixture) -> Result<()> {
    let other = connect(f, Config::new())?;
    let (mut sum, mut last) = (f.ones(9)?, f.ones(9)?);
    f.comm.group(|group| {
        group.all_reduce_in_place(&mut sum, Sum)?;
        group.on(&other).broadcast_in_place(&mut last, f.size - 1)
    })?;
    f.expect(&sum, &[f.total(); 9])?;
    f.expect(&last, &[f.size as u32; 9])
}

fn shrink(f: &Fixture) -> Result<()> {
    needs(27, 0)?;
    f.needs_two_ranks()?;
    let (parent, config) = (connect(f, Config::new())?, Config::new());
    expect_error(parent.shrink(&[f.size], &config), "there is no rank")?;
    expect_error(parent.shrink(&[], &config), "no rank is excluded")?;
    let rest = parent.shrink(&[0], &config)?;
    ensure!(
        rest.is_some() == (f.rank != 0),
        "only the excluded rank gets none"
    );
    rest.map_or(Ok(()), |rest| {
        f.expect_members(&rest, &Vec::from_iter(1..f.size))
    })?;
    Ok(f.job.barrier()?)
}

fn grow(f: &Fixture) -> Result<()> {
    needs(29, 2)?;
    f.needs_two_ranks()?;
    let config = Config::new();
    let small = f
        .comm
        .split((f.rank + 1 < f.size).then_some(0), 0, &config)?;
    let id = shared_id(f, 0, || {
        small.as_ref().expect("rank 0 is a member").growth_id()
    })?;
    let grown = match &small {
        Some(small) => small.grow(f.size, (f.rank == 0).then_some(&id), &config)?,
        None => Communicator::join(&id, f.rank, f.size, &f.stream, &config)?,
    };
    f.expect_everyone(&grown)
}

fn revoke(f: &Fixture) -> Result<()> {
    needs(28, 7)?;
    let comm = connect(f, Config::new())?;
    f.expect_everyone(&comm)?;
    f.job.barrier()?;
    comm.revoke()?;
    expect_error(comm.barrier(), "was revoked")?;
    f.expect_everyone(&duplicate(&comm)?)
}

fn suspend(f: &Fixture) -> Result<()> {
    needs(29, 7)?;
    let comm = connect(f, Config::new())?;
    expect_error(comm.resume(), "is not suspended")?;
    comm.suspend()?;
    let stats = comm.memory_stats()?;
    ensure!(
        stats.is_suspended && stats.persistent <= stats.total,
        "{stats:?}"
    );
    expect_error(comm.barrier(), "resume it first")?;
    comm.resume()?;
    ensure!(!comm.memory_stats()?.is_suspended, "still suspended");
    f.expect_everyone(&comm)
}

fn tuning(f: &Fixture) -> Result<()> {
    needs(31, 0)?;
    let comm = f
        .comm
        .with_tuning(&Tuning::new().min_ctas(1).max_ctas(2).profiler_tag(7))?;
    f.expect_everyone(&comm)?;
    let (size, total) = (f.size, f.total());
    let (src, mut all, mut one) = (f.ones(size)?, f.zeros::<u32>(size)?, f.zeros::<u32>(1)?);
    comm.reduce_scatter(&src, &mut one, Sum)?;
    f.expect(&one, &[total])?;
    comm.all_to_all(&src, &mut all)?;
    f.expect(&all, &Vec::from_iter(1..=size as u32))?;
    comm.reduce(&src, Some(&mut all), Sum, 0)?;
    comm.scatter(Some(&all), &mut one, 0)?;
    f.expect(&one, &[total])?;
    comm.gather(&src.slice(..1), Some(&mut all), size - 1)?;
    comm.broadcast_in_place(&mut all, size - 1)?;
    f.expect(&all, &Vec::from_iter(1..=size as u32))
}

fn finalize(f: &Fixture) -> Result<()> {
    let comm = connect(f, Config::new())?;
    let (other, mut sum) = (comm.clone(), f.ones(1 << 16)?);
    comm.all_reduce_in_place(&mut sum, Sum)?;
    comm.finalize()?;
    expect_error(other.barrier(), "was finalized")?;
    f.expect(&sum, &[f.total(); 1 << 16])
}

/// Runs `wait` on rank 0 alone, while the other ranks of a new communicator sit still.
fn alone(f: &Fixture, warm: bool, wait: impl FnOnce(&Communicator) -> Result<()>) -> Result<()> {
    f.needs_two_ranks()?;
    let comm = connect(f, Config::new())?;
    if warm {
        f.expect_everyone(&comm)?;
    }
    f.job.barrier()?;
    let waited = if f.rank == 0 { wait(&comm) } else { Ok(()) };
    f.job.barrier()?;
    waited?;
    // The news may arrive after the job's barrier, and a call before it would be a mismatch.
    let start = Instant::now();
    while comm.check().is_ok() {
        ensure!(start.elapsed().as_secs() < 5, "no news of the failure");
        std::thread::sleep(Duration::from_millis(1));
    }
    expect_error(comm.barrier(), "")
}

/// Makes `call` while another thread aborts the communicator, twice.
fn aborted_during(comm: &Communicator, call: impl FnOnce() -> nccl::Result<()>) -> Result<()> {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(100));
            comm.abort();
            comm.abort();
        });
        expect_error(call(), "aborted")
    })
}

/// The drop must return, or the barrier could not let the peer send.
fn outlasting_receive(f: &Fixture) -> Result<()> {
    f.needs_two_ranks()?;
    let comm = connect(f, Config::new())?;
    let (sent, mut received) = (f.ones(4)?, [f.zeros::<u32>(4)?, f.zeros(4)?]);
    if f.rank == 0 {
        // NCCL connects the two in the first call, which waits for the peer.
        received.iter_mut().try_for_each(|it| comm.recv(it, 1))?;
        drop(comm);
        f.job.barrier()?;
        return f.expect(&received[1], &[2; 4]);
    }
    let send = || (f.rank == 1).then(|| comm.send(&sent, 0)).transpose();
    send()?;
    f.job.barrier()?;
    send()?;
    Ok(comm.finalize()?)
}

fn abort(f: &Fixture) -> Result<()> {
    alone(f, true, |comm| {
        comm.all_reduce_in_place(&mut f.ones(1)?, Sum)?;
        aborted_during(comm, || comm.synchronize())
    })
}

fn timeout(f: &Fixture) -> Result<()> {
    alone(f, true, |comm| {
        comm.all_reduce_in_place(&mut f.ones(1)?, Sum)?;
        expect_error(
            comm.completion()?.wait_timeout(Duration::from_millis(200)),
            "rank 1",
        )
    })
}

/// The first transfer to a peer connects to it, and that blocks within the call.
fn stuck_call_of_child(f: &Fixture) -> Result<()> {
    needs(28, 7)?;
    f.needs_two_ranks()?;
    let child = duplicate(&f.comm)?;
    f.job.barrier()?;
    let waited = (f.rank == 0).then(|| aborted_receive(f, &child));
    f.job.barrier()?;
    waited.unwrap_or(Ok(()))
}

fn stuck_call(f: &Fixture) -> Result<()> {
    needs(28, 7)?;
    alone(f, false, |comm| aborted_receive(f, comm))
}

fn aborted_receive(f: &Fixture, comm: &Communicator) -> Result<()> {
    let mut buffer = f.ones(1)?;
    aborted_during(comm, || {
        comm.recv(&mut buffer, 1).and_then(|()| comm.synchronize())
    })
}

fn uneven_counts(f: &Fixture) -> Result<()> {
    f.needs_two_ranks()?;
    require(f.job.is_checked(), "comparing is switched off")?;
    let comm = connect(f, Config::new())?;
    // A rank that is still connecting would get the error there.
    f.job.barrier()?;
    let (send, mut recv) = (vec![1; f.size], vec![1; f.size]);
    recv[0] += usize::from(f.rank == 1);
    let (src, mut dst) = (f.ones(f.size)?, f.zeros::<u32>(recv.iter().sum())?);
    let refused = comm.all_to_all_uneven(&src, &send, &mut dst, &recv);
    expect_error(
        refused.and_then(|()| comm.barrier()),
        "rank 0 sends 1 elements to rank 1, which expects 2",
    )
}
