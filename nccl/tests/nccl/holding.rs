//! A failure holds the stream until the program has been told, on every rank that it can reach.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread;

use nccl::{Buckets, Communicator, Config, Shared, Sum};

use crate::{assert_error, connect, mesh, patient, pause};

const UNTOLD: &str = "no call has returned the error: rank";

#[test]
fn cudarcs_own_wait_never_ends_over_unfinished_data() {
    for (version, nonblocking) in [("2.32.7", false), ("2.18.3", false), ("2.18.3", true)] {
        let simulation = patient(3)
            .env("GPUCOMM_SIM_NCCL", version)
            .env("GPUCOMM_GRACE", "1");
        simulation
            .expect_failure(format!("{UNTOLD} 2 left early"))
            .run(|job| {
                let stream = job.device()?.new_stream()?;
                let comm = Communicator::connect_with(
                    job,
                    &stream,
                    &Config::new().nonblocking(nonblocking),
                )?;
                let mut values = stream.alloc_zeros::<f32>(8)?;
                comm.barrier()?;
                if job.rank() == 2 {
                    return Ok(job.barrier()?);
                }
                comm.all_reduce_in_place(&mut values, Sum)?;
                job.barrier()?;
                stream.clone_dtoh(&values)?;
                std::process::abort()
            });
    }
}

#[test]
fn an_error_releases_the_stream_and_an_idle_communicator_goes_on() {
    patient(4).run(|job| {
        let (world, mut values) = connect(job)?;
        let [tensor, data] = mesh(&world)?;
        for comm in [&tensor, &data, &world] {
            comm.all_reduce_in_place(&mut values, Sum)?;
        }
        // Only cudarc has seen this work finish.
        world.stream().synchronize()?;
        if job.rank() == 3 {
            pause(300);
            tensor.abort();
            data.abort();
        } else {
            let step = tensor.all_reduce_in_place(&mut values, Sum);
            let step = step.and_then(|()| data.all_reduce_in_place(&mut values, Sum));
            assert_eq!(
                step.and_then(|()| data.synchronize())
                    .unwrap_err()
                    .culprit(),
                Some(3)
            );
        }
        let mut ones = world.stream().clone_htod(&[1u32])?;
        world.all_reduce_in_place(&mut ones, Sum)?;
        world.synchronize()?;
        assert_eq!(world.stream().clone_dtoh(&ones)?, [4]);
        Ok(())
    });
}

/// Each rank passes on what the one before has sent, over a communicator for each pair.
#[test]
fn a_release_waits_for_the_far_end_of_a_chain() {
    const RANKS: usize = 5;
    patient(RANKS).run(|job| {
        let (world, mut values) = connect(job)?;
        let rank = job.rank();
        let pair = |color| anyhow::Ok(world.split(Some(color), 0, &Config::new())?.unwrap());
        let (even, odd) = (pair(rank / 2)?, pair(rank.div_ceil(2))?);
        let (inbound, outbound) = if rank % 2 == 1 {
            (&even, &odd)
        } else {
            (&odd, &even)
        };
        let mut pass_on = || {
            if rank > 0 {
                inbound.recv(&mut values, 0)?;
            }
            if rank + 1 < RANKS {
                outbound.send(&values, 1)
            } else {
                Ok(())
            }
        };
        pass_on()?;
        world.barrier()?;
        if rank > 0 {
            pass_on()?;
        }
        job.barrier()?;
        if rank == 0 {
            outbound.abort();
        } else if rank + 1 < RANKS {
            assert_error(inbound.synchronize(), &["rank 0 failed"]);
        } else {
            let event = world.stream().record_event(None)?;
            pause(1000);
            assert!(
                !event.is_complete(),
                "it was released before this rank was told"
            );
            assert_error(
                inbound.check(),
                &[
                    "rank 4 waits on `nccl[3,4]` for rank 3, which waits",
                    "for rank 0",
                ],
            );
        }
        Ok(world.stream().synchronize()?)
    });
}

