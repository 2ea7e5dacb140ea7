//! Checks that the device code of static libraries is initialized with each world.

use std::ffi::c_int;

use anyhow::{Result, ensure};
use cudarc::driver::sys::{CUdeviceptr, CUstream};
use nvshmem::{Job, World};

unsafe extern "C" {
    fn first(inbox: CUdeviceptr, stream: CUstream) -> c_int;
    fn second(inbox: CUdeviceptr, stream: CUstream) -> c_int;
}

fn main() -> Result<()> {
    let job = Job::from_env()?;
    let (me, n, stream) = (job.rank(), job.size(), job.device()?.new_stream()?);
    for _ in 0..2 {
        let world = World::init(&job)?;
        for launch in [first, second] {
            let inbox = world.alloc::<i32>(1)?;
            // SAFETY: the launcher writes one `int` of symmetric memory, which outlives the GPU's work.
            let status = unsafe { launch(inbox.as_ptr(), stream.cu_stream()) };
            let (got, right) = (inbox.to_vec(&stream)?, 100 * n + (me + n - 1) % n);
            ensure!(
                status == 0 && got == [right as i32],
                "PE {me} got {got:?} for {right}, with CUDA's status {status}"
            );
        }
        world.finalize()?;
    }
    gpucomm_examples::pass(&job)
}
