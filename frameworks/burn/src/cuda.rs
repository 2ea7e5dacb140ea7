//! The memory of a tensor of burn's CUDA back end. No other file knows of cubecl.
//!
//! cubecl does not expose its streams, so the host orders its work and NCCL's: [`pin`] waits for
//! burn, and the caller waits for the communicator before burn sees the result.

use std::sync::Mutex;

use burn::backend::{BackendTensor, DispatchDevice, DispatchTensor, DispatchTensorKind};
use burn::tensor::Device;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};
use cubecl::cuda::CudaRuntime;
use cubecl_runtime::runtime::Runtime;
use nccl::{Communicator, Shared};

use crate::{Error, Result};

/// The ordinal of the GPU, if `device` is of the CUDA back end.
pub(crate) fn ordinal(device: &Device) -> Option<usize> {
    match device.clone().inner().as_dispatch() {
        DispatchDevice::Cube(CubeDevice::Cuda(device)) => Some(device.index),
        _ => None,
    }
}

/// Why `comm` cannot reach the memory of `device`, with the remedy.
pub(crate) fn obstacle(comm: &Communicator, device: &Device) -> Option<String> {
    let (theirs, context) = (ordinal(device)?, comm.stream().context());
    let ours = context.ordinal();
    if theirs != ours {
        return Some(format!(
            "is on GPU {theirs} and the communicator on GPU {ours}; use `Device::cuda({ours})`"
        ));
    }
    let problem = "is in its GPU's primary context and the communicator is not; connect on a stream \
                   of `job.device()`";
    (!context.is_primary()).then(|| problem.to_owned())
}

/// Waits until burn has computed a tensor of one dimension, and returns its bytes. They are the
/// tensor's own unless it has a stride, which a new one from `Tensor::empty` does not.
pub(crate) fn pin(comm: &Communicator, tensor: DispatchTensor) -> Result<Shared<u8>> {
    let tensor = into_contiguous(resolve(tensor)?);
    if let Some(problem) = obstacle(comm, &Device::new(tensor.device.clone())) {
        return Err(Error::tensor(format_args!("it {problem}")));
    }
    // This also orders the calling thread's stream after the one that made the tensor, so it comes
    // before the wait.
    let memory = (tensor.client)
        .get_resource::<<CudaRuntime as Runtime>::Server>(tensor.handle.clone())
        .map_err(Error::tensor)?;
    cubecl::future::block_on(tensor.client.sync_buffers([&tensor.handle]))
        .map_err(Error::tensor)?;

    let len = tensor.meta.shape().num_elements() * tensor.elem_size();
    let (ptr, size) = (memory.resource().ptr, memory.resource().size);
    if size < len as u64 {
        let problem = format_args!("its memory has {size} bytes, and its shape needs {len}");
        return Err(Error::tensor(problem));
    }
    // While a handle to the tensor lives, burn does not compute in place in its memory.
    let owner = Mutex::new((tensor, memory));
    // SAFETY: `ptr` addresses at least `len` bytes of device memory in the communicator's context, as
    // checked above. cubecl neither frees nor moves them while the owner holds `memory`.
    Ok(unsafe { Shared::from_raw(comm.stream(), ptr, len, owner) })
}

/// Launches the operations that fusion has put off, and returns their result.
fn resolve(tensor: DispatchTensor) -> Result<CubeTensor> {
    match tensor.kind {
        DispatchTensorKind::Cube(BackendTensor::Float(it)) => {
            Ok(it.client.clone().resolve_tensor_float::<CubeBackend>(it))
        }
        DispatchTensorKind::Cube(BackendTensor::Int(it)) => {
            Ok(it.client.clone().resolve_tensor_int::<CubeBackend>(it))
        }
        _ => Err(Error::tensor("it holds no plain numbers on a GPU")),
    }
}
