use std::thread;

use burn::tensor::{DType, Device, Int, Tensor};
use gpucomm_burn::{all_gather, all_reduce, all_to_all, broadcast, reduce_scatter};
use gpucomm_testing::{Simulation, simulate};
use nccl::{Avg, Max, Sum};

use crate::support::{assert_refused, assert_usable, connect, device, to_vec};

/// `[[0, 1], [2, 3], ...]` plus `offset`.
fn rows(count: usize, offset: usize) -> Tensor<2> {
    let numbers = Tensor::<1, Int>::arange(0..2 * count as i64, &device());
    numbers.float().reshape([count, 2]) + offset as f32
}

#[track_caller]
fn assert_same(found: Tensor<2>, expected: Tensor<2>) {
    assert_eq!(found.into_data(), expected.into_data());
}

#[test]
fn each_collective_gives_its_result() {
    for size in [1, 3] {
        let simulation = Simulation::new(size).env("GPUCOMM_SIM_LEAKS", "1");
        simulation.run(|job| {
            let (comm, rank) = (connect(job)?, job.rank());
            let of = |rank| rows(size, 10 * rank);
            let sum = (0..size).map(of).reduce(Tensor::add).unwrap();
            let own_row = |tensor: Tensor<2>| tensor.narrow(0, rank, 1);

            assert_same(all_reduce(&comm, of(rank), Sum)?, sum.clone());
            assert_same(all_reduce(&comm, of(rank), Max)?, of(size - 1));
            assert_same(broadcast(&comm, of(rank), size - 1)?, of(size - 1));
            assert_same(reduce_scatter(&comm, of(rank), Sum)?, own_row(sum));
            let all = Tensor::cat((0..size).map(of).collect(), 0);
            assert_same(all_gather(&comm, of(rank))?, all);
            let parts = Tensor::cat((0..size).map(of).map(own_row).collect(), 0);
            assert_same(all_to_all(&comm, of(rank))?, parts);
            Ok(())
        });
    }
}

