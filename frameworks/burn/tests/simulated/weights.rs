use burn::module::{Module, Param, ParamId};
use burn::nn::{BatchNormConfig, LinearConfig};
use burn::optim::GradientsParams;
use burn::tensor::{Bool, Int, Tensor};
use gpucomm_burn::broadcast_module;
use gpucomm_testing::simulate;

use crate::support::{Net, assert_refused, connect, device, to_vec, values};

#[test]
fn every_rank_gets_the_weights_of_the_root() {
    simulate(3, |job| {
        let own = Net::new(job.rank());
        assert_eq!(values(&own) == values(&Net::new(1)), job.rank() == 1);
        let net = broadcast_module(&connect(job)?, own.clone(), 1)?;
        assert_eq!(values(&net), values(&Net::new(1)));
        assert_eq!(net.head.weight.id, own.head.weight.id);
        Ok(())
    });
}

#[test]
fn only_the_parameters_that_had_gradients_still_get_them() {
    simulate(2, |job| {
        let comm = connect(job)?;
        for device in [device(), device().gradient_checkpointing()] {
            let net = Net {
                hidden: LinearConfig::new(3, 5).init(&device).no_grad(),
                head: LinearConfig::new(5, 1).init(&device),
            };
            let net = broadcast_module(&comm, net, 0)?;
            let gradients = GradientsParams::from_grads(net.loss(0..4).backward(), &net);
            assert_eq!(gradients.len(), 2);
            assert!(gradients.get::<2>(net.head.weight.id).is_some());
        }
        // burn remembers what to train while a module has no autodiff.
        let net = broadcast_module(&comm, Net::new(0).valid(), 0)?.train();
        assert!(net.head.weight.is_require_grad());
        Ok(())
    });
}

#[derive(Module, Debug)]
struct Assorted {
    counts: Param<Tensor<1, Int>>,
    mask: Param<Tensor<2, Bool>>,
    quantized: Param<Tensor<2>>,
    empty: Param<Tensor<2>>,
}

impl Assorted {
    fn new(rank: usize) -> Self {
        let device = device().inner();
        let floats = Tensor::from_data([[1.0, -2.0, 3.0, rank as f32 + 4.0]], &device);
        let quantized = floats.quantize_dynamic(&device.settings().quantization.scheme);
        let mask = Tensor::from_data([[rank == 0, rank != 0]], &device);
        Self {
            counts: Param::initialized(ParamId::new(), Tensor::full([2], rank as i32, &device)),
            mask: Param::initialized(ParamId::new(), mask),
            quantized: Param::initialized(ParamId::new(), quantized),
            empty: Param::from_tensor(Tensor::zeros([0, 3], &device)),
        }
    }
}

#[test]
fn parameters_of_every_kind_are_broadcast() {
    simulate(2, |job| {
        let found = broadcast_module(&connect(job)?, Assorted::new(job.rank()), 1)?;
        let expected = Assorted::new(1);
        assert_eq!(found.counts.to_data(), expected.counts.to_data());
        assert_eq!(found.mask.to_data(), expected.mask.to_data());
        assert_eq!(found.quantized.to_data(), expected.quantized.to_data());
        assert_eq!(found.empty.dims(), [0, 3]);
        Ok(())
    });
}

#[test]
fn a_running_state_is_broadcast_with_its_last_update() {
    simulate(2, |job| {
        let norm = BatchNormConfig::new(1).with_momentum(0.5).init(&device());
        norm.forward(Tensor::<2>::full(
            [4, 1],
            2 + 6 * job.rank() as i32,
            &device(),
        ));
        let norm = broadcast_module(&connect(job)?, norm, 0)?;
        assert_eq!(to_vec(norm.running_mean.value_sync()), [1.0]);
        Ok(())
    });
}

#[test]
fn a_parameter_that_differs_is_named() {
    simulate(2, |job| {
        let (comm, rank) = (connect(job)?, job.rank());
        let outcome = broadcast_module(&comm, Net::with_width(0, 5 + rank), 0);
        let words = "rank 0 has the parameter `hidden.weight` of [3, 5] f32 where rank 1 has the \
                     parameter `hidden.weight` of [3, 6] f32";
        assert_refused(&comm, outcome, words);

        let outcome = broadcast_module(&comm, vec![Net::new(0); 1 + rank], 0);
        let words = "rank 0 has nothing more where rank 1 has the parameter `1.hidden.weight`";
        assert_refused(&comm, outcome, words);
        Ok(())
    });
}
