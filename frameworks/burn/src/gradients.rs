//! Averaging gradients over the ranks.

use std::collections::HashMap;

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{Shape, Tensor};
use gpucomm_mesh::host;
use nccl::Communicator;

use crate::Result;
use crate::call::Call;
use crate::parameters::{self, Parameter};
use crate::route::{exchange, flatten};

/// The most that one all-reduce takes, unless a single gradient is larger. It is large because each
/// makes the host wait twice, and bounded because each needs twice its size in spare memory.
const BUCKET_BYTES: usize = 64 << 20;

/// Gradients in one dimension, each with the shape that it had.
type Flat = HashMap<ParamId, (Tensor<1>, Shape)>;

/// Replaces each of a module's gradients by its mean over the ranks. Collective and blocking.
///
/// A rank that has no gradient for a parameter counts as zeros, and gets the mean too. A parameter
/// that no rank has used gets no gradient, so the optimizer leaves it alone.
///
/// # Errors
///
/// Returns [`Error::Usage`](crate::Error::Usage) if the ranks' parameters differ in path, shape or
/// type, if a module is on several devices, or if a gradient does not fit a parameter of `module`. It
/// also fails as [`all_reduce`](crate::all_reduce) does.
///
/// # Examples
///
/// ```no_run
/// # use burn::optim::{GradientsParams, ModuleOptimizer};
/// # fn example(
/// #     comm: &nccl::Communicator,
/// #     mut model: burn::nn::Linear,
/// #     optimizer: &mut ModuleOptimizer,
/// #     loss: burn::Tensor<1>,
/// # ) -> gpucomm_burn::Result<()> {
/// let gradients = GradientsParams::from_grads(loss.backward(), &model);
/// let gradients = gpucomm_burn::average_gradients(comm, &model, gradients)?;
/// model = optimizer.step(0.01, model, gradients);
/// # Ok(()) }
/// ```
pub fn average_gradients(
    comm: &Communicator,
    module: &impl Module,
    gradients: GradientsParams,
) -> Result<GradientsParams> {
    let mut call = Call::new("average_gradients");
    let parameters = parameters::describe(&mut call, comm, module);
    let mut take = Take(gradients, Flat::new());
    module.visit(&mut take);
    let Take(strangers, mut flat) = take;
    if !strangers.is_empty() {
        call.refuse(format_args!(
            "{} of the gradients belong to no parameter of the module; pass the module that they \
             were taken from",
            strangers.len()
        ));
    }
    let own: Vec<_> = (parameters.iter())
        .map(|parameter| flat.remove(&parameter.id))
        .collect();
    for (parameter, gradient) in parameters.iter().zip(&own) {
        check_fit(&mut call, &parameters[0], parameter, gradient.as_ref());
    }
    call.agree(comm)?;

    let is_used: Vec<u8> = own.iter().map(|it| it.is_some().into()).collect();
    let is_used = host::reduce(comm, &is_used, nccl::Max)?;
    let used = (parameters.iter().zip(own).zip(is_used))
        .filter(|&(_, is_used)| is_used != 0)
        .map(|((parameter, own), _)| (parameter, own.map(|(gradient, _)| gradient)));
    let mut means = Flat::new();
    for bucket in into_buckets(used) {
        average(comm, bucket, &mut means)?;
    }

    let mut restore = Restore(means, GradientsParams::new());
    module.visit(&mut restore);
    Ok(restore.1)
}

/// Refuses what would make burn panic when it joins the gradients, or make the ranks' buckets differ.
fn check_fit(
    call: &mut Call,
    first: &Parameter,
    parameter: &Parameter,
    gradient: Option<&(Tensor<1>, Shape)>,
) {
    let name = &parameter.name;
    if parameter.device != first.device {
        call.refuse(format_args!(
            "{name} is on another device than {}; keep the module on one device",
            first.name
        ));
    }
    if let Some((gradient, shape)) = gradient
        && (shape, gradient.dtype(), &gradient.device())
            != (&parameter.shape, parameter.dtype, &parameter.device)
    {
        call.refuse(format_args!(
            "the gradient of {name} is {:?} {} on {:?}; give it the parameter's shape, type and device",
            shape.as_slice(),
            gradient.dtype().name(),
            gradient.device()
        ));
    }
}

