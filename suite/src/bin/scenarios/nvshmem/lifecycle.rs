//! Worlds that start and end, one after another.

use anyhow::{Result, ensure};
use nvshmem::{Job, Options, Transport, World};

use crate::harness::{Suite, expect_equal, expect_error};

pub fn run(suite: &mut Suite) {
    let job = suite.job().clone();
    let next = (job.rank() + 1) % job.size();

    suite.scenario("lifecycle/a buffer keeps its world running", || {
        let stream = job.device()?.new_stream()?;
        let inbox = World::init(&job)?.alloc::<u8>(1)?;
        inbox.put_value(0, 7, next, &stream)?;
        inbox.world().barrier_all(&stream)?;
        expect_equal(&inbox.to_vec(&stream)?, &[7])
    });

    suite.scenario(
        "lifecycle/the heap size is a limit, and dropped buffers make room",
        || {
            let world = World::init_with(&job, &Options::new().heap_size(4 << 20))?;
            let whole = world.alloc::<u8>(4 << 20)?;
            expect_error(world.alloc::<u8>(1), "Options::heap_size")?;
            drop(whole);
            for _ in 0..10 {
                ensure!(world.alloc::<u8>(3 << 20)?.len() == 3 << 20);
            }
            Ok(world.finalize()?)
        },
    );

    suite.scenario("lifecycle/one PE's bad option is an error on all", || {
        let mut options = Options::new();
        if job.rank() == job.size() - 1 {
            options = options
                .transport(Transport::Libfabric)
                .interface("no-such-nic");
        }
        expect_error(World::init_with(&job, &options), "no-such-nic")
    });

    // The first of these worlds is finalized by the second's init, and the second at the exit.
    for ending in ["the next init", "the exit"] {
        let name = format!("lifecycle/a PE's memory outlasts its drop, until {ending}");
        suite.scenario(name, || memory_outlasts_the_drop(&job));
    }
}

/// The last PE keeps its world until the others have got through their drops.
fn memory_outlasts_the_drop(job: &Job) -> Result<()> {
    let stream = job.device()?.new_stream()?;
    let value = World::init(job)?.alloc::<u8>(1)?;
    value.copy_from_host(&[7], &stream)?;
    let kept = (job.rank() == job.size() - 1).then_some(value);
    job.barrier()?;
    match kept {
        Some(value) => expect_equal(&[value.get_value(0, 0, &stream)?], &[7]),
        None => Ok(()),
    }
}
