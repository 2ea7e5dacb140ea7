//! Streams and threads wait for each other no more and no less than they must.

use std::thread;
use std::time::Duration;

use gpucomm_testing::Simulation;
use nvshmem::cudarc::driver::CudaContext;
use nvshmem::{Compare, SignalOp, World};

fn simulation(ranks: usize) -> Simulation {
    Simulation::new(ranks).env("GPUCOMM_TIMEOUT", "20")
}

#[test]
fn reading_a_value_does_not_wait_for_the_stream_that_read_the_last_one() {
    simulation(1).run(|job| {
        let (world, context) = (World::init(job)?, job.device()?);
        let (first, second) = (context.new_stream()?, context.new_stream()?);
        let (value, signal) = (world.alloc::<u8>(1)?, world.alloc::<u64>(1)?.signal(0)?);
        assert_eq!(value.get_value(0, 0, &first)?, 0);
        signal.wait_until(Compare::Ge, 1, &first)?;
        assert_eq!(value.get_value(0, 0, &second)?, 0);
        signal.update(SignalOp::Add(1), 0, &second)?;
        Ok(world.synchronize(&first)?)
    });
}

#[test]
fn an_allocation_lets_another_thread_send_the_signal_that_a_peer_waits_for() {
    simulation(2).run(|job| {
        let (world, stream) = (World::init(job)?, job.device()?.new_stream()?);
        let signal = world.alloc::<u64>(1)?.signal(0)?;
        let sender = if job.rank() == 0 {
            Some(thread::spawn(move || {
                thread::sleep(Duration::from_millis(300));
                signal.update(SignalOp::Add(1), 1, &stream)
            }))
        } else {
            signal.wait_until(Compare::Ge, 1, &stream)?;
            None
        };
        assert_eq!(world.alloc::<u8>(8)?.len(), 8);
        Ok(sender.map_or(Ok(()), |sender| sender.join().unwrap())?)
    });
}

#[test]
fn a_copy_on_a_stream_of_another_context_is_over_before_it_returns() {
    simulation(1)
        .env("GPUCOMM_SIM_DELAY_MS", "60000")
        .run(|job| {
            let (world, stream) = (World::init(job)?, job.device()?.new_stream()?);
            let mut buffer = world.alloc::<u8>(4)?;
            buffer.copy_from_host(&[7; 4], &stream)?;
            let foreign = CudaContext::new_non_primary(0, 0)?.new_stream()?;
            foreign.memset_zeros(&mut buffer)?;
            assert_eq!(buffer.to_vec(&stream)?, [0; 4]);
            Ok(())
        });
}

#[test]
fn a_value_for_a_remote_pe_does_not_wait_for_the_stream_that_sent_the_last_one() {
    simulation(2)
        .env("GPUCOMM_SIM_NVSHMEM_MODE", "remote")
        .run(|job| {
            let (world, context, peer) = (World::init(job)?, job.device()?, 1 - job.rank());
            let (first, second) = (context.new_stream()?, context.new_stream()?);
            let words = world.alloc::<u64>(2)?;
            words.put_value(0, 5, peer, &first)?;
            words.signal(1)?.wait_until(Compare::Eq, 7, &first)?;
            words.put_value(1, 7, peer, &second)?;
            world.quiet(&second)?;
            world.barrier_all(&first)?;
            assert_eq!(words.to_vec(&first)?, [5, 7]);
            Ok(())
        });
}

#[test]
fn a_collective_waits_for_the_teams_last_one_but_not_for_what_followed_that() {
    simulation(2).run(|job| {
        let (world, context) = (World::init(job)?, job.device()?);
        let (first, second) = (context.new_stream()?, context.new_stream()?);
        let signal = world.alloc::<u64>(1)?.signal(0)?;
        world.barrier_all(&first)?;
        signal.wait_until(Compare::Eq, 1, &first)?;
        world.barrier_all(&second)?;
        signal.update(SignalOp::Set(1), 1 - job.rank(), &second)?;
        Ok(world.synchronize(&first)?)
    });
}

#[test]
fn teams_with_the_same_members_are_called_in_any_order() {
    simulation(2).run(|job| {
        let (world, context) = (World::init(job)?, job.device()?);
        let copy = world.team().split_strided(0, 1, 2)?.unwrap();
        assert_eq!(copy.name(), "world[0,1]");
        let mut teams = [world.team(), copy, world.node_team()?];
        if job.rank() == 1 {
            teams.reverse();
        }
        let streams = [
            context.new_stream()?,
            context.new_stream()?,
            context.new_stream()?,
        ];
        teams
            .iter()
            .zip(&streams)
            .try_for_each(|(team, stream)| team.barrier(stream))?;
        Ok(streams
            .iter()
            .try_for_each(|stream| world.synchronize(stream))?)
    });
}

