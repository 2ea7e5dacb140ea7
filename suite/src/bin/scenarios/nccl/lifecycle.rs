//! Every way to make, change and end a communicator.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cudarc::driver::CudaContext;
use nccl::{Communicator, Config, CtaPolicy, Job, Sum, Tuning, UniqueId};

use super::{Rig, needs};
use crate::harness::{Suite, expect_equal, expect_error, skip};

pub fn run(suite: &mut Suite, rig: &Rig) {
    let mut scenario = |name: &str, run: fn(&Rig) -> Result<()>| {
        suite.scenario(format_args!("communicator/{name}"), || run(rig));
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
    scenario("checked_mode_compares_uneven_counts", uneven_counts);
}

fn connect(rig: &Rig, config: Config) -> Result<Communicator> {
    Ok(Communicator::connect_with(&rig.job, &rig.stream, &config)?)
}

/// An id from rank `from`, sent as a framework would through its own control plane.
fn shared_id(
    rig: &Rig,
    from: usize,
    make: impl FnOnce() -> nccl::Result<UniqueId>,
) -> Result<UniqueId> {
    let id = (rig.rank == from)
        .then(make)
        .transpose()?
        .map(|id| id.to_bytes());
    Ok(UniqueId::from_bytes(
        &rig.job.broadcast(from, id.as_ref().map_or(&[], |id| id))?,
    )?)
}

fn settings(rig: &Rig) -> Result<()> {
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
    rig.expect_everyone(&connect(rig, config)?)
}

fn non_blocking(rig: &Rig) -> Result<()> {
    needs(18, 0)?;
    let connecting = Communicator::start(&rig.job, &rig.stream, &Config::new().nonblocking(true))?;
    while !connecting.is_ready() {
        std::thread::sleep(Duration::from_millis(1));
    }
    let comm = connecting.wait()?;
    rig.expect_everyone(&comm)?;
    let (src, mut dst) = (rig.ones(rig.size)?, rig.zeros::<u32>(rig.size)?);
    comm.all_to_all_uneven(&src, &vec![1; rig.size], &mut dst, &vec![1; rig.size])?;
    rig.expect(&dst, &Vec::from_iter(1..=rig.size as u32))?;
    rig.expect_everyone(
        &comm
            .split(Some(0), 0, &Config::new())?
            .context("no child")?,
    )?;
    Ok(comm.finalize()?)
}

fn from_an_id(rig: &Rig) -> Result<()> {
    let (ids, config) = ([shared_id(rig, 0, UniqueId::new)?], Config::new());
    let from = |ids, rank| Communicator::from_ids(ids, rank, rig.size, &rig.stream, &config);
    expect_error(from(&ids, rig.size), "there is no rank")?;
    expect_error(from(&[], rig.rank), "there are 0 ids")?;
    let comm = from(&ids, rig.rank)?;
    rig.expect_everyone(&comm)?;
    if needs(18, 0).is_ok() {
        let reversed = comm
            .split(Some(0), rig.size - rig.rank, &config)?
            .context("no child")?;
        rig.expect_members(&reversed, &Vec::from_iter((0..rig.size).rev()))?;
    }
    Ok(())
}

fn scalable_init(rig: &Rig) -> Result<()> {
    needs(23, 0)?;
    rig.needs_two_ranks()?;
    rig.expect_everyone(&connect(rig, Config::new().bootstrap_roots(2))?)
}

fn many_devices(_: &Rig) -> Result<()> {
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

fn split(rig: &Rig) -> Result<()> {
    needs(18, 0)?;
    // Rank 1 stays out, and the others form the evens and the odds, each in reverse.
    let color = (rig.rank != 1).then_some(rig.rank % 2);
    let part = rig.comm.split(color, rig.size - rig.rank, &Config::new())?;
    ensure!(
        part.is_some() == color.is_some(),
        "a part needs exactly a color"
    );
    let members = (0..rig.size)
        .rev()
        .filter(|&rank| rank != 1 && rank % 2 == rig.rank % 2);
    part.map_or(Ok(()), |part| {
        rig.expect_members(&part, &Vec::from_iter(members))
    })
}

fn spanning_group(rig: &Rig) -> Result<()> {
    let other = connect(rig, Config::new())?;
    let (mut sum, mut last) = (rig.ones(9)?, rig.ones(9)?);
    rig.comm.group(|group| {
        group.all_reduce_in_place(&mut sum, Sum)?;
        group.on(&other).broadcast_in_place(&mut last, rig.size - 1)
    })?;
    rig.expect(&sum, &[rig.total(); 9])?;
    rig.expect(&last, &[rig.size as u32; 9])
}

fn shrink(rig: &Rig) -> Result<()> {
    needs(27, 0)?;
    rig.needs_two_ranks()?;
    let (parent, config) = (connect(rig, Config::new())?, Config::new());
    expect_error(parent.shrink(&[rig.size], &config), "there is no rank")?;
    expect_error(parent.shrink(&[], &config), "no rank is excluded")?;
    let rest = parent.shrink(&[0], &config)?;
    ensure!(
        rest.is_some() == (rig.rank != 0),
        "only the excluded rank gets none"
    );
    rest.map_or(Ok(()), |rest| {
        rig.expect_members(&rest, &Vec::from_iter(1..rig.size))
    })?;
    Ok(rig.job.barrier()?)
}

fn grow(rig: &Rig) -> Result<()> {
    needs(29, 2)?;
    rig.needs_two_ranks()?;
    let config = Config::new();
    let small = rig
        .comm
        .split((rig.rank + 1 < rig.size).then_some(0), 0, &config)?;
    let id = shared_id(rig, 0, || {
        small.as_ref().expect("rank 0 is a member").growth_id()
    })?;
    let grown = match &small {
        Some(small) => small.grow(rig.size, (rig.rank == 0).then_some(&id), &config)?,
        None => Communicator::join(&id, rig.rank, rig.size, &rig.stream, &config)?,
    };
    rig.expect_everyone(&grown)
}

fn revoke(rig: &Rig) -> Result<()> {
    needs(28, 7)?;
    let comm = connect(rig, Config::new())?;
    rig.expect_everyone(&comm)?;
    rig.job.barrier()?;
    comm.revoke()?;
    expect_error(comm.barrier(), "was revoked")?;
    rig.expect_everyone(
        &comm
            .split(Some(0), 0, &Config::new())?
            .context("no child")?,
    )
}

fn suspend(rig: &Rig) -> Result<()> {
    needs(29, 7)?;
    let comm = connect(rig, Config::new())?;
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
    rig.expect_everyone(&comm)
}

fn tuning(rig: &Rig) -> Result<()> {
    needs(31, 0)?;
    let comm = rig
        .comm
        .with_tuning(&Tuning::new().min_ctas(1).max_ctas(2).profiler_tag(7))?;
    rig.expect_everyone(&comm)?;
    let (size, total) = (rig.size, rig.total());
    let (src, mut all, mut one) = (
        rig.ones(size)?,
        rig.zeros::<u32>(size)?,
        rig.zeros::<u32>(1)?,
    );
    comm.reduce_scatter(&src, &mut one, Sum)?;
    rig.expect(&one, &[total])?;
    comm.all_to_all(&src, &mut all)?;
    rig.expect(&all, &Vec::from_iter(1..=size as u32))?;
    comm.reduce(&src, Some(&mut all), Sum, 0)?;
    comm.scatter(Some(&all), &mut one, 0)?;
    rig.expect(&one, &[total])?;
    comm.gather(&src.slice(..1), Some(&mut all), size - 1)?;
    comm.broadcast_in_place(&mut all, size - 1)?;
    rig.expect(&all, &Vec::from_iter(1..=size as u32))
}

fn finalize(rig: &Rig) -> Result<()> {
    let comm = connect(rig, Config::new())?;
    let (other, mut sum) = (comm.clone(), rig.ones(1 << 16)?);
    comm.all_reduce_in_place(&mut sum, Sum)?;
    comm.finalize()?;
    expect_error(other.barrier(), "was finalized")?;
    rig.expect(&sum, &[rig.total(); 1 << 16])
}

/// Runs `wait` on rank 0 alone, while the other ranks of a new communicator sit still.
fn alone(rig: &Rig, warm: bool, wait: impl FnOnce(&Communicator) -> Result<()>) -> Result<()> {
    rig.needs_two_ranks()?;
    if rig.job.is_checked() {
        return skip("checked mode lets no rank start alone");
    }
    let comm = connect(rig, Config::new())?;
    if warm {
        rig.expect_everyone(&comm)?;
    }
    rig.job.barrier()?;
    let waited = if rig.rank == 0 { wait(&comm) } else { Ok(()) };
    rig.job.barrier()?;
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
fn outlasting_receive(rig: &Rig) -> Result<()> {
    rig.needs_two_ranks()?;
    let comm = connect(rig, Config::new())?;
    let (sent, mut received) = (rig.ones(4)?, [rig.zeros::<u32>(4)?, rig.zeros(4)?]);
    if rig.rank == 0 {
        // NCCL connects the two in the first call, which waits for the peer.
        received.iter_mut().try_for_each(|it| comm.recv(it, 1))?;
        drop(comm);
        rig.job.barrier()?;
        return rig.expect(&received[1], &[2; 4]);
    }
    let send = || (rig.rank == 1).then(|| comm.send(&sent, 0)).transpose();
    send()?;
    rig.job.barrier()?;
    send()?;
    Ok(comm.finalize()?)
}

fn abort(rig: &Rig) -> Result<()> {
    alone(rig, true, |comm| {
        comm.all_reduce_in_place(&mut rig.ones(1)?, Sum)?;
        aborted_during(comm, || comm.synchronize())
    })
}

fn timeout(rig: &Rig) -> Result<()> {
    alone(rig, true, |comm| {
        comm.all_reduce_in_place(&mut rig.ones(1)?, Sum)?;
        expect_error(
            comm.completion()?.wait_timeout(Duration::from_millis(200)),
            "rank 1",
        )
    })
}

/// The first transfer to a peer connects to it, and that blocks within the call.
fn stuck_call_of_child(rig: &Rig) -> Result<()> {
    needs(28, 7)?;
    rig.needs_two_ranks()?;
    let Some(child) = rig.comm.split(Some(0), 0, &Config::new())? else {
        anyhow::bail!("a rank with a color got no communicator");
    };
    let mut buffer = rig.ones(1)?;
    rig.job.barrier()?;
    let waited = match rig.rank {
        0 => aborted_during(&child, || {
            child
                .recv(&mut buffer, 1)
                .and_then(|()| child.synchronize())
        }),
        _ => Ok(()),
    };
    rig.job.barrier()?;
    waited
}

fn stuck_call(rig: &Rig) -> Result<()> {
    needs(28, 7)?;
    alone(rig, false, |comm| {
        let mut buffer = rig.ones(1)?;
        aborted_during(comm, || {
            comm.recv(&mut buffer, 1).and_then(|()| comm.synchronize())
        })
    })
}

fn uneven_counts(rig: &Rig) -> Result<()> {
    rig.needs_two_ranks()?;
    let job = Job::builder().checked(true).connect()?;
    let comm = Communicator::connect(&job, &rig.stream)?;
    let (send, mut recv) = (vec![1; rig.size], vec![1; rig.size]);
    recv[0] += usize::from(rig.rank == 1);
    let (src, mut dst) = (rig.ones(rig.size)?, rig.zeros::<u32>(recv.iter().sum())?);
    let refused = comm.all_to_all_uneven(&src, &send, &mut dst, &recv);
    expect_error(
        refused,
        "rank 0 sends 1 elements to rank 1, which expects 2",
    )
}
