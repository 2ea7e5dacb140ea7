//! A kernel sums over NCCL's device API, eagerly and from a graph.

use anyhow::{Context, ensure};
use nccl::cudarc::driver::LaunchConfig;
use nccl::cudarc::driver::sys::CUgraphInstantiate_flags as Flags;
use nccl::cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use nccl::{Communicator, DeviceRequirements, Job, Module, WindowOptions, include_device_code};

const LEN: usize = 100_003;
const BLOCKS: u32 = 8;

fn main() -> anyhow::Result<()> {
    let job = Job::from_env()?;
    let (rank, size, stream) = (job.rank(), job.size(), job.device()?.new_stream()?);
    let comm = Communicator::connect(&job, &stream)?;
    let module = Module::load(&comm, include_device_code!("device_all_reduce"))?;
    let kernel = module.kernel("all_reduce<float>")?;

    let requirements = DeviceRequirements::new().lsa_barriers(BLOCKS as usize);
    let device = comm.device_communicator(&module, &requirements)?;
    ensure!(
        device.lsa_team().size() == size,
        "the ranks cannot all reach each other's memory; start them on one host"
    );
    let mut values = comm.alloc::<f32>(LEN)?;
    let window = comm.window(&mut values, WindowOptions::symmetric())?;

    let sum = || {
        let config = LaunchConfig {
            grid_dim: (BLOCKS, 1, 1),
            block_dim: (256, 1, 1),
            shared_mem_bytes: 0,
        };
        let launch = kernel.launch_builder(&stream).handle(&device);
        // SAFETY: the arguments are those of the kernel, and each rank's window holds `LEN` floats.
        unsafe {
            launch
                .handle(&window)
                .value(&LEN)
                .launch_collective(&comm, config)
        }
    };
    stream.begin_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    sum()?;
    let graph = stream.end_capture(Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
    let graph = graph.context("nothing was captured")?;

    for (step, how) in (1..).zip(["eagerly", "from a graph", "from a graph", "eagerly"]) {
        let value = |rank: usize, at: usize| (step * (rank + 1) + at % 1000) as f32;
        stream.memcpy_htod(
            &Vec::from_iter((0..LEN).map(|at| value(rank, at))),
            &mut values,
        )?;
        match how {
            "eagerly" => sum()?,
            _ => graph.launch()?,
        }
        comm.synchronize()?;
        let right = (0..LEN).map(|at| (0..size).map(|rank| value(rank, at)).sum::<f32>());
        let got = stream.clone_dtoh(&values)?;
        ensure!(
            right.eq(got.iter().copied()),
            "rank {rank} got wrong sums {how}"
        );
        println!("Rank {rank}: sum = {} {how}", got[0]);
    }
    gpucomm_examples::pass(&job)
}
