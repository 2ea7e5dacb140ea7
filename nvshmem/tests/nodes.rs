//! The routes that NVSHMEM takes with NVLink multicast and over a network.

use anyhow::{Context, ensure};
use gpucomm_testing::Simulation;
use nvshmem::{Compare, Error, Shared, SignalOp, Sum, Team, World, bf16};

fn in_mode(ranks: usize, mode: &str) -> Simulation {
    Simulation::new(ranks)
        .env("GPUCOMM_SIM_NVSHMEM_MODE", mode)
        .env("GPUCOMM_SIM_DELAY_MS", "0")
}

fn multicast(ranks: usize, release: &str) -> Simulation {
    in_mode(ranks, "multicast").env("GPUCOMM_SIM_NVSHMEM", release)
}

/// Sums `len` elements, which begin `from` and `to` elements into their buffers.
fn sum(world: &World, team: &Team, [from, to, len]: [usize; 3]) -> anyhow::Result<()> {
    let stream = world.context().new_stream()?;
    let src = world.alloc::<bf16>(from + len)?.slice(from..)?;
    let mut dst = world.alloc::<bf16>(to + len)?.slice(to..)?;
    let times = |n: usize| Vec::from_iter((0..len).map(|i| bf16::from_f32((i % 7 * n) as f32)));
    src.copy_from_host(&times(1), &stream)?;
    team.reduce(&src, &mut dst, Sum, &stream)?;
    ensure!(dst.to_vec(&stream)? == times(team.n_pes()), "{len} wrong");
    Ok(())
}

const LARGE: [usize; 3] = [0, 0, 1 << 17];

#[test]
fn eight_pes_sum_two_million_halves() {
    multicast(8, "3.4.5").run(|job| {
        let world = World::init(job)?;
        sum(&world, &world.team(), [0, 0, 2_000_000])
    });
}

fn sum_every_shape(simulation: Simulation) {
    simulation.run(|job| {
        let world = World::init(job)?;
        for len in [131_070, 131_072, 131_073, 131_166, 262_146, 300_048] {
            for (from, to) in [(0, 0), (1, 1), (0, 1)] {
                sum(&world, &world.team(), [from, to, len])?;
            }
        }
        Ok(())
    });
}

#[test]
fn large_sums_are_right_at_any_length_and_alignment() {
    sum_every_shape(multicast(3, "3.9.1"));
}

#[test]
fn large_sums_are_right_with_another_number_of_blocks() {
    sum_every_shape(multicast(2, "3.4.5").env("NVSHMEM_MAX_CTAS", "7"));
}

#[test]
fn a_world_with_many_blocks_has_room_for_their_duplicates() {
    let simulation = multicast(2, "3.7.0").env("NVSHMEM_MAX_CTAS", "64");
    simulation.run(|job| {
        let world = World::init(job)?;
        sum(&world, &world.team(), LARGE)
    });
}

#[test]
fn a_large_collect_may_come_before_a_large_sum() {
    multicast(4, "3.4.5").run(|job| {
        let (world, stream) = (World::init(job)?, job.device()?.new_stream()?);
        let (mine, mut all) = (world.alloc::<u8>(1 << 18)?, world.alloc::<u8>(1 << 20)?);
        mine.copy_from_host(&vec![job.rank() as u8; 1 << 18], &stream)?;
        world.team().collect(&mine, &mut all, &stream)?;
        let expected = Vec::from_iter((0..1 << 20).map(|index| (index >> 18) as u8));
        ensure!(all.to_vec(&stream)? == expected);
        sum(&world, &world.team(), LARGE)
    });
}

#[test]
fn teams_go_on_summing_when_their_duplicates_have_filled_the_table() {
    multicast(2, "3.4.5").run(|job| {
        let world = World::init(job)?;
        for _ in 0..6 {
            let team = world.team().split_strided(0, 1, 2)?.context("no team")?;
            sum(&world, &team, LARGE)?;
        }
        sum(&world, &world.team(), LARGE)
    });
}

#[test]
fn a_split_whose_duplicates_would_not_fit_is_refused() {
    multicast(2, "3.7.0").run(|job| {
        let (world, mut teams) = (World::init(job)?, Vec::new());
        let refusal = loop {
            match world.team().split_strided(0, 1, 2) {
                Ok(team) => teams.push(team.context("no team")?),
                Err(error) => break error,
            }
        };
        ensure!(
            matches!(
                refusal,
                Error::TooManyTeams {
                    limit: 3,
                    slots: 18,
                    ..
                }
            ),
            "got {refusal:?}"
        );
        teams.truncate(2);
        let team = world.team().split_strided(0, 1, 2)?.context("no team")?;
        sum(&world, &team, LARGE)
    });
}

#[test]
fn a_world_starts_on_hosts_that_take_the_ranks_in_turn() {
    in_mode(4, "cyclic").run(|job| {
        let world = World::init(job)?;
        let node = world.node_team()?;
        ensure!(node.members() == [job.rank() % 2, job.rank() % 2 + 2]);
        sum(&world, &node, [0, 0, 5])?;
        sum(&world, &world.team(), [0, 0, 5])?;
        let refusal = world.cross_node_team().err().context("it has the team")?;
        ensure!(refusal.to_string().contains("srun -m block"), "{refusal}");
        Ok(())
    });
}

#[test]
fn a_signal_never_passes_its_data_on_a_network() {
    in_mode(2, "remote").run(|job| {
        let (world, stream) = (World::init(job)?, job.device()?.new_stream()?);
        let (outbox, inbox) = (world.alloc::<u32>(4)?, world.alloc::<u32>(4)?);
        let signal = world.alloc::<u64>(1)?.signal(0)?;
        outbox.copy_from_host(&[7; 4], &stream)?;
        if job.rank() == 0 {
            inbox.put_signal_nbi(&outbox, &signal, SignalOp::Set(1), 1, &stream)?;
            stream.synchronize()?;
        } else {
            signal.wait_until(Compare::Eq, 1, &stream)?;
            ensure!(inbox.to_vec(&stream)? == [7; 4]);
        }
        Ok(job.barrier()?)
    });
}

#[test]
fn memory_from_a_pool_is_not_registered_for_a_network() {
    in_mode(2, "remote").run(|job| {
        let (world, stream) = (World::init(job)?, job.device()?.new_stream()?);
        let refusal = world.register(&Shared::new(stream.alloc_zeros::<u8>(64)?));
        let refusal = refusal.err().context("it was registered")?.to_string();
        ensure!(refusal.contains("gdrcopy::alloc"), "{refusal}");
        Ok(())
    });
}

#[test]
fn ibgda_as_the_transport_turns_ibgda_on() {
    let simulation = in_mode(2, "remote").env("NVSHMEM_REMOTE_TRANSPORT", "ibgda");
    simulation.run(|job| {
        let _world = World::init(job)?;
        ensure!(std::env::var("NVSHMEM_IB_ENABLE_IBGDA")? == "1");
        Ok(())
    });
}

#[test]
fn an_allocation_that_nvshmem_refuses_gives_its_size() {
    let simulation = Simulation::new(1).env("GPUCOMM_SIM_FAULT", "nvshmem_malloc#2=1");
    simulation.run(|job| {
        let refusal = World::init(job)?.alloc::<u8>(4096).err();
        ensure!(matches!(refusal, Some(Error::NoBlock { bytes: 4096, .. })));
        Ok(())
    });
}
