//! Modules and launches.

use anyhow::Result;
use nvshmem::{DeviceCode, Module, include_device_code};

use super::Fixture;
use super::sample::data;
use crate::harness::{SIZES, Suite, capture, expect_equal, expect_error, grid, require_kernels};

const RING: DeviceCode = include_device_code!("ring");

pub fn run(suite: &mut Suite, f: &Fixture) {
    let (team, stream) = (f.world.team(), &f.stream);
    let config = |blocks| grid(blocks, 128);

    for len in SIZES {
        suite.scenario(format_args!("kernel/ring/{len}"), || {
            let ring = load(f)?.kernel("ring")?;
            let (target, arrived) = (f.target::<i32>(len * f.n)?, f.world.alloc::<u64>(1)?);
            let mine = target.buffer.slice(f.me * len..(f.me + 1) * len)?;
            mine.copy_from_host(&data(f.me, 0..len), stream)?;
            let launch = ring
                .launch_builder(stream)
                .buffer(&target.buffer)
                .value(&len)
                .buffer(&arrived);
            // SAFETY: the arguments are those of `ring`, with a block for each PE.
            unsafe { launch.launch_collective(&team, config(1)) }?;
            // The module must outlast the running kernel.
            drop(ring);
            target.expect(&(0..f.n).flat_map(|pe| data(pe, 0..len)).collect::<Vec<_>>())
        });
    }

    suite.scenario("kernel/a framework's graph keeps the module", || {
        let (ring, len) = (load(f)?.kernel("ring")?, 37usize);
        let (target, arrived) = (f.target::<i32>(len * f.n)?, f.world.alloc::<u64>(1)?);
        let mine = target.buffer.slice(f.me * len..(f.me + 1) * len)?;
        mine.copy_from_host(&data(f.me, 0..len), stream)?;
        let graph = capture(stream, || {
            let launch = ring
                .launch_builder(stream)
                .buffer(&target.buffer)
                .value(&len);
            // SAFETY: the arguments are those of `ring`, with a block for each PE.
            Ok(unsafe { launch.buffer(&arrived).launch_collective(&team, config(1)) }?)
        })?;
        drop((ring, arrived));
        f.world.reclaim()?;
        graph.launch()?;
        target.expect(&(0..f.n).flat_map(|pe| data(pe, 0..len)).collect::<Vec<_>>())
    });

    suite.scenario("kernel/a grid that cannot run at once is refused", || {
        let ring = load(f)?.kernel("ring")?;
        let arrived = f.world.alloc::<u64>(1)?;
        [0, ring.max_blocks(128, 0)? + 1]
            .into_iter()
            .try_for_each(|blocks| {
                let launch = ring
                    .launch_builder(stream)
                    .buffer(&arrived)
                    .value(&0usize)
                    .buffer(&arrived);
                // SAFETY: the arguments are those of `ring`, with empty blocks.
                expect_error(
                    unsafe { launch.launch_collective(&team, config(blocks)) },
                    "cannot all run at once",
                )
            })
    });

    suite.scenario(
        "kernel/the largest grid runs while a peer's kernel waits for it",
        || {
            let plain = include_device_code!("plain");
            require_kernels(plain)?;
            let (meet, ring) = (
                Module::load(&f.world, plain)?.kernel("meet")?,
                load(f)?.kernel("ring")?,
            );
            let (count, arrived) = (f.world.alloc::<u32>(1)?, f.world.alloc::<u64>(1)?);
            let most = meet.max_blocks(1024, 0)?;
            // The first launch may wait for the whole GPU.
            for is_late in [false, f.me == 0] {
                arrived.copy_from_host(&[0], stream)?;
                f.world.barrier_all(stream)?;
                if is_late {
                    std::thread::sleep(std::time::Duration::from_millis(200));
                    let launch = meet.launch_builder(stream).buffer(&count);
                    // SAFETY: the kernel counts in one element.
                    unsafe { launch.cooperative().launch(grid(most, 1024)) }?;
                }
                let launch = ring.launch_builder(stream).buffer(&count).value(&0usize);
                // SAFETY: the arguments are those of `ring`, with empty blocks.
                unsafe { launch.buffer(&arrived).launch(config(1)) }?;
                f.world.synchronize(stream)?;
            }
            expect_equal(&count.to_vec(stream)?, &[if f.me == 0 { most } else { 0 }])
        },
    );

    suite.scenario("kernel/a name that is not in the module is refused", || {
        expect_error(load(f)?.kernel("rung"), "no kernel \"rung\"")
    });

    suite.scenario("kernel/code that was not compiled is refused", || {
        // SAFETY: an image may be empty.
        let nothing = unsafe { DeviceCode::new("nothing", &[]) };
        expect_error(Module::load(&f.world, nothing), "install nvcc")
    });
}

fn load(f: &Fixture) -> Result<Module> {
    require_kernels(RING)?;
    Ok(Module::load(&f.world, RING)?)
}
