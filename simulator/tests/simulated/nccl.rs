//! NCCL.

use std::sync::Arc;
use std::time::Duration;
use std::{ptr, thread};

use anyhow::Result;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, sys};
use gpucomm_testing::{Job, Simulation};
use nccl_sys::{
    Library, ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};

use crate::{c, capture, frozen};

const OK: ncclResult_t = ncclResult_t::ncclSuccess;
const IN_PROGRESS: ncclResult_t = ncclResult_t::ncclInProgress;
const INVALID_ARGUMENT: ncclResult_t = ncclResult_t::ncclInvalidArgument;
const INVALID_USAGE: ncclResult_t = ncclResult_t::ncclInvalidUsage;
const INT: ncclDataType_t = ncclDataType_t::ncclInt32;

/// A communicator, and four elements that hold the rank plus 1.
struct Rank {
    nccl: &'static Library,
    comm: ncclComm_t,
    stream: Arc<CudaStream>,
    data: CudaSlice<i32>,
}

impl Rank {
    fn connect(job: &Job, blocking: bool) -> Result<Self> {
        let nccl = nccl_sys::load()?;
        let [stream, _] = capture::untracked_streams(job)?;
        let mut id = ncclUniqueId { internal: [0; 128] };
        assert_eq!(c!(nccl.ncclGetUniqueId()?(&mut id)), OK);
        let shared = job.broadcast(0, &id.internal.map(|byte| byte as u8))?;
        id.internal = std::array::from_fn(|i| shared[i] as _);
        let mut config = ncclConfig_t::new(nccl.version());
        config.blocking = blocking.into();
        let (mut comm, rank) = (ptr::null_mut(), job.rank() as i32);
        let init = nccl.ncclCommInitRankConfig()?;
        let status = c!(init(&mut comm, job.size() as i32, id, rank, &mut config));
        anyhow::ensure!(
            status == if blocking { OK } else { IN_PROGRESS },
            "init gave {status:?}"
        );
        let data = stream.clone_htod(&[rank + 1; 4])?;
        let this = Self {
            nccl,
            comm,
            stream,
            data,
        };
        this.await_launch()?;
        Ok(this)
    }

    /// Also makes the first collective, which leaves the data as it is.
    fn connect_warm(job: &Job, blocking: bool) -> Result<Self> {
        let mut this = Self::connect(job, blocking)?;
        this.sum()?;
        this.await_launch()?;
        let values = [job.rank() as i32 + 1; 4];
        this.stream.memcpy_htod(&values, &mut this.data)?;
        this.stream.synchronize()?;
        Ok(this)
    }

