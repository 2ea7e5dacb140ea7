use candle_core::{DType, Tensor, Var};
use gpucomm_candle::{Comm, Error};
use gpucomm_testing::{Simulation, simulate};
use nccl::{Config, Max, Sum};

use crate::support::{CPU, assert_error, connect, values};

#[test]
fn each_collective_takes_each_type_in_any_layout() {
    use DType::*;
    simulate(2, |job| {
        let (comm, rank) = (connect(job)?, job.rank());
        for dtype in [U8, U32, I16, I32, I64, F8E4M3, BF16, F16, F32, F64] {
            // Transposed, and not at the start of its storage.
            let all = (Tensor::arange(0f32, 6.0, CPU)? + rank as f64)?.to_dtype(dtype)?;
            let own = all.narrow(0, 2, 4)?.reshape((2, 2))?.t()?;
            let of = |rank: usize| [2.0, 4.0, 3.0, 5.0].map(|it| it + rank as f64);

            assert_eq!(values(&comm.broadcast(&own, 1)?), of(1), "{dtype:?}");
            let gathered = comm.all_gather(&own)?;
            assert_eq!((gathered.dims(), gathered.dtype()), (&[4, 2][..], dtype));
            assert_eq!(values(&gathered), [of(0), of(1)].concat());
            let part = |from| of(from)[2 * rank..][..2].to_vec();
            assert_eq!(values(&comm.all_to_all(&own)?), [part(0), part(1)].concat());
            match rank {
                0 => comm.send(&own, 1)?,
                _ => assert_eq!(values(&comm.recv((2, 2), dtype, 0)?), of(0)),
            }
            if dtype == I16 {
                assert_error(comm.all_reduce(&own, Sum), &["i16"]);
                continue;
            }
            assert_eq!(values(&comm.all_reduce(&own, Sum)?), [5.0, 9.0, 7.0, 11.0]);
            assert_eq!(values(&comm.reduce_scatter(&own, Max)?), part(1));
        }
        Ok(())
    });
}

#[test]
fn scalars_views_and_empty_tensors_keep_their_shapes() {
    simulate(3, |job| {
        let comm = connect(job)?;
        let rank = Tensor::new(job.rank() as u32, CPU)?;
        assert_eq!(comm.all_reduce(&rank, Sum)?.to_scalar::<u32>()?, 3);
        assert_eq!(comm.all_gather(&rank)?.to_vec1::<u32>()?, [0, 1, 2]);
        assert_eq!(
            comm.all_reduce(&rank.broadcast_as(2)?, Sum)?
                .to_vec1::<u32>()?,
            [3, 3]
        );
        let row = Tensor::arange(0u32, 6, CPU)?;
        assert_eq!(
            comm.all_reduce(&row.narrow(0, 4, 2)?, Sum)?
                .to_vec1::<u32>()?,
            [12, 15]
        );
        assert_eq!(comm.all_gather(&row.narrow(0, 6, 0)?)?.dims(), [0]);
        Ok(())
    });
}

#[test]
fn a_refused_call_names_its_remedy_and_changes_nothing() {
    simulate(2, |job| {
        let comm = connect(job)?;
        let odd = Tensor::ones(3, DType::F32, CPU)?;
        assert_error(comm.reduce_scatter(&odd, Sum), &["[3]", "multiple of 2"]);
        assert_error(comm.all_to_all(&odd.sum_all()?), &["[]", "multiple of 2"]);
        assert_error(comm.broadcast(&odd, 2), &["no rank 2"]);
        assert_eq!(values(&comm.all_reduce(&odd, Sum)?), [2.0; 3]);
        Ok(())
    });
}

#[test]
fn a_backward_pass_through_a_collective_is_an_error_and_not_a_missing_gradient() {
    simulate(2, |job| {
        let (comm, var) = (connect(job)?, Var::new(1f32, CPU)?);
        assert_error(
            comm.all_reduce(&var, Sum)?.backward(),
            &["AllReduce", "detach"],
        );
        Ok(())
    });
}

#[test]
fn types_that_differ_between_ranks_are_refused() {
    Simulation::new(2).run(|job| {
        let own = Tensor::ones(4, [DType::F16, DType::BF16][job.rank()], CPU)?;
        let outcome = connect(job)?.all_reduce(&own, Sum);
        assert!(matches!(outcome, Err(Error::Nccl(_))), "{outcome:?}");
        assert_error(outcome, &["f16", "bf16"]);
        Ok(())
    });
}

#[test]
fn two_threads_use_two_communicators_in_opposite_orders() {
    simulate(2, |job| {
        let first = connect(job)?;
        let second = first
            .communicator()
            .split(Some(0), 0, &Config::new())?
            .unwrap();
        let second = Comm::new(&second.with_stream(&job.device()?.new_stream()?)?, CPU)?;
        std::thread::scope(|scope| {
            for (at, comm) in [first, second].into_iter().enumerate() {
                scope.spawn(move || {
                    let late = 100 * u64::from(at == comm.rank());
                    std::thread::sleep(std::time::Duration::from_millis(late));
                    let own = Tensor::new(at as u32 + 1, CPU).unwrap();
                    assert_eq!(
                        values(&comm.all_reduce(&own, Sum).unwrap()),
                        [2.0 * (at + 1) as f64]
                    );
                });
            }
        });
        Ok(())
    });
}
