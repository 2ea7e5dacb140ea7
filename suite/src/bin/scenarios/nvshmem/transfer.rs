//! Put and get in all their forms.

use anyhow::Result;
use nvshmem::{Strides, Symmetric};

use super::Fixture;
use super::sample::{Sample, data};
use crate::harness::{SIZES, Suite, expect_equal, for_types};

pub fn run(suite: &mut Suite, f: &Fixture) {
    let (world, stream) = (&f.world, &f.stream);
    for_types!(all: ranges(suite, f));
    for_types!(all: values(suite, f));

    suite.scenario("transfer/to this PE", || {
        let target = f.target::<i32>(37)?;
        target.buffer.put(&f.source(37)?, f.me, stream)?;
        world.quiet(stream)?;
        target.expect(&data(f.me, 0..37))
    });

    suite.scenario(
        "transfer/a fence orders a put after a non-blocking one",
        || {
            let (target, first) = (f.target::<u64>(70_001)?, f.source(70_001)?);
            target.buffer.put_nbi(&first, f.next, stream)?;
            world.fence(stream)?;
            target.buffer.put_value(70_000, 5, f.next, stream)?;
            f.barrier()?;
            target.expect(&[data(f.previous, 0..70_000), vec![5]].concat())
        },
    );

    suite.scenario(
        "transfer/a quiet on another stream does not take the place of this one's",
        || {
            let (mut target, source) = (f.target::<u64>(1 << 20)?, f.source(1 << 20)?);
            source.get_nbi(&mut target.buffer, f.next, stream)?;
            world.quiet(&world.context().new_stream()?)?;
            world.quiet(stream)?;
            target.expect(&data(f.next, 0..1 << 20))
        },
    );

    suite.scenario(
        "transfer/a slice of another stream that is dropped in flight stays valid",
        || {
            f.need_mapping()?;
            let (target, home) = (f.target::<u32>(70_001)?, world.context().new_stream()?);
            target.buffer.put(
                &home.clone_htod(&data::<u32>(f.me, 0..70_001))?,
                f.next,
                stream,
            )?;
            let _reuse = home.alloc_zeros::<u32>(70_001)?;
            home.synchronize()?;
            f.barrier()?;
            target.expect(&data(f.previous, 0..70_001))
        },
    );

    for len in SIZES {
        suite.scenario(format_args!("transfer/registered/{len}"), || {
            let target = f.target::<f32>(len)?;
            let mut local = gdrcopy::alloc::<f32>(len + 1, stream)?.slice(..len)?;
            stream.memcpy_htod(&data::<f32>(f.me, 0..len), &mut local)?;
            drop(world.register(&local)?);
            let _again = world.register(&local)?;
            let _needless = world.register(&target.buffer)?;
            target.buffer.put(&local, f.next, stream)?;
            f.barrier()?;
            target.expect(&data(f.previous, 0..len))?;
            target.buffer.get(&mut local, f.me, stream)?;
            world.synchronize(stream)?;
            expect_equal(&stream.clone_dtoh(&local)?, &data(f.previous, 0..len))
        });
    }
}

fn ranges<T: Sample>(suite: &mut Suite, f: &Fixture) {
    let (world, stream) = (&f.world, &f.stream);
    for len in SIZES {
        let name = |operation| format!("transfer/{operation}/{}/{len}", T::TYPE);
        // Moves a source into a target, and checks whose data has arrived.
        type Move<'a, T> = &'a dyn Fn(&Symmetric<T>, &mut Symmetric<T>) -> Result<()>;
        let mut scenario = |operation, from: usize, transfer: Move<T>| {
            suite.scenario(name(operation), || {
                let (source, mut target) = (f.source(len)?, f.target(len)?);
                transfer(&source, &mut target.buffer)?;
                target.expect(&data(from, 0..len))
            });
        };
        scenario("put", f.previous, &|source, target| {
            target.put(source, f.next, stream)?;
            f.barrier()
        });
        scenario("put_nbi", f.previous, &|source, target| {
            target.put_nbi(source, f.next, stream)?;
            world.quiet(stream)?;
            Ok(world.sync_all(stream)?)
        });
        scenario("get", f.next, &|source, target| {
            Ok(source.get(target, f.next, stream)?)
        });
        scenario("get_nbi", f.next, &|source, target| {
            source.get_nbi(target, f.next, stream)?;
            Ok(world.quiet(stream)?)
        });
        scenario("through a cudarc slice", f.me, &|source, target| {
            f.need_mapping()?;
            let mut local = stream.alloc_zeros::<T>(len + 1)?;
            source.get(&mut local.slice_mut(1..), f.next, stream)?;
            target.put(&local.slice(1..), f.next, stream)?;
            f.barrier()
        });

        let strides = Strides {
            count: len,
            src: 2,
            dst: 3,
        };
        let span = |stride: usize| (len * stride).saturating_sub(stride - 1);
        let spread = |pe| {
            let mut spread = vec![T::default(); span(3)];
            let moved = data::<T>(pe, 0..span(2)).into_iter().step_by(2);
            spread
                .iter_mut()
                .step_by(3)
                .zip(moved)
                .for_each(|(to, from)| *to = from);
            spread
        };
        suite.scenario(name("put_strided"), || {
            f.need_mapping()?;
            let (source, target) = (f.source::<T>(span(2))?, f.target(span(3))?);
            target
                .buffer
                .put_strided(&source, strides, f.next, stream)?;
            f.barrier()?;
            target.expect(&spread(f.previous))
        });
        suite.scenario(name("get_strided"), || {
            f.need_mapping()?;
            let (source, mut target) = (f.source::<T>(span(2))?, f.target(span(3))?);
            source.get_strided(&mut target.buffer, strides, f.next, stream)?;
            target.expect(&spread(f.next))
        });
    }
}

fn values<T: Sample>(suite: &mut Suite, f: &Fixture) {
    suite.scenario(format_args!("transfer/put_value/{}", T::TYPE), || {
        let target = f.target::<T>(5)?;
        for (index, value) in data(f.me, 0..5).into_iter().enumerate() {
            target.buffer.put_value(index, value, f.next, &f.stream)?;
        }
        f.barrier()?;
        target.expect(&data(f.previous, 0..5))
    });
    suite.scenario(format_args!("transfer/get_value/{}", T::TYPE), || {
        let source = f.source::<T>(5)?;
        let values = (0..5).map(|index| source.get_value(index, f.next, &f.stream));
        expect_equal(&values.collect::<Result<Vec<T>, _>>()?, &data(f.next, 0..5))
    });
}
