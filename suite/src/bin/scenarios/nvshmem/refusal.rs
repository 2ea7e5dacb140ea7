//! Bad input gives an error, writes nothing, and leaves the world usable.

use anyhow::{Result, ensure};
use nvshmem::{Compare, Error, SignalOp, Strides, Sum, Symmetric, World};

use super::Fixture;
use crate::harness::{Suite, capture, expect_error, require};

pub fn run(suite: &mut Suite, f: &Fixture) {
    let (world, team, stream, n) = (&f.world, f.world.team(), &f.stream, f.n);
    // Runs `refuse` on a source and a target of eight elements for each PE.
    type Refuse<'a> = &'a dyn Fn(&Symmetric<u64>, &mut Symmetric<u64>) -> Result<()>;
    let mut scenario = |name: &str, refuse: Refuse| {
        suite.scenario(format_args!("refusal/{name}"), || {
            let (source, mut target) = (f.source(8 * n)?, f.target(8 * n)?);
            refuse(&source, &mut target.buffer)?;
            f.barrier()?;
            target.expect(&vec![0; 8 * n])
        });
    };
    let len = 8 * n;
    let strides = |count, src, dst| Strides { count, src, dst };

    scenario("a PE that does not exist", &|src, dst| {
        let signal = world.alloc::<u64>(1)?.signal(0)?;
        for pe in [n, 1 << 32, usize::MAX] {
            let text = &format!("no PE {pe} among {n}");
            expect_error(dst.put(src, pe, stream), text)?;
            expect_error(dst.put_nbi(src, pe, stream), text)?;
            expect_error(dst.put_value(0, 1, pe, stream), text)?;
            expect_error(dst.put_strided(src, strides(1, 1, 1), pe, stream), text)?;
            expect_error(
                dst.put_signal(src, &signal, SignalOp::Set(1), pe, stream),
                text,
            )?;
            expect_error(src.get(dst, pe, stream), text)?;
            expect_error(src.get_nbi(dst, pe, stream), text)?;
            expect_error(src.get_value(0, pe, stream), text)?;
            expect_error(src.peer_ptr(pe), text)?;
            expect_error(signal.update(SignalOp::Add(1), pe, stream), text)?;
            expect_error(team.translate_pe(pe, &team), text)?;
        }
        Ok(())
    });

    scenario("an index or a range out of bounds", &|src, dst| {
        let text = "does not fit";
        for index in [len, usize::MAX] {
            expect_error(dst.put_value(index, 1, f.next, stream), text)?;
            expect_error(src.get_value(index, f.next, stream), text)?;
            expect_error(dst.signal(index), text)?;
            expect_error(dst.slice(..=index), text)?;
        }
        expect_error(dst.slice(len..1), text)?;
        for too_wide in [strides(len, 1, 2), strides(len, 2, 1)] {
            expect_error(dst.put_strided(src, too_wide, f.next, stream), text)?;
            expect_error(src.get_strided(dst, too_wide, f.next, stream), text)?;
        }
        let still = strides(2, 0, 1);
        expect_error(src.get_strided(dst, still, f.next, stream), "stride 0")
    });

    scenario("a transfer of unequal lengths", &|src, dst| {
        let text = "must have";
        let signal = world.alloc::<u64>(1)?.signal(0)?;
        expect_error(dst.slice(1..)?.put(src, f.next, stream), text)?;
        expect_error(dst.put(&src.slice(1..)?, f.next, stream), text)?;
        expect_error(dst.slice(1..)?.put_nbi(src, f.next, stream), text)?;
        expect_error(
            dst.slice(..0)?
                .put_signal(src, &signal, SignalOp::Set(1), f.next, stream),
            text,
        )?;
        expect_error(src.get(&mut dst.slice(1..)?, f.next, stream), text)?;
        expect_error(src.get_nbi(&mut dst.slice(1..)?, f.next, stream), text)?;
        expect_error(dst.copy_from_host(&vec![1; len + 1], stream), text)?;
        expect_error(src.copy_to_host(&mut [0], stream), text)?;
        expect_error(
            dst.wait_until_each(Compare::Eq, &src.slice(1..)?, stream),
            text,
        )
    });

    scenario("a collective of unfit lengths", &|src, dst| {
        let (text, mut short) = ("must have", dst.slice(1..)?);
        expect_error(team.broadcast(src, &mut short, 0, stream), text)?;
        expect_error(team.collect(&src.slice(..8)?, &mut short, stream), text)?;
        expect_error(team.all_to_all(src, &mut short, stream), text)?;
        expect_error(team.reduce(src, &mut short, Sum, stream), text)?;
        expect_error(
            team.reduce_scatter(src, &mut dst.slice(..7)?, Sum, stream),
            text,
        )?;
        if n > 1 {
            expect_error(team.all_to_all(&src.slice(1..)?, &mut short, stream), text)?;
        }
        Ok(())
    });

    scenario("overlapping buffers", &|src, dst| {
        let (first, mut second) = (dst.slice(..4)?, dst.slice(3..7)?);
        expect_error(second.put(&first, f.me, stream), "overlap")?;
        expect_error(team.reduce(&first, &mut second, Sum, stream), "overlap")?;
        expect_error(team.broadcast(&first, &mut second, 0, stream), "overlap")?;
        expect_error(
            dst.put_signal(src, &dst.signal(0)?, SignalOp::Set(1), f.next, stream),
            "overlap",
        )
    });

    scenario("a root or a split that does not fit", &|src, dst| {
        f.need_mps()?;
        expect_error(team.broadcast(src, dst, n, stream), "no PE")?;
        for (start, stride, size) in [
            (n, 1, 1),
            (0, 0, 1),
            (0, 1, 0),
            (0, 1, n + 1),
            (0, usize::MAX, 2),
        ] {
            expect_error(team.split_strided(start, stride, size), "do not fit")?;
        }
        expect_error(team.split_2d(0), "at least 1")
    });

    scenario("a bad alignment", &|_, _| {
        [0, 3, 4 << 20]
            .into_iter()
            .try_for_each(|align| expect_error(world.alloc_aligned::<u8>(1, align), "power of two"))
    });

    scenario("a buffer that cannot be registered", &|_, _| {
        let slice = stream.alloc_zeros::<u8>(64)?;
        expect_error(world.register(&slice), "Shared::new")?;
        let shared = gdrcopy::alloc::<u8>(64, stream)?;
        let _registration = world.register(&shared.slice(8..)?)?;
        expect_error(world.register(&shared), "is registered")
    });

    scenario("a second world", &|_, _| {
        expect_error(World::init(&f.job), "already running")
    });

    scenario("finalizing while a handle is alive", &|_, _| {
        expect_error(world.clone().finalize(), "other handles")
    });

    scenario("a stream that is being captured", &|src, dst| {
        let captured = world.context().new_stream()?;
        world.barrier_all(&captured)?;
        let graph = capture(&captured, || {
            let refusals = [
                dst.copy_from_host(&vec![1; dst.len()], &captured),
                src.get_value(0, f.next, &captured).map(drop),
                world.synchronize(&captured),
                // It would have to mark the end of that barrier, and so join the capture.
                world.barrier_all(stream),
            ];
            (refusals.into_iter()).try_for_each(|it| expect_error(it, "cannot hold this call"))
        });
        graph.map(drop)
    });

    scenario(
        "what would exit on a GPU shared without MPS",
        &|src, dst| {
            require(world.is_limited(), "PEs do not share a GPU without MPS")?;
            let mut block = dst.slice(..8)?;
            let refusals = [
                team.broadcast(src, dst, 0, stream),
                team.broadcast_in_place(dst, 0, stream),
                team.collect(&src.slice(..8)?, dst, stream),
                team.all_to_all(src, dst, stream),
                team.reduce(src, dst, Sum, stream),
                team.reduce_scatter(src, &mut block, Sum, stream),
                team.split_strided(0, 1, 1).map(drop),
                team.split_2d(1).map(drop),
                world.node_team().map(drop),
                world.shared_team().map(drop),
                world.cross_node_team().map(drop),
                dst.wait_until(Compare::Eq, 0, stream),
                dst.wait_until_each(Compare::Ne, src, stream),
                dst.signal(0)?.wait_until(Compare::Eq, 0, stream),
            ];
            ensure!(
                refusals
                    .iter()
                    .all(|r| matches!(r, Err(Error::NeedsMps { .. }))),
                "got {refusals:?}"
            );
            capture(stream, || {
                expect_error(world.barrier_all(stream), "without MPS")?;
                expect_error(team.sync(stream), "without MPS")?;
                Ok(dst.put(src, f.next, stream)?)
            })?;
            team.sync(stream)?;
            Ok(team.barrier(stream)?)
        },
    );

    scenario("what a network transport cannot do", &|src, dst| {
        require(!f.all_mapped()?, "no PE is reached over a network")?;
        if src.peer_ptr(f.next)?.is_none() {
            let mut local = stream.alloc_zeros::<u64>(len)?;
            expect_error(dst.put(&local, f.next, stream), "World::register")?;
            expect_error(src.get(&mut local, f.next, stream), "World::register")?;
            expect_error(
                dst.put_strided(src, strides(2, 2, 2), f.next, stream),
                "over a network",
            )?;
        }
        Ok(())
    });
}