#[test]
fn without_rank_0_a_release_still_comes_and_still_waits_for_all() {
    let simulation = patient(3).expect_failure("rank 1 is released");
    simulation.expect_failure("rank 2 is released").run(|job| {
        let (comm, mut values) = connect(job)?;
        let is_told = Path::new(&std::env::var("GPUCOMM_SIM_DIR")?).join("told");
        comm.barrier()?;
        if job.rank() > 0 {
            comm.all_reduce_in_place(&mut values, Sum)?;
        }
        job.barrier()?;
        match job.rank() {
            0 => std::process::abort(),
            1 => {}
            _ => {
                pause(700);
                std::fs::write(&is_told, "")?;
            }
        }
        assert_eq!(comm.synchronize().unwrap_err().culprit(), Some(0));
        comm.stream().synchronize()?;
        assert!(is_told.exists(), "it was released before rank 2 was told");
        println!("rank {} is released", job.rank());
        Ok(())
    });
}

#[test]
fn graphs_and_buckets_are_held_as_other_work_is() {
    for is_graph in [true, false] {
        patient(4).run(|job| {
            let (world, values) = connect(job)?;
            let ([tensor, data], mut values) = (mesh(&world)?, Shared::new(values));
            let mut graph =
                data.capture(|it| it.step(|it| it.all_reduce_in_place(&mut values, Sum)))?;
            let mut buckets = Buckets::new(&data, &[8], Sum)?;
            let mut step = || {
                tensor.all_reduce_in_place(&mut values, Sum)?;
                if is_graph {
                    graph.launch()
                } else {
                    buckets.all_reduce(&mut [&mut values])
                }
            };
            step()?;
            world.barrier()?;
            if job.rank() < 3 {
                step()?;
            }
            job.barrier()?;
            match job.rank() {
                3 => [&tensor, &data].into_iter().for_each(Communicator::abort),
                _ => assert_eq!(data.synchronize().unwrap_err().culprit(), Some(3)),
            }
            Ok(())
        });
    }
}

/// Loading their kernels waits for all the GPU's work.
#[test]
fn making_buckets_behind_held_work_returns_the_error() {
    patient(2).run(|job| {
        let stream = job.device()?.default_stream();
        let comm = Communicator::connect(job, &stream)?;
        let mut values = stream.alloc_zeros::<f32>(8)?;
        comm.barrier()?;
        if job.rank() == 1 {
            job.barrier()?;
            pause(500);
            comm.abort();
            return Ok(());
        }
        comm.all_reduce_in_place(&mut values, Sum)?;
        job.barrier()?;
        assert_error(Buckets::<f32>::new(&comm, &[8], Sum), &["rank 1 failed"]);
        Ok(())
    });
}

#[test]
fn a_thread_that_was_not_told_stays_held_although_another_was() {
    patient(2).run(|job| {
        let ((first, mut ours), (second, mut theirs)) = (connect(job)?, connect(job)?);
        first.barrier()?;
        second.barrier()?;
        let mut warm = second.stream().alloc_zeros::<f32>(8)?;
        if job.rank() == 1 {
            second.all_reduce_in_place(&mut warm, Sum)?;
            second.synchronize()?;
            job.barrier()?;
            first.abort();
            return Ok(job.barrier()?);
        }
        let has_data = AtomicBool::new(false);
        thread::scope(|scope| {
            // The next thread may get this one's memory, and must not be taken for it.
            let earlier = scope.spawn(|| second.all_reduce_in_place(&mut warm, Sum));
            earlier.join().unwrap()?;
            scope.spawn(|| {
                second.all_reduce_in_place(&mut theirs, Sum).unwrap();
                second.stream().synchronize().unwrap();
                has_data.store(true, SeqCst);
            });
            first.all_reduce_in_place(&mut ours, Sum)?;
            pause(300);
            job.barrier()?;
            assert_error(first.synchronize(), &["rank 1 failed"]);
            pause(500);
            assert!(
                !has_data.load(SeqCst),
                "the other thread got unfinished data"
            );
            assert_error(second.check(), &["rank 1 failed"]);
            Ok(job.barrier()?)
        })
    });
}

