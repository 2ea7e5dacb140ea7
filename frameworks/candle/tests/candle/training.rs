use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, SGD, VarMap};
use gpucomm_candle::{DataParallel, ShardedAdamW};
use gpucomm_testing::simulate;

use crate::support::{CPU, Network, assert_close, assert_error, connect, random, values};

const MICRO_BATCHES: usize = 2;
const STEPS: usize = 6;
const MAX_NORM: f64 = 0.5;

/// In turn the optional variable is used by all ranks, by one in an early micro-batch, and by none.
fn loss(network: &Network, step: usize, rank: usize, micro: usize) -> Result<Tensor> {
    let uses_optional = [true, (rank, micro) == (0, 0), false][step % 3];
    Ok((network.loss(100 * step + 10 * rank + micro, uses_optional)? / MICRO_BATCHES as f64)?)
}

/// The clipped gradients of all ranks' batches from plain candle, and their norm before.
fn on_one_rank(network: &Network, step: usize, ranks: usize) -> Result<(GradStore, f64)> {
    let mut total = Tensor::new(0f32, CPU)?;
    for (rank, micro) in (0..ranks).flat_map(|rank| (0..MICRO_BATCHES).map(move |it| (rank, it))) {
        total = (total + (loss(network, step, rank, micro)? / ranks as f64)?)?;
    }
    let (mut store, variables) = (total.backward()?, network.0.all_vars());
    let elements = variables
        .iter()
        .filter_map(|it| store.get(it))
        .flat_map(values);
    let norm = elements.map(|it| it * it).sum::<f64>().sqrt();
    for variable in &variables {
        if let Some(gradient) = store.remove(variable) {
            store.insert(variable, (gradient * (MAX_NORM / norm).min(1.0))?);
        }
    }
    Ok((store, norm))
}

fn adamw() -> ParamsAdamW {
    ParamsAdamW {
        lr: 0.01,
        eps: 1e-4,
        weight_decay: 0.3,
        ..Default::default()
    }
}

#[test]
fn data_parallel_steps_are_those_of_one_rank() {
    for ranks in [1, 3] {
        simulate(ranks, |job| {
            let (network, alone) = (
                Network::new(job.rank(), DType::F32),
                Network::new(0, DType::F32),
            );
            let mut parallel = DataParallel::new(&connect(job)?, &network.0)?;
            assert_close(&network.flat(), &alone.flat(), 0.0);
            parallel.set_max_norm(MAX_NORM)?;
            let mut optimizers =
                [&network, &alone].map(|it| SGD::new(it.0.all_vars(), 0.5).unwrap());
            let mut was_clipped = false;
            for step in 0..STEPS {
                parallel.accumulate(&loss(&network, step, job.rank(), 0)?)?;
                let gradients = parallel.backward(&loss(&network, step, job.rank(), 1)?)?;
                assert_eq!(
                    gradients.get(&network.get("optional")).is_none(),
                    step % 3 == 2
                );
                optimizers[0].step(&gradients)?;

                let (gradients, norm) = on_one_rank(&alone, step, ranks)?;
                optimizers[1].step(&gradients)?;
                assert!((parallel.gradient_norm().unwrap() / norm - 1.0).abs() < 1e-4);
                assert_close(&network.flat(), &alone.flat(), 1e-5);
                was_clipped |= norm > MAX_NORM;
            }
            assert!(was_clipped);
            Ok(())
        });
    }
}

#[test]
fn sharded_steps_are_those_of_candles_adamw_on_one_rank() {
    for (ranks, dtype) in [(1, DType::F32), (3, DType::F64), (4, DType::F32)] {
        simulate(ranks, |job| {
            let (network, alone) = (Network::new(job.rank(), dtype), Network::new(0, dtype));
            let mut sharded = ShardedAdamW::new(&connect(job)?, &network.0, adamw())?;
            sharded.set_max_norm(MAX_NORM)?;
            let mut optimizer = AdamW::new(alone.0.all_vars(), adamw())?;
            for step in 0..STEPS {
                let rate = 0.01 / (step + 1) as f64;
                sharded.set_learning_rate(rate);
                optimizer.set_learning_rate(rate);
                sharded.accumulate(&loss(&network, step, job.rank(), 0)?)?;
                sharded.backward_step(&loss(&network, step, job.rank(), 1)?)?;

                let (gradients, norm) = on_one_rank(&alone, step, ranks)?;
                optimizer.step(&gradients)?;
                assert!((sharded.gradient_norm().unwrap() / norm - 1.0).abs() < 1e-4);
                assert_close(&network.flat(), &alone.flat(), 1e-5);
            }
            Ok(())
        });
    }
}