    fn await_launch(&self) -> Result<()> {
        while self.state()? == IN_PROGRESS {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// Sends the data to `peer`, or receives it from there.
    fn transfer(&self, sends: bool, peer: i32) -> Result<ncclResult_t> {
        let (nccl, stream) = (self.nccl, self.stream.cu_stream().cast());
        Ok(match sends {
            true => c!(nccl.ncclSend()?(
                self.at(0),
                4,
                INT,
                peer,
                self.comm,
                stream
            )),
            false => c!(nccl.ncclRecv()?(
                self.at(0),
                4,
                INT,
                peer,
                self.comm,
                stream
            )),
        })
    }

    /// Starts to revoke on another thread, after `millis`.
    fn revoke(&self, millis: u64) -> Result<thread::JoinHandle<()>> {
        let (revoke, comm) = (self.nccl.ncclCommRevoke()?, self.comm as usize);
        Ok(thread::spawn(move || {
            thread::sleep(Duration::from_millis(millis));
            assert_eq!(c!(revoke(comm as _, 0)), OK)
        }))
    }

    fn state(&self) -> Result<ncclResult_t> {
        let mut state = OK;
        assert_eq!(
            c!(self.nccl.ncclCommGetAsyncError()?(self.comm, &mut state)),
            OK
        );
        Ok(state)
    }

    fn at(&self, index: u64) -> *mut std::ffi::c_void {
        (self.data.device_ptr(&self.stream).0 + 4 * index) as _
    }

    fn sum_into(&self, index: u64, count: usize, element: ncclDataType_t) -> Result<ncclResult_t> {
        let (call, stream) = (self.nccl.ncclAllReduce()?, self.stream.cu_stream().cast());
        Ok(c!(call(
            self.at(0),
            self.at(index),
            count,
            element,
            ncclRedOp_t::ncclSum,
            self.comm,
            stream
        )))
    }

    fn sum(&self) -> Result<ncclResult_t> {
        self.sum_into(0, 4, INT)
    }

    fn first(&self) -> Result<i32> {
        Ok(self.stream.clone_dtoh(&self.data)?[0])
    }

    fn stays_busy(&self) -> bool {
        (0..20).all(|_| {
            thread::sleep(Duration::from_millis(1));
            c!(sys::cuStreamQuery(self.stream.cu_stream()))
                .result()
                .is_err()
        })
    }

    /// Starts to abort on another thread.
    fn abort(&self) -> Result<thread::JoinHandle<()>> {
        let (abort, comm) = (self.nccl.ncclCommAbort()?, self.comm as usize);
        Ok(thread::spawn(move || assert_eq!(c!(abort(comm as _)), OK)))
    }
}

#[test]
fn a_group_launches_at_its_end_and_not_at_all_after_an_error() {
    frozen(2).run(|job| {
        let rank = Rank::connect(job, true)?;
        let (start, end) = (rank.nccl.ncclGroupStart()?, rank.nccl.ncclGroupEnd()?);
        assert_eq!([c!(start()), rank.sum()?], [OK; 2]);
        assert_eq!(rank.first()?, job.rank() as i32 + 1);
        assert_eq!((c!(end()), rank.first()?), (OK, 3));

        assert_eq!([c!(start()), rank.sum()?], [OK; 2]);
        assert_eq!(
            [rank.sum_into(0, 5, INT)?, c!(end())],
            [INVALID_ARGUMENT; 2]
        );
        assert_eq!(rank.first()?, 3);
        Ok(())
    });
}

#[test]
fn in_progress_means_not_launched_yet() {
    frozen(2).run(|job| {
        let rank = Rank::connect_warm(job, false)?;
        assert_eq!([rank.sum()?, rank.state()?], [IN_PROGRESS; 2]);
        assert_eq!(rank.first()?, job.rank() as i32 + 1);
        assert_eq!(rank.sum()?, INVALID_ARGUMENT);
        assert_eq!((rank.state()?, rank.first()?), (OK, 3));
        Ok(())
    });
}

#[test]
fn short_and_partly_overlapping_buffers_are_refused() {
    frozen(1)
        .expect_output("out of bounds")
        .expect_output("overlap")
        .run(|job| {
            let rank = Rank::connect(job, true)?;
            assert_eq!(rank.sum_into(2, 2, INT)?, OK);
            assert_eq!(
                [rank.sum_into(3, 2, INT)?, rank.sum_into(1, 2, INT)?],
                [INVALID_ARGUMENT; 2]
            );
            Ok(())
        });
}

#[test]
fn a_mismatch_fails_every_rank_and_names_both_calls() {
    for (count, element, text) in [(3, INT, "3 I32"), (4, ncclDataType_t::ncclFloat32, "4 F32")] {
        let message = format!(
            "rank 0 called ncclAllReduce of 4 I32 with sum, rank 2 called ncclAllReduce of {text}"
        );
        frozen(3).expect_output(message).run(|job| {
            let rank = Rank::connect(job, true)?;
            let status = if job.rank() == 2 {
                rank.sum_into(0, count, element)?
            } else {
                rank.sum()?
            };
            assert_eq!(status, OK);
            assert!(rank.stream.synchronize().is_err());
            assert_eq!(rank.state()?, INVALID_USAGE);
            Ok(())
        });
    }
}

#[test]
fn an_operation_waits_for_an_absent_peer_until_it_is_aborted() {
    frozen(2).run(|job| {
        let rank = Rank::connect_warm(job, true)?;
        if job.rank() == 0 {
            assert_eq!(rank.sum()?, OK);
            assert!(rank.stays_busy());
            let aborting = rank.abort()?;
            rank.stream.synchronize()?;
            aborting.join().unwrap();
            assert_eq!(rank.sum()?, INVALID_ARGUMENT);
        }
        Ok(())
    });
}

#[test]
fn a_first_call_blocks_the_host_until_the_peer_makes_it_or_a_revoke_comes() {
    for is_transfer in [false, true] {
        frozen(2).run(|job| {
            let (met, unmet) = (Rank::connect(job, true)?, Rank::connect(job, true)?);
            let call = |rank: &Rank| match is_transfer {
                true => rank.transfer(job.rank() == 0, 1 - job.rank() as i32),
                false => rank.sum(),
            };
            assert_eq!(call(&met)?, OK);
            if job.rank() == 0 {
                assert_eq!(call(&met)?, OK);
                let revoking = unmet.revoke(300)?;
                assert_eq!(call(&unmet)?, ncclResult_t::ncclInternalError);
                revoking.join().unwrap();
            }
            Ok(job.barrier()?)
        });
    }
}

#[test]
fn a_revoke_waits_for_the_queue_whose_kernel_still_sends_its_unfinished_buffer() {
    frozen(2).run(|job| {
        let first = Rank::connect_warm(job, true)?;
        let mut second = Rank::connect_warm(job, true)?;
        if job.rank() == 1 {
            // Rank 0 adds its own 1, where its first sum would have given 3.
            assert_eq!((second.sum()?, second.first()?), (OK, 2 + 1));
            assert_eq!(second.state()?, OK);
            return Ok(());
        }
        assert_eq!(first.sum()?, OK);
        (second.stream, second.data) = (first.stream.clone(), first.data.try_clone()?);
        assert_eq!(second.sum()?, OK);
        let revoking = second.revoke(0)?;
        assert!(first.stays_busy() && !revoking.is_finished());
        first.revoke(0)?.join().unwrap();
        revoking.join().unwrap();
        Ok(())
    });
}

#[test]
fn a_revoked_rank_lets_its_peers_finish_a_collective_with_no_result() {
    frozen(3).run(|job| {
        let rank = Rank::connect_warm(job, true)?;
        if job.rank() > 0 {
            assert_eq!(rank.sum()?, OK);
        }
        match job.rank() {
            1 => rank.revoke(0)?.join().unwrap(),
            2 => assert_eq!((rank.first()?, rank.state()?), (3, OK), "6 is right"),
            _ => {}
        }
        Ok(job.barrier()?)
    });
}

#[test]
fn two_ranks_that_both_send_first_need_a_group() {
    frozen(2).run(|job| {
        let rank = Rank::connect(job, true)?;
        let (nccl, peer) = (rank.nccl, 1 - job.rank() as i32);
        let swap = || -> Result<()> {
            let (send, receive) = (nccl.ncclSend()?, nccl.ncclRecv()?);
            let (comm, stream) = (rank.comm, rank.stream.cu_stream().cast());
            assert_eq!(c!(send(rank.at(1), 1, INT, peer, comm, stream)), OK);
            assert_eq!(c!(receive(rank.at(0), 1, INT, peer, comm, stream)), OK);
            Ok(())
        };
        assert_eq!(c!(nccl.ncclGroupStart()?()), OK);
        swap()?;
        assert_eq!((c!(nccl.ncclGroupEnd()?()), rank.first()?), (OK, peer + 1));
        swap()?;
        assert!(rank.stays_busy());
        Ok(job.barrier()?)
    });
}

#[test]
fn abort_blocks_while_a_graph_holds_the_communicator() {
    frozen(2).run(|job| {
        let rank = Rank::connect(job, true)?;
        capture::begin(&rank.stream)?;
        assert_eq!(rank.sum()?, OK);
        let graph = capture::end(&rank.stream)?.unwrap();
        graph.launch().and(graph.launch())?;
        assert_eq!(rank.first()?, 6);

        let aborting = rank.abort()?;
        thread::sleep(Duration::from_millis(50));
        assert!(!aborting.is_finished());
        drop(graph);
        aborting.join().unwrap();
        Ok(())
    });
}

#[test]
fn two_ranks_on_one_gpu_are_refused() {
    let simulation = Simulation::new(2).env("CUDA_VISIBLE_DEVICES", "3");
    simulation
        .expect_failure("Duplicate GPU")
        .run(|job| Rank::connect(job, true).map(drop));
}

#[test]
fn an_injected_error_strikes_one_call_on_one_rank() {
    let faults = "ncclAllReduce#2@1=2,ncclCommGetAsyncError#2@0=6";
    frozen(2).env("GPUCOMM_SIM_FAULT", faults).run(|job| {
        let rank = Rank::connect(job, true)?;
        assert_eq!((rank.sum()?, rank.first()?), (OK, 3));
        let expected = [
            [OK, ncclResult_t::ncclRemoteError],
            [ncclResult_t::ncclSystemError, OK],
        ];
        assert_eq!([rank.sum()?, rank.state()?], expected[job.rank()]);
        Ok(())
    });
}

#[test]
fn a_communicator_that_is_never_destroyed_is_a_leak() {
    let simulation = Simulation::new(1).env("GPUCOMM_SIM_LEAKS", "1");
    simulation
        .expect_failure("leaked: 1 x communicator\n")
        .run(|job| Rank::connect(job, true).map(drop));
}
