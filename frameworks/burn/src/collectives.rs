//! Collectives on tensors.

use burn::tensor::kind::{Autodiff, Numeric};
use burn::tensor::{DType, Tensor};
use nccl::{Communicator, ReduceOp};

use crate::Result;
use crate::call::Call;
use crate::route::{self, exchange};

/// Combines the ranks' tensors element by element, and gives every rank the result. Collective and
/// blocking.
///
/// # Errors
///
/// Returns [`Error::Usage`](crate::Error::Usage) if the ranks' arguments differ, or if the tensor of
/// any rank is quantized, tracked by autodiff, or on another GPU than the communicator. It also fails
/// as [`Communicator::all_reduce`] and [`Communicator::synchronize`] do. A rank that cannot read its
/// tensor or allocate the result aborts the communicator, so that the others do not wait for it.
///
/// # Examples
///
/// ```no_run
/// # fn example(comm: &nccl::Communicator, loss: burn::Tensor<1>) -> gpucomm_burn::Result<()> {
/// let mean_loss = gpucomm_burn::all_reduce(comm, loss.inner(), nccl::Avg)?;
/// # Ok(()) }
/// ```
#[doc(alias = "ncclAllReduce")]
pub fn all_reduce<const D: usize, K: Numeric + Autodiff>(
    comm: &Communicator,
    tensor: Tensor<D, K>,
    op: ReduceOp,
) -> Result<Tensor<D, K>> {
    let mut call = describe("all_reduce", comm, &tensor);
    call.argument(format_args!("the operator {op:?}"));
    call.agree(comm)?;
    let shape = tensor.shape();
    exchange(comm, tensor, shape, |src, dst| {
        comm.all_reduce(src, dst, op)
    })
}

/// Gives every rank the tensor of `root`. The other ranks pass any tensor of the same shape and type.
/// Collective and blocking.
///
/// # Errors
///
/// Fails as [`all_reduce`] does, and if there is no rank `root`.
#[doc(alias = "ncclBroadcast")]
pub fn broadcast<const D: usize, K: Numeric + Autodiff>(
    comm: &Communicator,
    tensor: Tensor<D, K>,
    root: usize,
) -> Result<Tensor<D, K>> {
    let mut call = describe("broadcast", comm, &tensor);
    call.argument(format_args!("the root {root}"));
    call.agree(comm)?;
    broadcast_agreed(comm, tensor, root)
}

/// Gives every rank the tensors of all, joined along dimension 0 in rank order. Collective and
/// blocking.
///
/// # Errors
///
/// Fails as [`all_reduce`] does.
#[doc(alias = "ncclAllGather")]
pub fn all_gather<const D: usize, K: Numeric + Autodiff>(
    comm: &Communicator,
    tensor: Tensor<D, K>,
) -> Result<Tensor<D, K>> {
    describe("all_gather", comm, &tensor).agree(comm)?;
    let mut shape = tensor.shape();
    shape[0] *= comm.size();
    exchange(comm, tensor, shape, |src, dst| comm.all_gather(src, dst))
}

/// Combines the ranks' tensors element by element, and gives each rank its part of the result along
/// dimension 0. Collective and blocking.
///
/// # Errors
///
/// Fails as [`all_reduce`] does, and unless dimension 0 is a multiple of the number of ranks.
#[doc(alias = "ncclReduceScatter")]
pub fn reduce_scatter<const D: usize, K: Numeric + Autodiff>(
    comm: &Communicator,
    tensor: Tensor<D, K>,
    op: ReduceOp,
) -> Result<Tensor<D, K>> {
    let mut call = describe("reduce_scatter", comm, &tensor);
    call.argument(format_args!("the operator {op:?}"));
    let mut shape = tensor.shape();
    require_equal_parts(&mut call, shape[0], comm.size());
    call.agree(comm)?;
    shape[0] /= comm.size();
    exchange(comm, tensor, shape, |src, dst| {
        comm.reduce_scatter(src, dst, op)
    })
}

/// Cuts the tensor along dimension 0 into one part for each rank, and returns the parts that the
/// ranks had for this one, in rank order. Collective and blocking.
///
/// # Errors
///
/// Fails as [`reduce_scatter`] does.
#[doc(alias = "ncclAlltoAll")]
pub fn all_to_all<const D: usize, K: Numeric + Autodiff>(
    comm: &Communicator,
    tensor: Tensor<D, K>,
) -> Result<Tensor<D, K>> {
    let mut call = describe("all_to_all", comm, &tensor);
    let shape = tensor.shape();
    require_equal_parts(&mut call, shape[0], comm.size());
    call.agree(comm)?;
    exchange(comm, tensor, shape, |src, dst| comm.all_to_all(src, dst))
}

/// A broadcast whose arguments the ranks have already compared.
pub(crate) fn broadcast_agreed<const D: usize, K: Numeric + Autodiff>(
    comm: &Communicator,
    tensor: Tensor<D, K>,
    root: usize,
) -> Result<Tensor<D, K>> {
    let shape = tensor.shape();
    exchange(comm, tensor, shape, |src, dst| {
        comm.broadcast(Some(src), dst, root)
    })
}

fn describe<const D: usize, K: Numeric>(
    operation: &'static str,
    comm: &Communicator,
    tensor: &Tensor<D, K>,
) -> Call {
    let mut call = Call::new(operation);
    let form = (&tensor.shape(), tensor.dtype(), &tensor.device());
    route::describe(&mut call, comm, "a tensor", form);
    if matches!(tensor.dtype(), DType::QFloat(_)) {
        call.refuse("the tensor is quantized; pass `tensor.dequantize()`");
    }
    let as_floats = || Tensor::<D>::from_dispatch(tensor.clone().into_dispatch());
    if tensor.dtype().is_float() && as_floats().is_tracked() {
        call.refuse(
            "autodiff tracks the tensor, and no gradient flows through a collective; pass \
             `tensor.inner()`",
        );
    }
    call
}

fn require_equal_parts(call: &mut Call, rows: usize, ranks: usize) {
    if !rows.is_multiple_of(ranks) {
        call.refuse(format_args!(
            "dimension 0 is {rows}, which does not divide among {ranks} ranks; pad it to a multiple"
        ));
    }
}
