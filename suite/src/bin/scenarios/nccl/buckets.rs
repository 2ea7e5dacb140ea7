//! Buckets, through each way of filling them.

use anyhow::Result;
use nccl::{Buckets, DataType, Dynamic, Shared, Sum, bf16, f16};

use super::Fixture;
use super::numbers::{Number, draw, periodic};
use crate::harness::{Suite, expect_error, for_types};

/// Small, so that there are many buckets.
const BUCKET_BYTES: usize = 4096;

pub fn run(suite: &mut Suite, f: &Fixture) {
    of_type::<u8>(suite, f);
    of_type::<bf16>(suite, f);
    of_type::<f32>(suite, f);
    for_types!(accumulates(suite, f): i8, u32, i64, f16, bf16, f32, f64);
    suite.scenario("buckets/of_mixed_types", || mixed(f));
    suite.scenario("buckets/in_the_callers_memory", || in_place(f));
    suite.scenario("buckets/refuse_misuse", || misuse(f));
    suite.scenario("buckets/may_be_dropped_in_flight", || {
        let mut buckets = Buckets::<u32>::new(&f.comm, &[1 << 16], Sum)?;
        buckets.pack(0, &f.ones(1 << 16)?)?;
        drop(buckets);
        f.expect(&f.zeros::<u32>(1 << 16)?, &[0; 1 << 16])
    });
}

/// The tensors are packed, skipped, left to `finish`, and never used.
fn accumulates<T: Number>(suite: &mut Suite, f: &Fixture) {
    const LEN: usize = 70_001;
    suite.scenario(format_args!("buckets/accumulate/{}", T::TYPE), || {
        let times = |factor: usize| periodic(LEN, |at| T::new(factor as f64 * draw(0, at, 3)));
        let (mut buckets, gradient) =
            (Buckets::new(&f.comm, &[LEN; 4], Sum)?, f.upload(&times(1))?);
        for _ in 0..2 {
            [0, 0, 1, 1, 2]
                .into_iter()
                .try_for_each(|it| buckets.accumulate(it, &gradient))?;
            expect_error(
                buckets.unpack(0, &mut gradient.clone()),
                "call `finish` first",
            )?;
            buckets.pack(0, &gradient)?;
            buckets.skip(1)?;
            buckets.skip(3)?;
            buckets.finish()?;
            for (index, factor) in [3, 2, 1, 0].into_iter().enumerate() {
                f.expect(&buckets.tensor(index)?, &times(factor * f.size))?;
            }
        }
        Ok(())
    });
}

fn mixed(f: &Fixture) -> Result<()> {
    use DataType::{BF16, F64, U32};
    let mut buckets = Buckets::mixed(
        &f.comm,
        &[(BF16, 3), (U32, 5), (F64, 1), (BF16, 2)],
        Sum,
        64,
    )?;
    let (halves, mut sums) = (f.upload(&[bf16::ONE; 3])?, f.ones(5)?);
    expect_error(buckets.pack(1, &Dynamic::new(&sums, DataType::F32)?), "f32")?;
    buckets.pack(0, &Dynamic::new(&halves, BF16)?)?;
    buckets.pack(1, &Dynamic::new(&sums, U32)?)?;
    f.stream
        .memcpy_htod(&[0.5], &mut buckets.tensor_as::<f64>(2)?)?;
    buckets.pack(3, &Dynamic::new(halves.slice(1..), BF16)?)?;
    buckets.finish()?;
    buckets.unpack(1, &mut Dynamic::new(&mut sums, U32)?)?;
    expect_error(buckets.tensor_as::<f16>(0), "bf16")?;
    f.expect(&sums, &[f.total(); 5])?;
    f.expect(&buckets.tensor_as(2)?, &[f.size as f64 / 2.0])?;
    f.expect(&buckets.tensor_as(0)?, &[bf16::from_f32(f.size as f32); 3])?;
    f.expect(&buckets.tensor_as(3)?, &[bf16::from_f32(f.size as f32); 2])
}