#[test]
fn a_buffer_outlives_a_copy_to_or_from_another_gpu() {
    for how in ["handle", "view", "into"] {
        simulation(1)
            .env("GPUCOMM_SIM_DELAY_MS", "60000")
            .run(|job| {
                let (world, stream) = (World::init(job)?, job.device()?.new_stream()?);
                let far = CudaContext::new(1)?.new_stream()?;
                let (mut buffer, mut out) = (world.alloc::<u8>(4)?, far.clone_htod(&[7u8; 4])?);
                buffer.copy_from_host(&[7; 4], &stream)?;
                match how {
                    "handle" => far.memcpy_dtod(&buffer, &mut out)?,
                    "view" => far.memcpy_dtod(&buffer.as_view()?, &mut out)?,
                    _ => stream.memcpy_dtod(&out, &mut buffer)?,
                }
                drop(buffer);
                world.reclaim()?;
                stream.synchronize()?;
                assert_eq!(far.clone_dtoh(&out)?, [7; 4]);
                Ok(())
            });
    }
}

/// Work runs only when something waits for it.
fn late(ranks: usize) -> Simulation {
    simulation(ranks).env("GPUCOMM_SIM_DELAY_MS", "60000")
}

#[test]
fn every_kind_of_read_sees_every_kind_of_write_on_another_stream() {
    late(2).run(|job| {
        let (world, context, pe) = (World::init(job)?, job.device()?, job.rank());
        let (writer, reader) = (context.new_stream()?, context.new_stream()?);
        let (mut x, source) = (world.alloc::<u32>(2)?, world.alloc::<u32>(2)?);
        let mut sums = world.alloc::<u32>(2)?;
        for (write, read) in (0..6).flat_map(|write| (0..6).map(move |read| (write, read))) {
            let value = 1 + 10 * write + read;
            source.copy_from_host(&[value; 2], &writer)?;
            job.barrier()?;
            match write {
                0 => writer.memcpy_dtod(&source, &mut x)?,
                1 => writer.memcpy_dtod(&source, &mut x.as_view_mut()?)?,
                2 => writer.memcpy_dtod(&source.slice(1..)?, &mut x.slice(1..)?)?,
                3 => source.get(&mut x.clone(), 1 - pe, &writer)?,
                4 => x.put_value(1, value, pe, &writer)?,
                _ => world.team().broadcast(&source, &mut x, 0, &writer)?,
            }
            let seen = match read {
                0 => reader.clone_dtoh(&x)?[1],
                1 => reader.clone_dtoh(&x.as_view()?)?[1],
                2 => reader.clone_dtoh(&x.slice(1..)?.as_view()?)?[0],
                3 => x.to_vec(&reader)?[1],
                4 => x.get_value(1, pe, &reader)?,
                _ => {
                    world.team().reduce(&x, &mut sums, nvshmem::Sum, &reader)?;
                    sums.to_vec(&writer)?[1] / 2
                }
            };
            assert_eq!(seen, value, "write {write}, read {read}");
            world.synchronize(&writer)?;
            job.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn a_write_waits_for_a_read_on_another_stream() {
    late(1).run(|job| {
        let (world, context) = (World::init(job)?, job.device()?);
        let (writer, reader) = (context.new_stream()?, context.new_stream()?);
        let (x, mut copy) = (world.alloc::<u32>(2)?, reader.alloc_zeros::<u32>(1)?);
        x.copy_from_host(&[1, 1], &writer)?;
        reader.memcpy_dtod(&x.slice(1..)?, &mut copy)?;
        x.copy_from_host(&[2, 2], &writer)?;
        assert_eq!(reader.clone_dtoh(&copy)?, [1]);
        Ok(())
    });
}

#[test]
fn other_parts_of_an_allocation_its_signals_and_other_readers_are_not_held_up() {
    simulation(1).run(|job| {
        let (world, context) = (World::init(job)?, job.device()?);
        let (held, free) = (context.new_stream()?, context.new_stream()?);
        let all = world.alloc::<u64>(1000)?;
        let (signal, source) = (all.signal(0)?, all.slice(1..2)?);
        source.copy_from_host(&[7], &free)?;
        signal.wait_until(Compare::Ge, 1, &held)?;
        all.slice(2..3)?.put(&source, 0, &held)?;
        // More parts than are kept, so that the one in flight must outlast a sweep.
        for index in 3..1000 {
            all.slice(index..=index)?.put(&source, 0, &free)?;
        }
        assert_eq!(signal.fetch(&free)?, 0);
        signal.update(SignalOp::Add(1), 0, &free)?;
        assert_eq!(all.to_vec(&free)?[1..], [7; 999]);
        Ok(())
    });
}
