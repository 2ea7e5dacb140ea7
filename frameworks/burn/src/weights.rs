//! Giving all ranks the same weights.

use burn::module::{Module, ModuleMapper, Param, ParameterValue};
use burn::tensor::{Bool, DType, Int, Tensor, TensorData};
use nccl::Communicator;

use crate::call::Call;
use crate::collectives::broadcast_agreed;
use crate::{Error, Result, parameters};

const OPERATION: &str = "broadcast_module";

/// Gives every rank's module the parameters and running states that it has on `root`. Collective and
/// blocking.
///
/// Each parameter keeps its id and its device, and a frozen one stays frozen. Quantized parameters go
/// through the host on every back end.
///
/// # Errors
///
/// Returns [`Error::Usage`], with the parameter's path, if the ranks' parameters differ in path, shape
/// or type. It also fails as [`broadcast`](crate::broadcast) does.
///
/// # Examples
///
/// ```no_run
/// # fn example(comm: &nccl::Communicator, device: &burn::tensor::Device) -> gpucomm_burn::Result<()> {
/// let model = burn::nn::LinearConfig::new(784, 10).init(device); // differs on each rank
/// let model = gpucomm_burn::broadcast_module(comm, model, 0)?;
/// # Ok(()) }
/// ```
pub fn broadcast_module<M: Module>(comm: &Communicator, module: M, root: usize) -> Result<M> {
    let mut call = Call::new(OPERATION);
    call.argument(format_args!("the root {root}"));
    parameters::describe(&mut call, comm, &module);
    call.agree(comm)?;

    // A running state puts off its last update, which would later overwrite the broadcast. This is
    // the one call that applies it.
    drop(module.valid());
    let mut broadcast = Broadcast {
        comm,
        root,
        error: None,
    };
    let module = module.map(&mut broadcast);
    broadcast.error.map_or(Ok(module), Err)
}

struct Broadcast<'a> {
    comm: &'a Communicator,
    root: usize,
    /// A mapper cannot return an error, so it keeps the first and does nothing after it.
    error: Option<Error>,
}

impl Broadcast<'_> {
    fn replace<T: ParameterValue>(
        &mut self,
        param: Param<T>,
        receive: impl FnOnce(&Communicator, T, usize) -> Result<T>,
    ) -> Param<T> {
        if self.error.is_none() {
            match receive(self.comm, param.val(), self.root) {
                Ok(tensor) => return param.map(|_| tensor),
                Err(error) => self.error = Some(error),
            }
        }
        param
    }
}

impl ModuleMapper for Broadcast<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.replace(param, |comm, tensor, root| match tensor.dtype() {
            DType::QFloat(_) => broadcast_quantized(comm, tensor, root),
            _ if tensor.is_require_grad() => {
                Ok(broadcast_agreed(comm, tensor, root)?.require_grad())
            }
            _ => broadcast_agreed(comm, tensor, root),
        })
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.replace(param, broadcast_agreed)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.replace(param, |comm, tensor, root| {
            Ok(broadcast_agreed(comm, tensor.int(), root)?.bool())
        })
    }
}

/// Each back end lays out the values and their scales in its own way, so they travel as burn saves them.
fn broadcast_quantized<const D: usize>(
    comm: &Communicator,
    tensor: Tensor<D>,
    root: usize,
) -> Result<Tensor<D>> {
    let own = (comm.rank() == root).then(|| tensor.try_to_data());
    // A root that cannot read its tensor still takes part, so that the others get an error.
    let readable = own.as_ref().and_then(|own| own.as_ref().ok());
    let received = gpucomm_mesh::broadcast_value::<TensorData>(comm, readable, root);
    own.transpose().map_err(Error::tensor)?;
    let data = received.map_err(|error| Error::from_mesh(OPERATION, error))?;
    let dtype = data.dtype();
    Ok(Tensor::from_data(data, (&tensor.device(), dtype)))
}
