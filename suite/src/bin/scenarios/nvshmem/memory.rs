//! Allocation, sub-ranges, host copies and freeing.

use anyhow::ensure;
use nvshmem::Error;

use super::Fixture;
use super::sample::{Sample, data};
use crate::harness::{SIZES, Suite, expect_equal, expect_error, for_types, is_simulated, skip};

pub fn run(suite: &mut Suite, f: &Fixture) {
    let (world, stream) = (&f.world, &f.stream);
    for_types!(all: host_copies(suite, f));

    for align in [1, 512, 4096, 64 << 10, 2 << 20] {
        suite.scenario(format_args!("memory/aligned/{align}"), || {
            let _misaligning = world.alloc::<u8>(1)?;
            let buffer = world.alloc_aligned::<u32>(5, align)?;
            ensure!(
                buffer.as_ptr() % align as u64 == 0,
                "{buffer:?} is not aligned"
            );
            buffer.put_value(4, 7, f.next, stream)?;
            f.barrier()?;
            expect_equal(&buffer.to_vec(stream)?, &[0, 0, 0, 0, 7])
        });
    }

    suite.scenario("memory/a block that was used before is zeroed", || {
        (0..4).try_for_each(|_| {
            let block = world.alloc::<u8>(1 << 20)?;
            expect_equal(&block.to_vec(stream)?, &vec![0; 1 << 20])?;
            Ok(block.copy_from_host(&vec![0xff; 1 << 20], stream)?)
        })
    });

    suite.scenario("memory/a slice keeps its block", || {
        let part = f.source::<u32>(100)?.slice(10..20)?.slice(2..=4)?;
        world.reclaim()?;
        let _other = world.alloc::<u32>(101)?;
        expect_equal(&part.to_vec(stream)?, &data(f.me, 12..15))
    });

    suite.scenario(
        "memory/a block that one PE has dropped stays valid for the others",
        || {
            f.need_peers()?;
            let last = f.n - 1;
            let kept = Some(f.source::<u64>(64)?).filter(|_| f.me != last);
            world.reclaim()?;
            let other = world.alloc::<u64>(65)?;
            if let Some(kept) = kept {
                expect_equal(&[kept.get_value(63, last, stream)?], &data(last, 63..64))?;
                kept.put_value(0, 9, last, stream)?;
            }
            f.barrier()?;
            expect_equal(&other.to_vec(stream)?, &[0; 65])
        },
    );

    suite.scenario("memory/a source dropped in flight stays valid", || {
        let target = f.target::<u64>(70_001)?;
        target.buffer.put_nbi(&f.source(70_001)?, f.next, stream)?;
        // This takes the source's place, and zeroes it.
        let _reuse = world.alloc::<u64>(70_002)?;
        f.barrier()?;
        target.expect(&data(f.previous, 0..70_001))
    });

    for (usual, odd) in [(1024, 2048), (0, 8), (8, 0)] {
        suite.scenario(
            format_args!("memory/sizes {usual} and {odd} are refused everywhere"),
            || {
                f.need_peers()?;
                let last = f.n - 1;
                let refusal = world.alloc::<u8>(if f.me == last { odd } else { usual });
                expect_error(
                    refusal,
                    &format!("rank {last} asked for {odd} bytes, but rank 0 for {usual}"),
                )?;
                heap_is_usable(f)
            },
        );
    }

    suite.scenario("memory/a PE whose GPU is full is named everywhere", || {
        let (last, mut hoard) = (f.n - 1, None);
        let (free, _) = world.context().mem_get_info()?;
        if is_simulated() && free > 1 << 30 {
            return skip("filling a simulated GPU needs a small GPUCOMM_SIM_MEMORY_MB");
        }
        let spare = (free / 4).next_power_of_two().min(1 << 30);
        let spare = usize::from_le_bytes(
            f.job
                .broadcast(last, &spare.to_le_bytes())?
                .as_slice()
                .try_into()?,
        );
        if f.me == last {
            // SAFETY: it is never read.
            hoard = Some(unsafe { stream.alloc::<u8>(free.saturating_sub(spare)) }?);
            stream.synchronize()?;
        }
        f.job.barrier()?;
        let refusal = world.alloc::<u8>(2 * spare).err();
        drop(hoard);
        stream.synchronize()?;
        ensure!(
            matches!(refusal, Some(Error::OutOfMemory { .. })),
            "got {refusal:?}"
        );
        // PEs that share a GPU are all equally short of memory.
        let gpus = f
            .job
            .all_gather(&world.context().uuid()?.bytes.map(|byte| byte as u8))?;
        let culprit = refusal.and_then(|refusal| refusal.culprit());
        ensure!(
            culprit.is_some_and(|rank| gpus[rank] == gpus[last]),
            "it names {culprit:?}"
        );
        heap_is_usable(f)
    });

    for len in [1 << 42, usize::MAX] {
        suite.scenario(
            format_args!("memory/{len} elements are refused everywhere"),
            || {
                let refusal = world.alloc::<u32>(len).err();
                ensure!(
                    matches!(
                        refusal,
                        Some(Error::OutOfMemory { .. } | Error::HeapFull { .. })
                    ),
                    "got {refusal:?}"
                );
                let messages = f.job.all_gather(format!("{refusal:?}").as_bytes())?;
                ensure!(
                    messages.iter().all(|message| *message == messages[0]),
                    "the errors differ"
                );
                heap_is_usable(f)
            },
        );
    }
}

fn heap_is_usable(f: &Fixture) -> anyhow::Result<()> {
    let target = f.target::<u32>(37)?;
    target.buffer.put(&f.source(37)?, f.next, &f.stream)?;
    f.barrier()?;
    target.expect(&data(f.previous, 0..37))
}

fn host_copies<T: Sample>(suite: &mut Suite, f: &Fixture) {
    for len in SIZES {
        suite.scenario(format_args!("memory/host copies/{}/{len}", T::TYPE), || {
            let (target, mine) = (f.target::<T>(len)?, data(f.me, 0..len));
            target.expect(&vec![T::default(); len])?;
            target.buffer.copy_from_host(&mine, &f.stream)?;
            target.expect(&mine)?;
            let mut back = vec![T::default(); len];
            target.buffer.copy_to_host(&mut back, &f.stream)?;
            expect_equal(&back, &mine)
        });
    }
}
