//! NVSHMEM.

use std::ffi::c_void;
use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::{CudaStream, result};
use gpucomm_testing::{Job, Simulation};
use nvshmem_sys::{Library, nvshmemx_init_attr_t, nvshmemx_uniqueid_t};

use crate::{c, frozen};

/// Returns the library, and what its initialization returned.
fn init(job: &Job) -> Result<(&'static Library, i32)> {
    const WITH_UNIQUE_ID: u32 = 8;
    let library = nvshmem_sys::load()?;
    let mut id = nvshmemx_uniqueid_t::new(library.version());
    assert_eq!(c!(library.nvshmemx_get_uniqueid()?(&mut id)), 0);
    let shared = job.broadcast(0, &id.internal.map(|byte| byte as u8))?;
    id.internal = std::array::from_fn(|i| shared[i] as _);
    let mut attributes = nvshmemx_init_attr_t::new(library.version());
    let (rank, size) = (job.rank() as i32, job.size() as i32);
    let set_id = library.nvshmemx_set_attr_uniqueid_args()?;
    assert_eq!(c!(set_id(rank, size, &id, &mut attributes)), 0);
    let init = library.nvshmemx_hostlib_init_attr()?;
    Ok((library, c!(init(WITH_UNIQUE_ID, &mut attributes))))
}

/// A PE with two symmetric bytes that hold its number.
struct Pe {
    library: &'static Library,
    stream: Arc<CudaStream>,
    bytes: *mut c_void,
}

impl Pe {
    fn new(job: &Job) -> Result<Self> {
        let stream = job.device()?.new_stream()?;
        let (library, status) = init(job)?;
        assert_eq!(status, 0);
        let bytes = c!(library.nvshmem_malloc()?(2));
        c!(result::memcpy_htod_sync(
            bytes as u64,
            &[job.rank() as u8; 2]
        ))?;
        job.barrier()?;
        Ok(Self {
            library,
            stream,
            bytes,
        })
    }

    /// Copies `len` bytes from the start of this PE's pair to the second byte of `pe`'s.
    fn put_nbi(&self, len: usize, pe: i32) -> Result<()> {
        let put = self.library.nvshmemx_putmem_nbi_on_stream()?;
        c!(put(
            self.bytes.wrapping_byte_add(1),
            self.bytes,
            len,
            pe,
            self.stream.cu_stream().cast()
        ));
        Ok(())
    }

    fn quiet(&self) -> Result<()> {
        c!(self.library.nvshmemx_quiet_on_stream()?(
            self.stream.cu_stream().cast()
        ));
        Ok(())
    }

    fn read_when_idle(&self, job: &Job) -> Result<[u8; 2]> {
        let mut bytes = [0; 2];
        self.stream.synchronize()?;
        job.barrier()?;
        c!(result::memcpy_dtoh_sync(&mut bytes, self.bytes as u64))?;
        job.barrier()?;
        Ok(bytes)
    }
}

#[test]
fn a_non_blocking_put_lands_only_at_the_quiet() {
    frozen(2).run(|job| {
        let (pe, me) = (Pe::new(job)?, job.rank() as u8);
        pe.put_nbi(1, 1 - i32::from(me))?;
        assert_eq!(pe.read_when_idle(job)?, [me, me]);
        pe.quiet()?;
        assert_eq!(pe.read_when_idle(job)?, [me, 1 - me]);
        Ok(())
    });
}

#[test]
fn a_put_out_of_bounds_ends_the_process() {
    for (len, pe, message) in [
        (2, 0, "out of bounds"),
        (1, 1, "PE 1 is not among the 1 PEs"),
    ] {
        frozen(1)
            .expect_failure(message)
            .run(|job| Pe::new(job)?.put_nbi(len, pe));
    }
}

#[test]
fn free_does_not_wait_for_streams() {
    frozen(1).expect_failure("use after free").run(|job| {
        let pe = Pe::new(job)?;
        pe.put_nbi(1, 0).and(pe.quiet())?;
        c!(pe.library.nvshmem_free()?(pe.bytes));
        Ok(pe.stream.synchronize()?)
    });
}

#[test]
fn a_failed_init_returns_0_up_to_3_4() {
    for (version, returns_zero) in [("3.4.5", true), ("3.5.21", false)] {
        let simulation = Simulation::new(1).env("GPUCOMM_SIM_NVSHMEM", version);
        simulation
            .env("GPUCOMM_SIM_NVSHMEM_MODE", "failed")
            .run(|job| {
                let _context = job.device()?;
                let (library, status) = init(job)?;
                assert_eq!(
                    (status == 0, c!(library.nvshmemx_init_status()?())),
                    (returns_zero, 1)
                );
                Ok(())
            });
    }
}

#[test]
fn team_calls_end_the_process_on_a_shared_gpu_without_mps() {
    for (mode, status) in [("mps", 4), ("shared-gpu", 3)] {
        let mut simulation = Simulation::new(2).env("GPUCOMM_SIM_NVSHMEM_MODE", mode);
        if mode != "mps" {
            simulation = simulation.expect_failure("share a GPU without MPS");
        }
        simulation.run(|job| {
            let pe = Pe::new(job)?;
            assert_eq!(c!(pe.library.nvshmemx_init_status()?()), status);
            let barrier = pe.library.nvshmemx_barrier_on_stream()?;
            assert_eq!(c!(barrier(0, pe.stream.cu_stream().cast())), 0);
            Ok(pe.stream.synchronize()?)
        });
    }
}
