//! Every reduction, for every type that it serves.

use std::fmt::Debug;
use std::ops::{BitAnd, BitOr, BitXor, Range};

use nvshmem::{And, Max, Min, Operator, Or, Prod, Sum, Xor, f16};

use super::Fixture;
use super::sample::{Number, data};
use crate::harness::{SIZES, Suite, expect_equal, for_types};

/// NVSHMEM has another algorithm for small, even lengths.
const EVEN: usize = 64;

pub fn run(suite: &mut Suite, f: &Fixture) {
    for_types!(numbers: arithmetic(suite, f));
    for_types!(integers: bitwise(suite, f));

    // NVLink multicast sums these in aligned pairs.
    for (start, len) in [(0, 3 * f.n), (1, 4 * f.n), (0, 4 * f.n)] {
        suite.scenario(format_args!("reduce/{len} halves from {start}"), || {
            f.need_mps()?;
            let (team, range) = (f.world.team(), start..start + len);
            let source = f.world.alloc::<f16>(start + len)?.slice(range.clone())?;
            let mut sums = f.world.alloc::<f16>(start + len)?.slice(range)?;
            let mut part = f.world.alloc::<f16>(len / f.n)?;
            source.copy_from_host(&vec![f16::ONE; len], &f.stream)?;
            team.reduce(&source, &mut sums, Sum, &f.stream)?;
            team.reduce_scatter(&source, &mut part, Sum, &f.stream)?;
            let got = [sums.to_vec(&f.stream)?, part.to_vec(&f.stream)?].concat();
            expect_equal(&got, &vec![f16::from_f32(f.n as f32); len + len / f.n])
        });
    }
}

fn arithmetic<T: Number>(suite: &mut Suite, f: &Fixture)
where
    Sum: Operator<T>,
    Prod: Operator<T>,
    Min: Operator<T>,
    Max: Operator<T>,
{
    reductions(suite, f, Sum, T::plus);
    reductions(suite, f, Prod, T::times);
    reductions(suite, f, Min, |a: T, b| if b < a { b } else { a });
    reductions(suite, f, Max, |a: T, b| if b > a { b } else { a });
}

fn bitwise<T>(suite: &mut Suite, f: &Fixture)
where
    T: Number + BitAnd<Output = T> + BitOr<Output = T> + BitXor<Output = T>,
    And: Operator<T>,
    Or: Operator<T>,
    Xor: Operator<T>,
{
    reductions(suite, f, And, T::bitand);
    reductions(suite, f, Or, T::bitor);
    reductions(suite, f, Xor, T::bitxor);
}

fn reductions<T: Number>(
    suite: &mut Suite,
    f: &Fixture,
    operator: impl Operator<T> + Debug,
    combine: fn(T, T) -> T,
) {
    let (team, stream) = (f.world.team(), &f.stream);
    let combined = |range: Range<usize>| {
        let mut result = data::<T>(0, range.clone());
        for pe in 1..f.n {
            result
                .iter_mut()
                .zip(data(pe, range.clone()))
                .for_each(|(a, b)| *a = combine(*a, b));
        }
        result
    };
    for len in SIZES.into_iter().chain([EVEN]) {
        let name = |operation| format!("{operation}/{operator:?}/{}/{len}", T::TYPE);
        suite.scenario(name("reduce"), || {
            f.need_mps()?;
            let (source, mut target) = (f.source::<T>(len)?, f.target(len)?);
            team.reduce(&source, &mut target.buffer, operator, stream)?;
            target.expect(&combined(0..len))
        });
        suite.scenario(name("reduce_scatter"), || {
            f.need_mps()?;
            let (source, mut target) = (f.source::<T>(len * f.n)?, f.target(len)?);
            team.reduce_scatter(&source, &mut target.buffer, operator, stream)?;
            target.expect(&combined(f.me * len..(f.me + 1) * len))
        });
    }
}
