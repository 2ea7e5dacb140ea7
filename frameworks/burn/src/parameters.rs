//! The list of a module's parameters.
//!
//! burn draws each parameter's id at random, so ids differ between processes. Ranks match their
//! parameters by path, in the order in which the module visits them.

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, DType, Device, Int, Shape, Tensor};
use nccl::Communicator;

use crate::call::Call;
use crate::route;

/// A parameter, or a running state such as the mean of a batch norm.
pub(crate) struct Parameter {
    /// For messages, as in "the parameter `layers.0.weight`".
    pub(crate) name: String,
    pub(crate) id: ParamId,
    pub(crate) shape: Shape,
    pub(crate) dtype: DType,
    pub(crate) device: Device,
}

/// Lists the parameters of `module`, and adds them to the arguments of `call`.
pub(crate) fn describe(
    call: &mut Call,
    comm: &Communicator,
    module: &impl Module,
) -> Vec<Parameter> {
    let mut list = List::default();
    module.visit(&mut list);
    for it in &list.parameters {
        route::describe(call, comm, &it.name, (&it.shape, it.dtype, &it.device));
    }
    list.parameters
}

#[derive(Default)]
struct List {
    path: Vec<String>,
    parameters: Vec<Parameter>,
}

impl List {
    fn push<const D: usize, K: Basic>(&mut self, id: ParamId, tensor: &Tensor<D, K>) {
        self.parameters.push(Parameter {
            name: format!("the parameter `{}`", self.path.join(".")),
            id,
            shape: tensor.shape(),
            dtype: tensor.dtype(),
            device: tensor.device(),
        });
    }
}

impl ModuleVisitor for List {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.push(param.id, param);
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.push(param.id, param);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.push(param.id, param);
    }
}
