//! Makes the last rank misbehave, to show how a job fails.
//!
//! `GPUCOMM_TIMEOUT=3 gpucomm run -n 3 -- faults CASE [WAIT]`. Every case ends
//! with a non-zero status, and with an error from a healthy rank that names the last one.

use std::ffi::CStr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, ValueEnum};
use nccl::{Communicator, DeviceRequirements, Job, WindowOptions};
use nvshmem::cudarc::driver::{LaunchConfig, result};
use nvshmem::{Compare, Module, SignalOp, World, include_device_code};

const LEN: usize = 1024;

const ONE_BLOCK: LaunchConfig = LaunchConfig {
    grid_dim: (1, 1, 1),
    block_dim: (256, 1, 1),
    shared_mem_bytes: 0,
};

/// Makes the last rank misbehave, to show how a job fails.
#[derive(Parser)]
struct Args {
    case: Case,
    /// What the others wait in. `alloc-size` always uses NVSHMEM.
    #[arg(default_value = "nccl")]
    wait: Wait,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
    Exit,
    Kill,
    Panic,
    EarlyReturn,
    Stall,
    /// A kernel writes to an illegal address. It needs a real GPU.
    Gpu,
    Count,
    Dtype,
    Op,
    AllocSize,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Wait {
    /// A collective of NCCL's.
    Nccl,
    /// A collective of NVSHMEM's.
    Nvshmem,
    /// A wait for an NVSHMEM signal. It suits the cases in which the rank goes.
    Signal,
    /// A kernel that uses NCCL's device API. It suits the same cases, and needs a real GPU.
    Kernel,
    /// Sums through `gpucomm-peer`, in the middle of a long queue. It suits those cases too.
    Peer,
}

fn main() -> Result<ExitCode> {
    let Args { case, wait } = Args::parse();
    let job = Job::from_env()?;
    ensure!(
        job.size() > 1,
        "start at least two ranks, so that one stays healthy"
    );
    let fault = (job.rank() == job.size() - 1).then_some(case);
    let outcome = match wait {
        Wait::Nvshmem => with_nvshmem(&job, fault),
        _ if case == Case::AllocSize => with_nvshmem(&job, fault),
        Wait::Nccl => with_nccl(&job, fault),
        Wait::Peer => with_peer(&job, fault),
        Wait::Kernel => with_kernel(&job, fault),
        Wait::Signal => with_signal(&job, fault),
    };
    let role = if fault.is_some() { "faulty" } else { "healthy" };
    match outcome {
        Ok(()) => println!("[{}, {role}] noticed nothing", job.rank()),
        Err(error) => {
            eprintln!("[{}, {role}] {error:#}", job.rank());
            return Ok(ExitCode::FAILURE);
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The faults that need no library.
fn misbehave(job: &Job, fault: Option<Case>) -> Result<()> {
    job.barrier()?;
    match fault {
        Some(Case::Exit) => std::process::exit(3),
        Some(Case::Kill) => gpucomm_examples::kill_self(),
        Some(Case::Panic) => panic!("a bug in the training step"),
        Some(Case::EarlyReturn) => bail!("the data file is missing"),
        Some(Case::Stall) => std::thread::sleep(job.timeout() + Duration::from_secs(2)),
        Some(Case::Gpu) => {
            write_to_illegal_address(job)?;
            // This rank makes no further call, so only its monitor can tell the others.
            std::thread::sleep(job.timeout());
        }
        _ => {}
    }
    Ok(())
}

fn write_to_illegal_address(job: &Job) -> Result<()> {
    const PTX: &CStr = c".version 6.0
        .target sm_50
        .address_size 64
        .visible .entry fault() { .reg .b64 %a; mov.u64 %a, 8; st.global.u64 [%a], %a; ret; }";
    let stream = job.device()?.default_stream();
    // SAFETY: the text ends in a zero byte. The kernel takes no arguments, and nothing is mapped at
    // the address that it writes to.
    unsafe {
        let module = result::module::load_data(PTX.as_ptr().cast())?;
        let kernel = result::module::get_function(module, c"fault".into())?;
        result::launch_kernel(kernel, (1, 1, 1), (1, 1, 1), 0, stream.cu_stream(), &mut [])?;
    }
    Ok(())
}

fn with_nccl(job: &Job, fault: Option<Case>) -> Result<()> {
    let stream = job.device()?.new_stream()?;
    let comm = Communicator::connect(job, &stream)?;
    let mut values = stream.alloc_zeros::<f32>(LEN)?;
    comm.all_reduce_in_place(&mut values, nccl::Sum)?;
    comm.synchronize()?;

    misbehave(job, fault)?;
    match fault {
        Some(Case::Count) => comm.all_reduce_in_place(&mut values.slice_mut(..1000), nccl::Sum),
        Some(Case::Dtype) => {
            comm.all_reduce_in_place(&mut stream.alloc_zeros::<i32>(LEN)?, nccl::Sum)
        }
        Some(Case::Op) => comm.broadcast_in_place(&mut values, 0),
        _ => comm.all_reduce_in_place(&mut values, nccl::Sum),
    }?;
    Ok(comm.synchronize()?)
}

fn with_kernel(job: &Job, fault: Option<Case>) -> Result<()> {
    let stream = job.device()?.new_stream()?;
    let comm = Communicator::connect(job, &stream)?;
    let module = nccl::Module::load(&comm, include_device_code!("device_all_reduce"))?;
    let kernel = module.kernel("all_reduce<float>")?;
    let device = comm.device_communicator(&module, &DeviceRequirements::new().lsa_barriers(1))?;
    let window = comm.window(&mut comm.alloc::<f32>(LEN)?, WindowOptions::symmetric())?;
    let sum = || {
        let launch = kernel
            .launch_builder(&stream)
            .handle(&device)
            .handle(&window);
        // SAFETY: the arguments are those of the kernel, with a barrier for its block.
        unsafe { launch.value(&LEN).launch_collective(&comm, ONE_BLOCK) }?;
        comm.synchronize()
    };
    // A launch that repeats is not held back for comparing, so it really waits on the GPU.
    (0..3).try_for_each(|_| sum())?;
    misbehave(job, fault)?;
    Ok(sum()?)
}

fn with_peer(job: &Job, fault: Option<Case>) -> Result<()> {
    const LARGE: usize = 1 << 20;
    let stream = job.device()?.new_stream()?;
    let peer = gpucomm_peer::Peer::new(&Communicator::connect(job, &stream)?)?;
    let (ones, mut sums) = (
        stream.clone_htod(&vec![1.0f32; LARGE])?,
        stream.alloc_zeros(LARGE)?,
    );
    let mut sum = |calls| {
        [LEN, LARGE].repeat(calls).into_iter().try_for_each(|len| {
            peer.all_reduce(&ones.slice(..len), &mut sums.slice_mut(..len), nccl::Sum)
        })
    };
    sum(10)?;
    misbehave(job, fault)?;
    let outcome = sum(10).and_then(|()| peer.synchronize());
    // The kernels give up, so the GPU can be used again.
    let sums = stream.clone_dtoh(&sums)?;
    outcome.context("the stream was released")?;
    ensure!(
        sums.iter().all(|&sum| sum == job.size() as f32),
        "wrong sums with no error"
    );
    Ok(())
}

fn with_nvshmem(job: &Job, fault: Option<Case>) -> Result<()> {
    let stream = job.device()?.new_stream()?;
    let world = World::init(job)?;
    let mut values = world.alloc::<f32>(if fault == Some(Case::AllocSize) {
        2 * LEN
    } else {
        LEN
    })?;
    let mut integers = world.alloc::<i32>(LEN)?;
    let team = world.team();

    misbehave(job, fault)?;
    match fault {
        Some(Case::Count) => team.broadcast_in_place(&mut values.slice(..1000)?, 0, &stream),
        Some(Case::Dtype) => team.broadcast_in_place(&mut integers, 0, &stream),
        Some(Case::Op) => world.sync_all(&stream),
        // PEs that share a GPU without MPS have barriers, but no other collectives.
        _ if world.is_limited() => world.barrier_all(&stream),
        _ => team.broadcast_in_place(&mut values, 0, &stream),
    }?;
    Ok(world.synchronize(&stream)?)
}

fn with_signal(job: &Job, fault: Option<Case>) -> Result<()> {
    let stream = job.device()?.new_stream()?;
    let world = World::init(job)?;
    let n = world.n_pes();
    let (blocks, arrived) = (world.alloc::<i32>(n * LEN)?, world.alloc::<u64>(1)?);

    // PEs that share a GPU without MPS can wait only in a kernel.
    if world.is_limited() {
        let ring = Module::load(&world, include_device_code!("ring"))?.kernel("ring")?;
        let launch = ring.launch_builder(&stream).buffer(&blocks).value(&LEN);
        misbehave(job, fault)?;
        // SAFETY: the arguments are those of `ring`, and `blocks` holds `LEN` elements for each PE.
        unsafe { launch.buffer(&arrived).launch(ONE_BLOCK) }?;
        return Ok(world.synchronize(&stream)?);
    }
    let signal = arrived.signal(0)?;
    misbehave(job, fault)?;
    (0..n).try_for_each(|pe| signal.update(SignalOp::Add(1), pe, &stream))?;
    signal.wait_until(Compare::Ge, n as u64, &stream)?;
    Ok(world.synchronize(&stream)?)
}
