//! Memory on the host and on the GPU.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use anyhow::{Context, ensure};
use gpucomm_testing::Simulation;
use nvshmem::cudarc::driver::CudaContext;
use nvshmem::{Error, Shared, SignalOp, Sum, World};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn warm_operations_allocate_nothing_on_the_host() {
    Simulation::new(2).run(|job| {
        let (world, stream) = (World::init(job)?, job.device()?.new_stream()?);
        let (src, mut dst) = (world.alloc::<f32>(64)?, world.alloc::<f32>(64)?);
        let (signal, team) = (world.alloc::<u64>(1)?.signal(0)?, world.team());
        let (mut local, peer) = (stream.alloc_zeros::<f32>(32)?, 1 - job.rank());
        let mut round = || {
            dst.put(&src, peer, &stream)?;
            dst.slice(32..)?.put(&local, peer, &stream)?;
            src.slice(..32)?.get(&mut local, peer, &stream)?;
            dst.put_value(0, 1.0, peer, &stream)?;
            dst.put_signal_nbi(&src, &signal, SignalOp::Add(1), peer, &stream)?;
            world.quiet(&stream)?;
            world.barrier_all(&stream)?;
            team.reduce(&src, &mut dst, Sum, &stream)
        };
        (0..40).try_for_each(|_| round())?;
        let warm = ALLOCATIONS.get();
        ensure!(warm > 0, "the allocator does not count");
        (0..40).try_for_each(|_| round())?;
        ensure!(
            ALLOCATIONS.get() == warm,
            "{} allocations",
            ALLOCATIONS.get() - warm
        );
        Ok(())
    });
}

#[test]
fn a_finalized_world_leaves_nothing_on_the_gpu() {
    Simulation::new(2).env("GPUCOMM_SIM_LEAKS", "1").run(|job| {
        let stream = job.device()?.new_stream()?;
        let free = stream.context().mem_get_info()?.0;
        for _ in 0..3 {
            let world = World::init(job)?;
            let buffer = world.alloc::<u8>(1 << 20)?;
            buffer.as_view()?;
            world.team().split_2d(1)?.1.barrier(&stream)?;
            let _registration = world.register(&Shared::new(stream.alloc_zeros::<u8>(64)?))?;
        }
        stream.synchronize()?;
        ensure!(
            stream.context().mem_get_info()?.0 == free,
            "GPU memory has leaked"
        );
        Ok(())
    });
}

#[test]
fn a_full_gpu_on_one_pe_is_the_same_error_on_all_and_the_heap_stays_usable() {
    let simulation = Simulation::new(3).env("GPUCOMM_SIM_MEMORY_MB", "32");
    simulation
        .env("NVSHMEM_CUMEM_GRANULARITY", "2M")
        .run(|job| {
            let (world, stream) = (World::init(job)?, job.device()?.new_stream()?);
            let _hoard = stream.alloc_zeros::<u8>(if job.rank() == 1 { 24 << 20 } else { 1 })?;
            stream.synchronize()?;
            let error = world
                .alloc::<u8>(16 << 20)
                .err()
                .context("it was allocated")?;
            ensure!(
                matches!(error, Error::OutOfMemory { rank: 1, .. }),
                "got {error:?}"
            );
            let inbox = world.alloc::<u8>(1 << 20)?;
            inbox.put_value(0, 7, (job.rank() + 1) % 3, &stream)?;
            world.barrier_all(&stream)?;
            ensure!(inbox.get_value(0, job.rank(), &stream)? == 7);
            Ok(())
        });
}

#[test]
fn a_stream_or_a_buffer_of_another_gpu_is_refused() {
    Simulation::new(1)
        .env("GPUCOMM_SIM_DEVICES", "2")
        .run(|job| {
            let (world, stream) = (World::init(job)?, job.device()?.new_stream()?);
            let (inbox, elsewhere) = (world.alloc::<u8>(4)?, CudaContext::new(1)?.new_stream()?);
            let refusal = world.barrier_all(&elsewhere);
            ensure!(
                matches!(
                    refusal,
                    Err(Error::WrongDevice {
                        stream: 1,
                        world: 0,
                        ..
                    })
                ),
                "got {refusal:?}"
            );
            let refusal = inbox.put(&elsewhere.alloc_zeros::<u8>(4)?, 0, &stream);
            ensure!(matches!(refusal, Err(Error::Buffer(_))), "got {refusal:?}");
            ensure!(
                nvshmem::Buffer::lease(&inbox, &elsewhere).is_err(),
                "another GPU may use the heap"
            );
            Ok(())
        });
}