#[test]
fn a_thread_stays_held_while_its_process_exits() {
    for leaver in [0, 1] {
        patient(2).run(|job| {
            let (first, mut values) = connect(job)?;
            let second = first.split(Some(0), 0, &Config::new())?.unwrap();
            first.barrier()?;
            second.barrier()?;
            if job.rank() != leaver {
                first.all_reduce_in_place(&mut values, Sum)?;
                second.all_reduce_in_place(&mut values, Sum)?;
                job.barrier()?;
                assert_eq!(first.synchronize().unwrap_err().culprit(), Some(leaver));
                return Ok(first.stream().synchronize()?);
            }
            let (sender, news) = mpsc::channel();
            thread::spawn(move || {
                second.all_reduce_in_place(&mut values, Sum).unwrap();
                sender.send(()).unwrap();
                second.stream().synchronize().unwrap();
                sender.send(()).unwrap();
            });
            news.recv()?;
            job.barrier()?;
            // What an exit does, without the end that would hide the outcome.
            nccl::process::finish(0);
            assert_error(first.barrier(), &["left"]);
            pause(1500);
            assert!(news.try_recv().is_err(), "the thread got unfinished data");
            std::mem::forget(first);
            Ok(())
        });
    }
}

#[test]
fn work_is_released_after_a_death_although_rank_0_has_finished() {
    patient(3).expect_failure("released").run(|job| {
        let (world, mut values) = connect(job)?;
        let pair = world.split((job.rank() > 0).then_some(0), 0, &Config::new())?;
        pair.iter().try_for_each(Communicator::barrier)?;
        drop(world);
        job.barrier()?;
        let Some(pair) = pair else { return Ok(()) };
        if job.rank() == 2 {
            pause(1000);
            std::process::abort();
        }
        pair.all_reduce_in_place(&mut values, Sum)?;
        assert_error(pair.synchronize(), &["rank 2 was killed"]);
        pair.stream().synchronize()?;
        println!("released");
        Ok(())
    });
}

#[test]
fn a_call_on_another_communicator_tells_the_program_and_can_be_tried_again() {
    patient(2).run(|job| {
        let (world, mut values) = connect(job)?;
        let other = world.split(Some(0), 0, &Config::new())?.unwrap();
        other.barrier()?;
        if job.rank() == 0 {
            other.all_reduce_in_place(&mut values, Sum)?;
        }
        job.barrier()?;
        match job.rank() {
            0 => assert_error(
                std::iter::repeat_with(|| world.check())
                    .find(Result::is_err)
                    .unwrap(),
                &["rank 1"],
            ),
            _ => other.abort(),
        }
        Ok(world.barrier()?)
    });
}

#[test]
fn a_drop_does_not_tell_the_program() {
    for waits in [true, false] {
        patient(2)
            .env("GPUCOMM_GRACE", "4")
            .expect_failure(format!("{UNTOLD} 1 left early"))
            .run(|job| {
                let (comm, mut values) = connect(job)?;
                comm.barrier()?;
                if job.rank() == 1 {
                    return Ok(job.barrier()?);
                }
                comm.all_reduce_in_place(&mut values, Sum)?;
                job.barrier()?;
                drop(comm);
                if waits {
                    values.stream().synchronize()?;
                    std::process::abort();
                }
                Ok(())
            });
    }
}

#[test]
fn a_failure_after_all_work_has_finished_is_no_reason_to_fail_the_process() {
    patient(2).env("GPUCOMM_GRACE", "0.5").run(|job| {
        let (comm, mut values) = connect(job)?;
        comm.all_reduce_in_place(&mut values, Sum)?;
        assert_eq!(comm.stream().clone_dtoh(&values)?, [2.0; 8]);
        job.barrier()?;
        match job.rank() {
            0 => pause(1500),
            _ => comm.abort(),
        }
        Ok(())
    });
}

#[test]
fn a_failure_is_acted_on_while_the_program_holds_its_output() {
    patient(2)
        .env("GPUCOMM_GRACE", "1")
        .expect_failure(format!("{UNTOLD} 1 failed"))
        .run(|job| {
            let (comm, mut values) = connect(job)?;
            comm.barrier()?;
            if job.rank() == 1 {
                pause(300);
                comm.abort();
                return Ok(());
            }
            tracing_subscriber::fmt().init();
            let _output = (std::io::stdout().lock(), std::io::stderr().lock());
            comm.all_reduce_in_place(&mut values, Sum)?;
            comm.stream().synchronize()?;
            std::process::abort()
        });
}