/// Parameters of one type, each with this rank's gradient if it has one.
type Bucket<'a> = Vec<(&'a Parameter, Option<Tensor<1>>)>;

fn into_buckets<'a>(
    gradients: impl Iterator<Item = (&'a Parameter, Option<Tensor<1>>)>,
) -> Vec<Bucket<'a>> {
    let mut buckets: Vec<Bucket<'a>> = Vec::new();
    // For each type, the index of its last bucket and the bytes in it.
    let mut open = HashMap::new();
    for (parameter, gradient) in gradients {
        let bytes = parameter.shape.num_elements() * parameter.dtype.size();
        let (index, filled) = open.entry(parameter.dtype).or_insert((buckets.len(), 0));
        if *filled > 0 && *filled + bytes > BUCKET_BYTES {
            (*index, *filled) = (buckets.len(), 0);
        }
        if *index == buckets.len() {
            buckets.push(Bucket::new());
        }
        buckets[*index].push((parameter, gradient));
        *filled += bytes;
    }
    buckets
}

fn average(comm: &Communicator, bucket: Bucket<'_>, means: &mut Flat) -> Result<()> {
    let (parameters, gradients): (Vec<_>, Vec<_>) = (bucket.into_iter())
        .map(|(it, gradient)| {
            let (len, device) = (it.shape.num_elements(), it.device.clone().inner());
            let zeros = || Tensor::zeros([len], (&device, it.dtype));
            (it, gradient.unwrap_or_else(zeros))
        })
        .unzip();
    let joined = Tensor::cat(gradients, 0);
    let shape = joined.shape();
    let joined = exchange(comm, joined, shape, |src, dst| {
        comm.all_reduce(src, dst, nccl::Avg)
    })?;
    let mut start = 0;
    for Parameter { id, shape, .. } in parameters {
        let mean = joined.clone().narrow(0, start, shape.num_elements());
        means.insert(*id, (mean, shape.clone()));
        start += shape.num_elements();
    }
    Ok(())
}

/// Moves a module's gradients out of burn's container, which needs each one's number of dimensions.
struct Take(GradientsParams, Flat);

impl ModuleVisitor for Take {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(gradient) = self.0.remove::<D>(param.id)
            && let shape = gradient.shape()
            && shape.num_elements() > 0
        {
            self.1.insert(param.id, (flatten(gradient), shape));
        }
    }
}

/// Moves them back.
struct Restore(Flat, GradientsParams);

impl ModuleVisitor for Restore {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some((gradient, shape)) = self.0.remove(&param.id) {
            self.1.register::<D>(param.id, gradient.reshape(shape));
        }
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::{DType, Device};

    use super::*;

    #[test]
    fn a_bucket_has_one_type_and_is_too_large_only_for_a_single_gradient() {
        use DType::{BF16, F32};
        let mib = [
            (70, F32),
            (30, F32),
            (60, BF16),
            (34, F32),
            (1, F32),
            (4, BF16),
        ];
        let parameters = mib.map(|(mib, dtype)| Parameter {
            name: mib.to_string(),
            id: ParamId::new(),
            shape: Shape::new([(mib << 20) / dtype.size()]),
            dtype,
            device: Device::flex(),
        });
        let names: Vec<Vec<&str>> = (into_buckets(parameters.iter().map(|it| (it, None))).iter())
            .map(|bucket| bucket.iter().map(|(it, _)| it.name.as_str()).collect())
            .collect();
        assert_eq!(names, [&["70"][..], &["30", "34"], &["60", "4"], &["1"]]);
    }
}