#[test]
fn gradients_of_16_bits_are_summed_in_32() {
    simulate(2, |job| {
        let network = Network(VarMap::new());
        network.insert("brain", &Tensor::ones(1, DType::BF16, CPU)?);
        network.insert("half", &Tensor::ones(1, DType::F16, CPU)?);
        network.insert("counter", &Tensor::new(job.rank() as u32 + 7, CPU)?);
        let mut parallel = DataParallel::new(&connect(job)?, &network.0)?;
        assert_eq!(values(&network.get("counter")), [7.0]);
        let loss = |brain: f64, half: f64| {
            let term = |name, factor: f64| (network.get(name) * factor)?.to_dtype(DType::F32);
            term("brain", brain)? + term("half", half)?
        };
        // In `bf16` 256 + 1 is 256, and in `f16` the second sum overflows.
        for (brain, half) in [(256.0, 60_000.0), (1.0, 60_000.0), (1.0, -60_000.0)] {
            parallel.accumulate(&loss(brain, half)?)?;
        }
        let gradients = parallel.backward(&loss(0.0, 0.0)?)?;
        for (name, sum) in [("brain", 258.0), ("half", 60_000.0)] {
            let gradient = gradients.get(&network.get(name)).unwrap();
            assert_eq!(
                (gradient.dtype(), values(gradient)),
                (network.get(name).dtype(), vec![sum])
            );
        }
        Ok(())
    });
}

#[test]
fn master_weights_keep_steps_that_are_too_small_for_bf16() {
    simulate(2, |job| {
        let network = Network(VarMap::new());
        network.insert("weight", &Tensor::ones(600, DType::BF16, CPU)?);
        let params = ParamsAdamW {
            lr: 1.0 / 1024.0,
            weight_decay: 0.0,
            ..Default::default()
        };
        let mut sharded = ShardedAdamW::new(&connect(job)?, &network.0, params)?;
        for _ in 0..16 {
            sharded.backward_step(&network.get("weight").to_dtype(DType::F32)?.sum_all()?)?;
        }
        assert_eq!(values(&network.get("weight")), [1.0 - 16.0 / 1024.0; 600]);
        Ok(())
    });
}

#[test]
fn four_ranks_each_keep_a_quarter_of_the_state() {
    simulate(4, |job| {
        let comm = connect(job)?;
        for (dtype, floats) in [(DType::F32, 2), (DType::BF16, 3)] {
            let network = Network(VarMap::new());
            network.insert("weight", &random(0, 4096).to_dtype(dtype)?);
            let sharded = ShardedAdamW::new(&comm, &network.0, adamw())?;
            assert_eq!(sharded.state_bytes(), floats * size_of::<f32>() * 1024);
        }
        Ok(())
    });
}

#[test]
fn a_variable_that_differs_is_named_on_every_rank_and_no_weight_changes() {
    simulate(3, |job| {
        let comm = connect(job)?;
        for (name, value, words) in [
            (
                "second",
                random(0, (101, 6)),
                ["`second` is F32 [101, 6] on rank 2", "[101, 5] on rank 0"],
            ),
            (
                "extra",
                random(0, 1),
                ["`extra` is F32 [1] on rank 2", "missing on rank 0"],
            ),
        ] {
            let network = Network::new(job.rank(), DType::F32);
            if job.rank() == 2 {
                network.insert(name, &value);
            }
            let before = network.flat();
            assert_error(DataParallel::new(&comm, &network.0), &words);
            assert_close(&network.flat(), &before, 0.0);
        }
        assert_error(
            DataParallel::new(&comm, &VarMap::new()),
            &["build the model first"],
        );
        Ok(())
    });
}

#[test]
fn a_variable_that_comes_late_is_not_trained_alone() {
    simulate(2, |job| {
        let comm = connect(job)?;
        for name in ["late", "first"] {
            let network = Network::new(0, DType::F32);
            let mut parallel = DataParallel::new(&comm, &network.0)?;
            assert_error(parallel.set_max_norm(f64::NAN), &["above zero"]);
            network.insert(name, &random(0, (7, 101)));
            assert_error(
                parallel.backward(&network.loss(0, true)?),
                &["added or replaced"],
            );
        }
        Ok(())
    });
}