fn in_place(f: &Fixture) -> Result<()> {
    let flat = Shared::new(f.ones(10)?);
    expect_error(
        Buckets::in_place(&f.comm, &flat, &[11], Sum, 16),
        "at least 11",
    )?;
    let mut buckets = Buckets::in_place(&f.comm, &flat, &[3, 1, 5], Sum, 16)?;
    buckets.ready(0)?;
    buckets.skip(1)?;
    buckets.ready(2)?;
    buckets.finish()?;
    f.expect(
        &flat,
        &[
            &[f.total(); 3][..],
            &[0],
            &[f.total(); 5],
            &[f.rank as u32 + 1],
        ]
        .concat(),
    )?;
    expect_error(buckets.finish(), "holds the last sum")
}

fn of_type<T: Number>(suite: &mut Suite, f: &Fixture) {
    // More tensors than one launch of the packing kernel takes.
    let lengths: Vec<usize> = (0..150).map(|i| i * 7 % 90).chain([70_001, 1]).collect();
    let input = |tensor: usize, round: usize| {
        periodic(lengths[tensor], |at| {
            T::new(draw(f.rank + tensor + round, at, 9))
        })
    };
    let sum = |tensor: usize, round: usize| {
        let at = |at| {
            T::new(
                (0..f.size)
                    .map(|rank| draw(rank + tensor + round, at, 9))
                    .sum(),
            )
        };
        periodic(lengths[tensor], at)
    };
    let buckets = || Buckets::<T>::with_bucket_size(&f.comm, &lengths, Sum, BUCKET_BYTES);
    let indices = 0..lengths.len();

    suite.scenario(format_args!("buckets/views/{}", T::TYPE), || {
        let mut buckets = buckets()?;
        let mut views = indices
            .clone()
            .map(|i| buckets.tensor(i))
            .collect::<Result<Vec<_>, _>>()?;
        (0..2).try_for_each(|round| {
            // Ranks need not agree on the order in which tensors become ready.
            for i in indices.clone().map(|i| (i + 50 * f.rank) % lengths.len()) {
                f.stream.memcpy_htod(&input(i, round), &mut views[i])?;
                buckets.ready(i)?;
            }
            buckets.finish()?;
            indices
                .clone()
                .try_for_each(|i| f.expect(&views[i], &sum(i, round)))
        })
    });
    suite.scenario(format_args!("buckets/pack/{}", T::TYPE), || {
        let mut buckets = buckets()?;
        for i in indices.clone() {
            buckets.pack(i, &f.upload(&input(i, 0))?)?;
        }
        buckets.finish()?;
        indices.clone().try_for_each(|i| {
            let mut result = f.zeros(lengths[i])?;
            buckets.unpack(i, &mut result)?;
            f.expect(&result, &sum(i, 0))
        })
    });
    suite.scenario(
        format_args!("buckets/separate_allocations/{}", T::TYPE),
        || {
            // Every other view starts one element in, so it is not aligned. A guard follows each.
            let framed = |i: usize, values: Vec<T>| {
                [vec![T::new(77.0); i % 2], values, vec![T::new(77.0)]].concat()
            };
            let upload = |i| f.upload(&framed(i, input(i, 0)));
            let mut tensors = indices.clone().map(upload).collect::<Result<Vec<_>>>()?;
            let views = tensors.iter_mut().enumerate();
            let mut views: Vec<_> = views
                .map(|(i, it)| it.slice_mut(i % 2..i % 2 + lengths[i]))
                .collect();
            buckets()?.all_reduce(&mut views)?;
            indices
                .clone()
                .try_for_each(|i| f.expect(&tensors[i], &framed(i, sum(i, 0))))
        },
    );
}

fn misuse(f: &Fixture) -> Result<()> {
    expect_error(
        Buckets::<u32>::new(&f.comm, &[usize::MAX, 1], Sum),
        "add up to more",
    )?;
    let mut buckets = Buckets::<u32>::new(&f.comm, &[4, 8], Sum)?;
    expect_error(buckets.tensor(2), "there is no tensor 2")?;
    expect_error(buckets.pack(0, &f.ones(5)?), "give it exactly 4")?;
    expect_error(buckets.all_reduce(&mut [f.ones(4)?]), "give it exactly 2")?;
    expect_error(
        buckets.all_reduce(&mut [f.ones(4)?, f.ones(7)?]),
        "give it exactly 8",
    )?;
    buckets.pack(1, &f.ones(8)?)?;
    expect_error(buckets.ready(1), "ready already")?;
    buckets.finish()?;
    f.expect(&buckets.tensor(1)?, &[f.total(); 8])
}
