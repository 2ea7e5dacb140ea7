//! Symmetric memory in cudarc and NCCL, and on other threads.

use anyhow::{Result, ensure};
use nvshmem::cudarc::driver::result;

use super::Fixture;
use super::sample::data;
use crate::harness::{Suite, expect_equal};

pub fn run(suite: &mut Suite, f: &Fixture) {
    let stream = &f.stream;
    suite.scenario("interop/cudarc copies", || {
        let (source, mut target) = (f.source::<f32>(37)?, f.target(37)?);
        stream.memcpy_dtod(&source, &mut target.buffer)?;
        target.expect(&data(f.me, 0..37))?;
        expect_equal(&stream.clone_dtoh(&source)?, &data(f.me, 0..37))
    });

    suite.scenario("interop/cudarc views", || {
        let (source, mut target) = (f.source::<i16>(37)?, f.target(37)?);
        stream.memcpy_dtod(
            &source.as_view()?.slice(7..),
            &mut target.buffer.as_view_mut()?.slice_mut(..30),
        )?;
        target.expect(&[data(f.me, 7..37), vec![0; 7]].concat())
    });

    suite.scenario("interop/an NCCL all-reduce", || {
        let (source, mut target) = (f.source::<u32>(37)?, f.target(37)?);
        let comm = nccl::Communicator::connect(&f.job, stream)?;
        comm.all_reduce(&source, &mut target.buffer, nccl::Max)?;
        comm.synchronize()?;
        let all: Vec<Vec<u32>> = (0..f.n).map(|pe| data(pe, 0..37)).collect();
        let greatest = |index: usize| all.iter().map(|data| data[index]).fold(0, u32::max);
        target.expect(&(0..37).map(greatest).collect::<Vec<_>>())
    });

    suite.scenario("interop/peer pointers", || {
        f.need_mapping()?;
        let source = f.source::<u32>(37)?.slice(5..)?;
        ensure!(
            source.peer_ptr(f.me)? == Some(source.as_ptr()),
            "a PE's pointer to itself differs"
        );
        ensure!(
            source.slice(..0)?.peer_ptr(f.next)?.is_none(),
            "an empty buffer has an address"
        );
        let (peer, mut got) = (source.peer_ptr(f.next)?.unwrap_or_default(), [0u32; 32]);
        f.world.synchronize(stream)?;
        // SAFETY: the next PE's 32 elements are mapped there while `source` is alive.
        unsafe { result::memcpy_dtoh_sync(&mut got, peer) }?;
        expect_equal(&got, &data(f.next, 5..37))?;
        ensure!(
            f.world.team().multicast_ptr(&source.slice(..0)?)?.is_none(),
            "an empty buffer has an address"
        );
        Ok(())
    });

    suite.scenario("interop/puts from several threads", || {
        let target = f.target::<u64>(4 * 50)?;
        let put_part = |part: usize| -> Result<()> {
            let stream = f.world.context().new_stream()?;
            for (index, value) in (part * 50..).zip(data(f.me, part * 50..(part + 1) * 50)) {
                target.buffer.put_value(index, value, f.next, &stream)?;
            }
            f.world.quiet(&stream)?;
            Ok(f.world.synchronize(&stream)?)
        };
        std::thread::scope(|scope| {
            let threads = [0, 1, 2, 3].map(|part| scope.spawn(move || put_part(part)));
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().expect("a thread panicked"))
        })?;
        f.barrier()?;
        target.expect(&data(f.previous, 0..200))
    });
}
