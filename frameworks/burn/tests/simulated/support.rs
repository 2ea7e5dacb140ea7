//! A model and checks that the tests share.

use std::fmt::Debug;

use burn::module::{Module, ModuleVisitor, Param};
use burn::nn::{Linear, LinearConfig};
use burn::tensor::{Device, Tensor};
use gpucomm_burn::Error;
use nccl::{Communicator, Job};

pub fn connect(job: &Job) -> nccl::Result<Communicator> {
    Communicator::connect(job, &job.device()?.new_stream()?)
}

pub fn device() -> Device {
    Device::flex().autodiff()
}

#[derive(Module, Debug)]
pub struct Net {
    pub hidden: Linear,
    pub head: Linear,
}

impl Net {
    pub fn new(seed: usize) -> Self {
        Self::with_width(seed, 5)
    }

    pub fn with_width(seed: usize, width: usize) -> Self {
        let device = device();
        device.seed(seed as u64);
        let net = Self {
            hidden: LinearConfig::new(3, width).init(&device),
            head: LinearConfig::new(width, 1).init(&device),
        };
        // burn draws weights at their first use, which must come before the next seed.
        values(&net);
        net
    }

    /// The mean squared error on these items of an endless data set.
    pub fn loss(&self, items: impl IntoIterator<Item = usize>) -> Tensor<1> {
        let device = self.head.weight.device();
        let row = |item| [0.7, 1.3, 2.9].map(|rate| (rate * (item + 1) as f32).sin());
        let rows = (items.into_iter()).map(|item| Tensor::from_data([row(item)], &device));
        let inputs = Tensor::<2>::cat(rows.collect(), 0);
        let outputs = self
            .head
            .forward(self.hidden.forward(inputs.clone()).tanh());
        (outputs - inputs.sum_dim(1)).square().mean()
    }
}

pub fn to_vec<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.dequantize().into_data().iter().collect()
}

/// All floats of a module, in its own order.
pub fn values(module: &impl Module) -> Vec<f32> {
    struct Values(Vec<f32>);

    impl ModuleVisitor for Values {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.extend(to_vec(param.val()));
        }
    }

    let mut values = Values(Vec::new());
    module.visit(&mut values);
    values.0
}

#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32]) {
    let is_close = |(a, b): (&f32, &f32)| (a - b).abs() < 1e-5;
    assert!(
        found.len() == expected.len() && found.iter().zip(expected).all(is_close),
        "found {found:?}, expected {expected:?}"
    );
}

/// Checks that a call was refused with these words, and has left the communicator usable.
#[track_caller]
pub fn assert_refused<T: Debug>(comm: &Communicator, outcome: Result<T, Error>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(matches!(error, Error::Usage { .. }), "{error:?}");
    assert!(error.to_string().contains(words), "{error}");
    assert_usable(comm);
}

#[track_caller]
pub fn assert_usable(comm: &Communicator) {
    let one = Tensor::<1>::ones([1], &device());
    let sum = gpucomm_burn::all_reduce(comm, one, nccl::Sum).unwrap();
    assert_eq!(to_vec(sum), [comm.size() as f32]);
}