#[test]
fn weights_that_are_set_between_steps_replace_their_masters() {
    simulate(2, |job| {
        let network = Network(VarMap::new());
        network.insert("weight", &Tensor::ones(600, DType::BF16, CPU)?);
        let params = ParamsAdamW {
            lr: 0.5,
            weight_decay: 0.0,
            ..Default::default()
        };
        let mut sharded = ShardedAdamW::new(&connect(job)?, &network.0, params)?;
        network.0.all_vars()[0].set(&(network.get("weight") * 8.0)?)?;
        sharded.backward_step(&network.get("weight").to_dtype(DType::F32)?.sum_all()?)?;
        assert_eq!(values(&network.get("weight")), [7.5; 600]);
        Ok(())
    });
}

#[test]
fn an_average_has_the_shape_of_its_variable_and_keeps_no_graph() {
    simulate(2, |job| {
        let shapes: [&[usize]; 5] = [&[], &[1], &[5], &[1, 1], &[2, 3, 4]];
        let (network, mut loss) = (Network(VarMap::new()), Tensor::new(0f32, CPU)?);
        for (seed, shape) in shapes.into_iter().enumerate() {
            network.insert(&seed.to_string(), &random(seed, shape));
        }
        let mut parallel = DataParallel::new(&connect(job)?, &network.0)?;
        for variable in network.0.all_vars() {
            loss = (loss + variable.sqr()?.sum_all()? * (1 + job.rank()) as f64)?;
        }
        let gradients = parallel.backward(&loss)?;
        for variable in network.0.all_vars() {
            let gradient = gradients.get(&variable).unwrap();
            assert_close(gradient, &variable.affine(3.0, 0.0)?, 1e-6);
            assert!(!gradient.track_op());
        }
        Ok(())
    });
}

#[test]
fn a_model_that_fills_several_buckets_keeps_its_gradients_apart() {
    simulate(2, |job| {
        let (network, lengths) = (
            Network(VarMap::new()),
            [("a", 3), ("b", 1 << 23), ("c", 5), ("d", 0)],
        );
        for (name, len) in lengths {
            network.insert(name, &Tensor::zeros(len, DType::F32, CPU)?);
        }
        let mut parallel = DataParallel::new(&connect(job)?, &network.0)?;
        let term = |at: usize| network.get(lengths[at].0).sum_all()? * (at + 2 * job.rank()) as f64;
        let gradients = parallel.backward(&((term(0)? + term(1)?)? + term(2)?)?)?;
        for (at, (name, len)) in lengths[..3].iter().enumerate() {
            let gradient = gradients
                .get(&network.get(name))
                .unwrap()
                .to_vec1::<f32>()?;
            assert!(gradient == vec![at as f32 + 1.0; *len], "{name}");
        }
        Ok(())
    });
}

/// `first` also goes by the name `tied`, as an embedding does that is the last layer too.
fn tied_network() -> Network {
    let network = Network::new(0, DType::F32);
    let mut variables = network.0.data().lock().unwrap();
    let first = variables["first"].clone();
    variables.insert("tied".into(), first);
    drop(variables);
    network
}

#[test]
fn a_variable_with_two_names_trains_as_one_with_one() {
    simulate(2, |job| {
        let comm = connect(job)?;
        let train = |network: Network| {
            let mut parallel = DataParallel::new(&comm, &network.0)?;
            parallel.set_max_norm(f64::INFINITY)?;
            let gradients = parallel.backward(&network.loss(job.rank(), true)?)?;
            let gradient = gradients.get(&network.get("first")).unwrap().clone();
            let mut sharded = ShardedAdamW::new(&comm, &network.0, adamw())?;
            sharded.backward_step(&network.loss(job.rank(), true)?)?;
            anyhow::Ok((gradient, parallel.gradient_norm(), network.flat()))
        };
        let (tied, plain) = (train(tied_network())?, train(Network::new(0, DType::F32))?);
        assert_close(&tied.0, &plain.0, 0.0);
        assert_eq!(tied.1, plain.1);
        assert_close(&tied.2, &plain.2, 0.0);
        Ok(())
    });
}

#[test]
fn a_variable_that_is_tied_on_some_ranks_only_is_named() {
    simulate(2, |job| {
        let network = tied_network();
        if job.rank() == 1 {
            network.insert("tied", &random(0, (7, 101)));
        }
        assert_error(
            DataParallel::new(&connect(job)?, &network.0),
            &["`tied` is F32 [7, 101] on rank 1", "`first` on rank 0"],
        );
        Ok(())
    });
}
