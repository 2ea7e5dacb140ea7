//! A rank that drops its communicator while its peers are elsewhere.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::ensure;
use cudarc::driver::{CudaSlice, DevicePtr};
use nccl::{Communicator, Job, Shared, Signal, Sum, WindowOptions};

use crate::{assert_error, connect, patient, pause, put_error_aside};

/// Also makes the first transfer each way between two ranks, which blocks until both call it.
fn connect_pair(job: &Job) -> anyhow::Result<(Communicator, CudaSlice<f32>)> {
    let (comm, values) = connect(job)?;
    let (mut inbox, peer) = (values.try_clone()?, 1 - comm.rank());
    comm.group(|it| it.send(&values, peer).and(it.recv(&mut inbox, peer)))?;
    comm.synchronize()?;
    Ok((comm, values))
}

#[test]
fn a_wait_for_a_signal_ends_when_its_sender_leaves() {
    patient(2).run(|job| {
        let (comm, _) = connect(job)?;
        if job.rank() == 1 {
            comm.signal(Signal::peer(0))?;
            return Ok(job.barrier()?);
        }
        comm.wait_signal(Signal::peer(1), 1)?;
        comm.synchronize()?;
        comm.wait_signal(Signal::peer(1), 1)?;
        job.barrier()?;
        assert_error(comm.synchronize(), &["rank 1 left early", "signal"]);
        Ok(())
    });
}

#[test]
fn a_rank_with_an_unmatched_receive_gets_through_its_drops() {
    patient(2).expect_failure("rank 0 has heard").run(|job| {
        let (comm, mut values) = connect_pair(job)?;
        if job.rank() == 1 {
            let _memory = [comm.alloc::<u8>(8)?, comm.alloc::<u8>(8)?];
            comm.recv(&mut values, 0)?;
            anyhow::bail!("no data");
        }
        assert_error(job.barrier(), &["rank 1 left early"]);
        println!("rank 0 has heard");
        Ok(())
    });
}

#[test]
fn a_destroy_that_waits_for_the_peers_does_not_hold_up_an_error() {
    patient(2)
        .env("GPUCOMM_SIM_FAULT", "ncclCommDestroy@1=hang")
        .expect_failure("rank 0 has heard")
        .run(|job| {
            let _connected = connect(job)?;
            ensure!(job.rank() == 0, "no data");
            assert_error(job.barrier(), &["rank 1 left early"]);
            println!("rank 0 has heard");
            Ok(())
        });
}

#[test]
fn a_send_that_outlasts_the_drop_arrives_before_its_process_ends() {
    patient(2).run(|job| {
        let (comm, mut values) = connect_pair(job)?;
        if job.rank() == 1 {
            comm.send(&comm.stream().clone_htod(&[7.0f32; 8])?, 0)?;
            drop(comm);
            return Ok(job.barrier()?);
        }
        job.barrier()?;
        pause(500);
        comm.recv(&mut values, 1)?;
        comm.synchronize()?;
        assert_eq!(comm.stream().clone_dtoh(&values)?, [7.0; 8]);
        Ok(())
    });
}

#[test]
fn memory_whose_free_was_put_off_makes_room_for_the_next_allocation() {
    const MOST: usize = 20 << 20;
    patient(2).env("GPUCOMM_SIM_MEMORY_MB", "32").run(|job| {
        let (comm, mut values) = connect_pair(job)?;
        if job.rank() == 0 {
            job.barrier()?;
            return Ok(comm.send(&values, 1)?);
        }
        let memory = comm.alloc::<u8>(MOST)?;
        comm.recv(&mut values, 0)?;
        drop(memory);
        assert_error(comm.alloc::<u8>(MOST), &["free bytes"]);
        job.barrier()?;
        comm.synchronize()?;
        Ok(comm.alloc::<u8>(MOST).map(drop)?)
    });
}

#[test]
fn an_owner_that_panics_when_it_is_freed_frees_no_memory_in_use() {
    struct Panics;
    impl Drop for Panics {
        fn drop(&mut self) {
            panic!("a bug in an allocator");
        }
    }
    patient(2).run(|job| {
        let (comm, mut values) = connect_pair(job)?;
        if job.rank() == 0 {
            for _ in 0..2 {
                job.barrier()?;
                comm.send(&values, 1)?;
            }
            return Ok(comm.synchronize()?);
        }
        let (stream, witness) = (comm.stream(), Arc::new(()));
        let memory = stream.alloc_zeros::<u8>(8)?;
        let address = memory.device_ptr(stream).0;
        // SAFETY: `memory` holds the 8 bytes at that address, and outlives both.
        let (faulty, in_use) = unsafe {
            (
                Shared::<u8>::from_raw(stream, address, 8, Panics),
                Shared::<u8>::from_raw(stream, address, 8, witness.clone()),
            )
        };
        comm.recv(&mut values, 0)?;
        drop(faulty);
        job.barrier()?;
        comm.synchronize()?;

        comm.recv(&mut values, 0)?;
        assert!(catch_unwind(AssertUnwindSafe(|| drop(in_use))).is_err());
        assert_eq!(Arc::strong_count(&witness), 2, "it was freed");
        job.barrier()?;
        Ok(comm.synchronize()?)
    });
}

#[test]
fn a_send_arrives_although_cudarc_has_put_an_error_aside_before_the_drop() {
    patient(2).run(|job| {
        let (comm, mut values) = connect(job)?;
        if job.rank() == 1 {
            comm.send(&comm.stream().clone_htod(&[7.0f32; 8])?, 0)?;
            put_error_aside(comm.stream().context());
            return Ok(());
        }
        pause(300);
        comm.recv(&mut values, 1)?;
        comm.synchronize()?;
        assert_eq!(comm.stream().clone_dtoh(&values)?, [7.0; 8]);
        Ok(())
    });
}

#[test]
fn a_put_into_the_window_of_a_rank_that_has_closed_is_an_error() {
    patient(2).run(|job| {
        let (comm, _) = connect(job)?;
        let mut memory = comm.alloc::<u32>(1024)?;
        let window = comm.window(&mut memory, WindowOptions::symmetric())?;
        if job.rank() == 1 {
            drop(window);
            comm.finalize()?;
            return Ok(job.barrier()?);
        }
        job.barrier()?;
        assert_error(
            window.put(&memory, 0, Signal::peer(1)),
            &["rank 1 left early"],
        );
        Ok(())
    });
}

#[test]
fn a_capture_that_connects_ends_when_a_peer_leaves() {
    patient(2).run(|job| {
        let (comm, values) = connect(job)?;
        let mut values = Shared::new(values);
        if job.rank() == 0 {
            let graph = comm.capture(|it| it.step(|it| it.all_reduce_in_place(&mut values, Sum)));
            assert_error(graph, &["rank 1 left early"]);
        }
        Ok(())
    });
}
