use std::ops::Range;

use burn::module::{Lora, Module, Param};
use burn::optim::{AdamConfig, GradientsParams, ModuleOptimizer, SgdConfig};
use burn::tensor::{DType, Tensor};
use gpucomm_burn::{average_gradients, broadcast_module};
use gpucomm_testing::simulate;

use crate::support::{Net, assert_close, assert_refused, connect, device, to_vec, values};

fn gradients(net: &Net, items: Range<usize>) -> GradientsParams {
    GradientsParams::from_grads(net.loss(items).backward(), net)
}

#[test]
fn ranks_train_as_one_rank_does_on_the_whole_batch() {
    // Adam would not notice a sum in place of the mean, and SGD has no state.
    let optimizers: [fn() -> ModuleOptimizer; 2] =
        [|| SgdConfig::new().init(), || AdamConfig::new().init()];
    for size in [1, 2, 4] {
        simulate(size, |job| {
            let (comm, share) = (connect(job)?, 8 / size);
            for new_optimizer in optimizers {
                let mut net = broadcast_module(&comm, Net::new(job.rank()), 0)?;
                let mut alone = Net::new(0);
                let (mut optimizer, mut optimizer_alone) = (new_optimizer(), new_optimizer());
                for first in (0..80).step_by(8) {
                    let start = first + job.rank() * share;
                    let own = gradients(&net, start..start + share);
                    let mean = average_gradients(&comm, &net, own)?;
                    net = optimizer.step(0.05, net, mean);
                    let whole = gradients(&alone, first..first + 8);
                    alone = optimizer_alone.step(0.05, alone, whole);
                }
                assert_close(&values(&net), &values(&alone));
                assert!(to_vec(net.loss(0..80)) < to_vec(Net::new(0).loss(0..80)));
                assert_eq!(
                    values(&broadcast_module(&comm, net.clone(), 0)?),
                    values(&net)
                );
            }
            Ok(())
        });
    }
}

#[test]
fn each_part_of_a_split_communicator_has_its_own_mean() {
    simulate(4, |job| {
        let part = job.rank() % 2;
        let comm = connect(job)?
            .split(Some(part), 0, &nccl::Config::default())?
            .unwrap();
        let (net, first) = (Net::new(0), 2 * part + comm.rank());
        let mean = average_gradients(&comm, &net, gradients(&net, first..first + 1))?;
        let expected = gradients(&net, 2 * part..2 * part + 2);
        let [mean, expected] = [mean, expected].map(|it| it.get::<2>(net.hidden.weight.id));
        assert_close(&to_vec(mean.unwrap()), &to_vec(expected.unwrap()));
        Ok(())
    });
}

fn parameter(len: usize, dtype: DType) -> Param<Tensor<1>> {
    Param::from_tensor(Tensor::zeros([len], (&device(), dtype)))
}

/// A gradient for `parameter` that is `value` everywhere.
fn give(gradients: &mut GradientsParams, parameter: &Param<Tensor<1>>, value: usize) {
    gradients.register(parameter.id, parameter.val().inner() + value as f32);
}

#[test]
fn an_unused_parameter_counts_as_zeros_unless_no_rank_used_it() {
    simulate(2, |job| {
        let comm = connect(job)?;
        let module = [2, 2, 2].map(|len| parameter(len, DType::F32));
        let mut own = GradientsParams::new();
        give(&mut own, &module[job.rank()], 4 + 2 * job.rank());
        let mean = average_gradients(&comm, &module, own)?;
        let mean = module.each_ref().map(|it| mean.get::<1>(it.id).map(to_vec));
        assert_eq!(mean, [Some(vec![2.0; 2]), Some(vec![3.0; 2]), None]);

        assert!(average_gradients(&comm, &module, GradientsParams::new())?.is_empty());
        let nothing: Vec<Net> = Vec::new();
        assert!(average_gradients(&comm, &nothing, GradientsParams::new())?.is_empty());
        Ok(())
    });
}

#[test]
fn gradients_of_mixed_types_keep_their_types() {
    simulate(2, |job| {
        use DType::{BF16, F16, F32, F64};
        let forms = [(1, F32), (2, BF16), (3, F32), (4, F16), (5, BF16), (6, F64)];
        let module = forms.map(|(len, dtype)| parameter(len, dtype));
        let mut own = GradientsParams::new();
        for (parameter, (len, _)) in module.iter().zip(forms) {
            give(&mut own, parameter, len + job.rank());
        }
        let mean = average_gradients(&connect(job)?, &module, own)?;
        for (parameter, (len, dtype)) in module.iter().zip(forms) {
            let mean = mean.get::<1>(parameter.id).unwrap();
            assert_eq!(mean.dtype(), dtype);
            assert_eq!(to_vec(mean), vec![len as f32 + 0.5; len]);
        }
        Ok(())
    });
}

#[test]
fn a_parameter_that_is_listed_twice_is_averaged_once() {
    simulate(2, |job| {
        let module = vec![parameter(2, DType::F32); 2];
        let mut own = GradientsParams::new();
        if job.rank() == 0 {
            give(&mut own, &module[0], 6);
        }
        let mean = average_gradients(&connect(job)?, &module, own)?;
        assert_eq!(mean.get::<1>(module[0].id).map(to_vec), Some(vec![3.0; 2]));
        Ok(())
    });
}

#[test]
fn gradients_that_do_not_fit_are_refused_on_every_rank() {
    simulate(2, |job| {
        let (comm, rank) = (connect(job)?, job.rank());
        let net = Net::with_width(0, 5 + rank);
        let outcome = average_gradients(&comm, &net, gradients(&net, 0..1));
        assert_refused(&comm, outcome, "`hidden.weight` of [3, 6] f32");

        let nets = [Net::new(0), Net::new(0)];
        let outcome = average_gradients(&comm, &nets[0], gradients(&nets[rank], 0..1));
        assert_refused(&comm, outcome, "on rank 1, 4 of the gradients belong to no");

        let mut own = gradients(&nets[0], 0..1);
        if rank == 1 {
            let id = nets[0].hidden.weight.id;
            own.register(id, own.get::<2>(id).unwrap().transpose());
        }
        let words = "on rank 1, the gradient of the parameter `hidden.weight` is [5, 3] f32";
        assert_refused(&comm, average_gradients(&comm, &nets[0], own), words);
        Ok(())
    });
}

#[test]
fn adapters_on_a_frozen_model_train_as_on_one_rank() {
    let adapted = |seed| {
        let net = Net::new(seed).apply_lora(Lora::new(2, 4.0));
        (values(&net), net)
    };
    simulate(2, |job| {
        let comm = connect(job)?;
        let mut net = broadcast_module(&comm, adapted(job.rank()).1, 0)?;
        let (before, mut alone) = adapted(0);
        let mut optimizers = [(); 2].map(|()| SgdConfig::new().init());
        for first in (0..6).step_by(2) {
            let own = gradients(&net, first + job.rank()..first + job.rank() + 1);
            let mean = average_gradients(&comm, &net, own)?;
            net = optimizers[0].step(0.05, net, mean);
            let whole = gradients(&alone, first..first + 2);
            alone = optimizers[1].step(0.05, alone, whole);
        }
        assert_close(&values(&net), &values(&alone));
        assert_ne!(values(&net), before);
        Ok(())
    });
}
