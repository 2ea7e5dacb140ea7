//! Every reducing collective, with every type and operator.

use anyhow::{Result, ensure};
use cudarc::driver::CudaSlice;
use nccl::{Avg, DataType, F8E4M3, F8E5M2, Max, Min, PreMulSum, Prod, Reduction, Sum, bf16, f16};

use super::numbers::{Number, draw, periodic};
use super::{Fixture, needs};
use crate::harness::{Suite, each_size, expect_error, for_types, require};

pub fn run(suite: &mut Suite, f: &Fixture) {
    // NCCL cannot reduce 16-bit integers.
    for_types!(of_type(suite, f): i8, u8, i32, u32, i64, u64, f16, bf16, f32, f64, F8E4M3, F8E5M2);
}

/// The CPU's account of an operator. Inputs are so small that every type holds every partial result
/// exactly. For that, only four ranks change a sum or a product at each position.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Model {
    Sum,
    Prod,
    Max,
    Min,
    Avg,
    PreMulSum,
}

impl Model {
    fn input<T: Number>(self, rank: usize, size: usize, at: usize) -> f64 {
        let is_left_out = (rank + at) % size >= 4;
        match self {
            Self::Sum | Self::Avg | Self::PreMulSum if is_left_out => 0.0,
            Self::Prod if is_left_out => 1.0,
            Self::Sum | Self::Avg => draw(rank, at, 3),
            Self::Prod => draw(rank, at, 2) + 1.0,
            Self::Max | Self::Min => draw(rank, at, 8) - if T::IS_SIGNED { 4.0 } else { 0.0 },
            Self::PreMulSum => draw(rank, at, 2),
        }
    }

    fn factor(rank: usize) -> f64 {
        2.0 - (rank % 2) as f64
    }

    fn result<T: Number>(self, size: usize, at: usize) -> f64 {
        let inputs = (0..size).map(|rank| self.input::<T>(rank, size, at));
        match self {
            Self::Sum => inputs.sum(),
            Self::Prod => inputs.product(),
            Self::Max => inputs.fold(f64::MIN, f64::max),
            Self::Min => inputs.fold(f64::MAX, f64::min),
            Self::Avg => inputs.sum::<f64>() / size as f64,
            Self::PreMulSum => inputs
                .enumerate()
                .map(|(rank, x)| x * Self::factor(rank))
                .sum(),
        }
    }
}

fn of_type<T: Number>(suite: &mut Suite, f: &Fixture) {
    let built_in = [
        (Model::Sum, Sum),
        (Model::Prod, Prod),
        (Model::Max, Max),
        (Model::Min, Min),
        (Model::Avg, Avg),
    ];
    for (model, op) in built_in {
        with_operator::<T>(suite, f, model, op);
    }
    with_operator(
        suite,
        f,
        Model::PreMulSum,
        PreMulSum(T::new(Model::factor(f.rank))),
    );
}

fn with_operator<T: Number>(suite: &mut Suite, f: &Fixture, model: Model, op: impl Reduction<T>) {
    let (comm, rank, size, root) = (&f.comm, f.rank, f.size, f.size - 1);
    let input = |len| {
        f.upload(&periodic(len, |at| {
            T::new(model.input::<T>(rank, size, at))
        }))
    };
    // Checks that `got` is the result from position `start` on.
    let check = |got: &[T], start: usize| {
        let want = periodic(start + got.len(), |at| T::new(model.result::<T>(size, at)));
        // Only a division can round.
        let rounds = model == Model::Avg && !size.is_power_of_two();
        let slack = if rounds {
            T::EPSILON * size as f64
        } else {
            0.0
        };
        for (at, (&got, &want)) in got.iter().zip(&want[start..]).enumerate() {
            let is_close = || (got.value() - want.value()).abs() <= slack * want.value().abs();
            ensure!(
                got == want || is_close(),
                "element {at} is {got:?}, want {want:?}"
            );
        }
        Ok(())
    };
    let mut scenario = |name: &str, run: &dyn Fn(usize) -> Result<()>| {
        suite.scenario(format_args!("{name}/{}/{model:?}", T::TYPE), || {
            if matches!(T::TYPE, DataType::F8E4M3 | DataType::F8E5M2) {
                needs(24, 0)?;
                require(
                    f.stream.context().compute_capability()?.0 >= 9,
                    "needs a Hopper GPU",
                )?;
                if model == Model::PreMulSum && size == 1 {
                    return expect_error(run(1), "cannot scale FP8 on a single rank");
                }
            }
            if matches!(T::TYPE, DataType::I8 | DataType::U8) && model == Model::Avg && size > 1 {
                return expect_error(run(1), "sum overflows");
            }
            each_size(run)
        });
    };

    scenario("all_reduce", &|len| {
        let mut dst = f.zeros(len)?;
        comm.all_reduce(&input(len)?, &mut dst, op)?;
        check(&f.download(&dst)?, 0)
    });
    scenario("all_reduce_in_place", &|len| {
        let mut buffer = input(len)?;
        comm.all_reduce_in_place(&mut buffer, op)?;
        check(&f.download(&buffer)?, 0)
    });
    scenario("reduce", &|len| {
        let mut dst: Option<CudaSlice<T>> = (rank == root).then(|| f.zeros(len)).transpose()?;
        comm.reduce(&input(len)?, dst.as_mut(), op, root)?;
        comm.synchronize()?;
        dst.map_or(Ok(()), |dst| check(&f.download(&dst)?, 0))
    });
    scenario("reduce_in_place", &|len| {
        let mut buffer = input(len)?;
        comm.reduce_in_place(&mut buffer, op, root)?;
        match rank == root {
            true => check(&f.download(&buffer)?, 0),
            false => f.expect(&buffer, &f.download(&input(len)?)?),
        }
    });
    scenario("reduce_scatter", &|len| {
        let mut dst = f.zeros(len)?;
        comm.reduce_scatter(&input(len * size)?, &mut dst, op)?;
        check(&f.download(&dst)?, rank * len)
    });
    scenario("reduce_scatter_in_place", &|len| {
        let mut buffer = input(len * size)?;
        comm.reduce_scatter_in_place(&mut buffer, op)?;
        check(&f.download(&buffer)?[rank * len..][..len], rank * len)
    });
}