#[test]
fn a_result_has_the_type_of_its_source() {
    simulate(2, |job| {
        use DType::{BF16, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
        let (comm, rank) = (connect(job)?, job.rank() as i32);
        for dtype in [F16, BF16, F32, F64] {
            let own = Tensor::<1>::from_data([rank, 3], (&device(), dtype));
            let mean = all_reduce(&comm, own, Avg)?;
            assert_eq!((mean.dtype(), to_vec(mean)), (dtype, vec![0.5, 3.0]));
        }
        for dtype in [I8, I16, I32, I64, U8, U16, U32, U64] {
            let own = Tensor::<1, Int>::from_data([rank + 1, 7], (&device(), dtype));
            let all = all_gather(&comm, own)?.into_data();
            assert_eq!(all.dtype(), dtype);
            assert_eq!(all.iter::<i64>().collect::<Vec<_>>(), [1, 7, 2, 7]);
        }
        for (dtype, own, greatest) in [(I8, -rank, 0), (I32, -rank, 0), (U8, 200 * rank, 200)] {
            let own = Tensor::<1, Int>::from_data([own], (&device(), dtype));
            assert_eq!(all_reduce(&comm, own, Max)?.into_scalar::<i32>(), greatest);
        }
        Ok(())
    });
}

#[test]
fn a_view_is_read_in_its_own_order_and_left_unchanged() {
    simulate(2, |job| {
        let comm = connect(job)?;
        let view = rows(3, 0).transpose();
        let own = match job.rank() {
            0 => view.clone(),
            _ => Tensor::<2>::ones([1, 1], &device()).expand([2, 3]),
        };
        let sum = all_reduce(&comm, own, Sum)?;
        assert_eq!(to_vec(sum), [1.0, 3.0, 5.0, 2.0, 4.0, 6.0]);
        assert_eq!(to_vec(view), [0.0, 2.0, 4.0, 1.0, 3.0, 5.0]);
        Ok(())
    });
}

#[test]
fn an_empty_tensor_gives_an_empty_result() {
    simulate(2, |job| {
        let all = all_gather(&connect(job)?, Tensor::<2>::zeros([3, 0], &device()))?;
        assert_eq!(all.dims(), [6, 0]);
        Ok(())
    });
}

#[test]
fn a_result_has_the_autodiff_setting_of_its_source() {
    simulate(2, |job| {
        let comm = connect(job)?;
        for device in [Device::flex(), device(), device().gradient_checkpointing()] {
            let sum = all_reduce(&comm, Tensor::<2>::ones([2, 2], &device), Sum)?;
            assert_eq!(sum.is_autodiff(), device.is_autodiff());
            assert_eq!(
                sum.gradient_checkpointing_strategy(),
                device.gradient_checkpointing_strategy()
            );
        }
        Ok(())
    });
}

#[test]
fn two_threads_use_two_communicators_at_once() {
    simulate(2, |job| {
        let comms = [connect(job)?, connect(job)?];
        thread::scope(|scope| {
            for (index, comm) in comms.iter().enumerate() {
                scope.spawn(move || {
                    for step in 0..10 {
                        let own = rows(index + 1, step + 2 * comm.rank());
                        let mean = all_reduce(comm, own, Avg).unwrap();
                        assert_same(mean, rows(index + 1, step + 1));
                    }
                });
            }
        });
        Ok(())
    });
}

#[test]
fn arguments_that_differ_are_named_on_every_rank() {
    simulate(3, |job| {
        let (comm, is_odd) = (connect(job)?, job.rank() == 2);
        let tensor = rows(3, 0);
        let pick = |odd, usual| if is_odd { odd } else { usual };

        let turned = pick(tensor.clone().transpose(), tensor.clone());
        let words = "rank 0 has a tensor of [3, 2] f32 where rank 2 has a tensor of [2, 3] f32";
        assert_refused(&comm, all_reduce(&comm, turned, Sum), words);
        let half = pick(tensor.clone().cast(DType::BF16), tensor.clone());
        assert_refused(&comm, all_gather(&comm, half), "[3, 2] bf16");
        let outcome = all_reduce(&comm, tensor.clone(), if is_odd { Max } else { Sum });
        assert_refused(&comm, outcome, "rank 2 has the operator Max");
        let outcome = broadcast(&comm, tensor.clone(), is_odd.into());
        assert_refused(&comm, outcome, "rank 2 has the root 1");
        let outcome = match is_odd {
            true => all_gather(&comm, tensor),
            false => all_to_all(&comm, tensor),
        };
        assert_refused(&comm, outcome, "rank 2 has called `all_gather`");
        Ok(())
    });
}

#[test]
fn a_tensor_that_cannot_be_used_is_refused_on_every_rank() {
    simulate(2, |job| {
        let comm = connect(job)?;
        let tracked = rows(2, 0).set_require_grad(job.rank() == 1) * 2.0;
        let outcome = all_reduce(&comm, tracked.clone(), Sum);
        assert_refused(&comm, outcome, "on rank 1, autodiff tracks the tensor");
        all_reduce(&comm, tracked.inner(), Sum)?;

        let scheme = device().settings().quantization.scheme;
        let quantized = rows(2, 0).inner().quantize_dynamic(&scheme);
        assert_refused(&comm, all_gather(&comm, quantized), "dequantize()");

        let words = "dimension 0 is 3, which does not divide among 2 ranks";
        assert_refused(&comm, reduce_scatter(&comm, rows(3, 0), Sum), words);
        assert_refused(&comm, all_to_all(&comm, rows(3, 0)), words);
        Ok(())
    });
}

#[test]
fn a_call_that_nccl_refuses_leaves_the_communicator_usable() {
    simulate(2, |job| {
        let comm = connect(job)?;
        let error = broadcast(&comm, rows(1, 0), 2).unwrap_err();
        assert!(error.to_string().contains("no rank 2 among 2"), "{error}");
        let shorts = Tensor::<1, Int>::ones([2], (&device(), DType::I16));
        let error = all_reduce(&comm, shorts, Sum).unwrap_err();
        assert!(error.to_string().contains("i16"), "{error}");
        assert_usable(&comm);
        Ok(())
    });
}
