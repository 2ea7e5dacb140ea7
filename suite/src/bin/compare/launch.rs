//! The host's cost of launching a kernel.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::ptr::from_ref;
use std::time::Instant;

use anyhow::{Result, ensure};
use cudarc::driver::sys::{CUfunction, CUstream};
use cudarc::driver::{CudaStream, LaunchConfig};
use gpucomm_kernel::Handle;
use nccl::{Communicator, DeviceRequirements, Job, WindowOptions, include_device_code};
use nvshmem::World;

use crate::timing::{Contender, time_in_turns};

const ROUNDS: usize = 201;

/// Few enough that the driver's queue never fills.
const CALLS: usize = 200;

const LEN: usize = 1024;

const CONFIG: LaunchConfig = LaunchConfig {
    grid_dim: (1, 1, 1),
    block_dim: (32, 1, 1),
    shared_mem_bytes: 0,
};

/// `Loop` of `launch.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Loop {
    kernel: CUfunction,
    stream: CUstream,
    arguments: *const *const c_void,
    argument_count: usize,
    calls: usize,
    is_cooperative: bool,
}

/// Times only the enqueuing.
fn on_host<'a>(
    name: &'static str,
    stream: &'a CudaStream,
    turns: usize,
    mut enqueue: impl FnMut() -> Result<()> + 'a,
) -> Contender<'a> {
    let run = move || {
        let start = Instant::now();
        (0..turns).try_for_each(|_| enqueue())?;
        let seconds = start.elapsed().as_secs_f64();
        Ok(stream.synchronize().map(|()| seconds)?)
    };
    (name, Box::new(run))
}

pub fn compare(library: &Path) -> Result<()> {
    let job = Job::from_env()?;
    let (stream, code) = (job.device()?.new_stream()?, include_device_code!("idle"));
    let (world, comm) = (World::init(&job)?, Communicator::connect(&job, &stream)?);
    let (team, module) = (world.team(), nccl::Module::load(&comm, code)?);
    let with_buffer = nvshmem::Module::load(&world, code)?.kernel("with_buffer")?;
    let with_window = module.kernel("with_window")?;
    let device = comm.device_communicator(&module, &DeviceRequirements::new())?;
    let window = comm.window(&mut comm.alloc::<f32>(LEN)?, WindowOptions::symmetric())?;
    let buffer = world.alloc::<f32>(LEN)?;

    // SAFETY: the library is `launch.cu`, which only registers its kernels when it is loaded.
    let library = unsafe { libloading::Library::new(library) }?;
    ensure!(
        device.bytes().len() == 248,
        "launch.cu is written for NCCL 2.32"
    );
    let (address, len) = (buffer.as_ptr(), from_ref(&LEN).cast());
    let handles = [device.bytes(), window.bytes()].map(|bytes| bytes.as_ptr().cast());
    let arguments = (
        [from_ref(&address).cast(), len],
        [handles[0], handles[1], len],
    );
    let in_c = |name, symbol: &str, work: Loop| {
        // SAFETY: both loops have this type.
        let run = *unsafe { library.get::<unsafe extern "C" fn(&Loop) -> c_int>(symbol) }?;
        anyhow::Ok(on_host(name, &stream, 1, move || {
            // SAFETY: the arguments are those of the kernel, which does nothing.
            let status = unsafe { run(&work) };
            ensure!(status == 0, "{name} failed with status {status}");
            Ok(())
        }))
    };

    for tracking in ["tracked", "untracked"] {
        if tracking == "untracked" {
            // SAFETY: there is only one stream.
            unsafe { stream.context().disable_event_tracking() };
        }
        for (kind, is_collective) in [("launch", false), ("collective", true)] {
            let with_nvshmem = on_host("gpucomm", &stream, CALLS, || {
                let launch = with_buffer
                    .launch_builder(&stream)
                    .buffer(&buffer)
                    .value(&LEN);
                // SAFETY: the arguments are those of the kernel, which does nothing.
                Ok(unsafe {
                    match is_collective {
                        true => launch.launch_collective(&team, CONFIG),
                        false => launch.launch(CONFIG),
                    }
                }?)
            });
            let with_nccl = on_host("gpucomm", &stream, CALLS, || {
                let launch = with_window.launch_builder(&stream).handle(&device);
                let launch = launch.handle(&window).value(&LEN);
                // SAFETY: as above.
                Ok(unsafe {
                    match is_collective {
                        true => launch.launch_collective(&comm, CONFIG),
                        false => launch.launch(CONFIG),
                    }
                }?)
            });
            for (name, function, arguments, ours) in [
                (
                    "NVSHMEM",
                    with_buffer.cu_function(),
                    &arguments.0[..],
                    with_nvshmem,
                ),
                (
                    "NCCL",
                    with_window.cu_function(),
                    &arguments.1[..],
                    with_nccl,
                ),
            ] {
                let work = Loop {
                    kernel: function,
                    stream: stream.cu_stream(),
                    arguments: arguments.as_ptr(),
                    argument_count: arguments.len(),
                    calls: CALLS,
                    is_cooperative: is_collective,
                };
                let contenders = vec![
                    in_c("C, driver", "through_driver", work)?,
                    in_c("C, runtime", "through_runtime", work)?,
                    ours,
                ];
                let work = format!("{name} {kind}, {tracking}");
                time_in_turns(&job, &work, ROUNDS, CALLS, contenders)?;
            }
        }
    }
    Ok(())
}
