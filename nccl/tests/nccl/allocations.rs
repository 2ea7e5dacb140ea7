//! Operations allocate nothing once warm.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use gpucomm_testing::simulate;
use nccl::{Buckets, PreMulSum, Shared, Sum};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn warm_operations_do_not_allocate() {
    simulate(2, |job| {
        let (comm, src) = crate::connect(job)?;
        let (stream, peer) = (comm.stream(), 1 - comm.rank());
        let side = stream.context().new_stream()?;
        let (mut dst, mut wide) = (src.clone(), stream.alloc_zeros::<f32>(16)?);
        let mut buckets = Buckets::new(&comm, &[8, 16], Sum)?;
        let mut shared = Shared::new(src.clone());
        let mut graph =
            comm.capture(|it| it.step(|it| it.all_reduce_in_place(&mut shared, Sum)))?;

        let mut round = || -> anyhow::Result<usize> {
            let before = ALLOCATIONS.get();
            comm.all_reduce(&src, &mut dst, Sum)?;
            comm.all_reduce_in_place(&mut dst, PreMulSum(0.5))?;
            comm.with_stream(&side)?
                .broadcast_in_place(&mut dst.slice_mut(..4), 0)?;
            comm.all_gather(&src, &mut wide)?;
            comm.reduce_scatter(&wide, &mut dst, Sum)?;
            comm.all_to_all_uneven(&src, &[4, 4], &mut dst, &[4, 4])?;
            comm.group(|group| {
                group.send(&src, peer)?;
                group.recv(&mut dst, peer)
            })?;
            buckets.all_reduce(&mut [&mut dst, &mut wide])?;
            graph.launch()?;
            comm.barrier()?;
            // A slow wait makes this call too, and the first looks up its symbol.
            comm.check()?;
            Ok(ALLOCATIONS.get() - before)
        };
        assert_ne!(round()?, 0, "the first round shows that the counter works");
        // A call that is compared allocates its message, so from here on none is.
        round()?;
        for _ in 0..20 {
            assert_eq!(round()?, 0);
        }
        Ok(())
    });
}
