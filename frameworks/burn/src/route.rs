//! How a tensor's elements reach NCCL: in their own memory, or through the host.

use burn::tensor::kind::{Autodiff, Numeric};
use burn::tensor::{DType, Device, Shape, Tensor, TensorData};
use gpucomm_mesh::host;
use nccl::{Communicator, DataType, Dynamic, Shared};

use crate::call::Call;
use crate::{Error, Result};

/// The elements of a tensor, on the communicator's GPU.
pub(crate) type Elements = Dynamic<Shared<u8>>;

/// Adds a tensor to the arguments of `call`, and refuses the call if `comm` cannot reach it.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub(crate) fn describe(
    call: &mut Call,
    comm: &Communicator,
    name: &str,
    (shape, dtype, device): (&Shape, DType, &Device),
) {
    let (dims, dtype) = (shape.as_slice(), dtype.name());
    call.argument(format_args!("{name} of {dims:?} {dtype}"));
    #[cfg(feature = "cuda")]
    if let Some(problem) = crate::cuda::obstacle(comm, device) {
        call.refuse(format_args!("{name} {problem}"));
    }
}

/// Has `operation` fill a new tensor of `shape` from the elements of `tensor`, and waits for it. The
/// result is on the same device, and autodiff does not track it.
pub(crate) fn exchange<const D: usize, K: Numeric + Autodiff>(
    comm: &Communicator,
    tensor: Tensor<D, K>,
    shape: Shape,
    operation: impl FnOnce(&Elements, &mut Elements) -> nccl::Result<()>,
) -> Result<Tensor<D, K>> {
    let (device, len) = (tensor.device(), shape.num_elements());
    if len == 0 {
        return Ok(Tensor::empty(shape, (&device, tensor.dtype())));
    }
    // Rows may be padded on a GPU, so only a flat tensor is sure to be dense.
    let result = exchange_flat(comm, flatten(tensor), len, operation)?.reshape(shape);
    Ok(match device.gradient_checkpointing_strategy() {
        Some(strategy) => (result.autodiff()).with_gradient_checkpointing_strategy(strategy),
        None => result,
    })
}

/// The elements of a tensor that has some, in one dimension and without autodiff.
pub(crate) fn flatten<const D: usize, K: Autodiff>(tensor: Tensor<D, K>) -> Tensor<1, K> {
    tensor.inner().reshape([-1])
}

fn exchange_flat<K: Numeric>(
    comm: &Communicator,
    tensor: Tensor<1, K>,
    len: usize,
    operation: impl FnOnce(&Elements, &mut Elements) -> nccl::Result<()>,
) -> Result<Tensor<1, K>> {
    let (device, dtype) = (tensor.device(), tensor.dtype());
    let data_type = data_type(dtype)?;
    let run = |(src, dst)| -> nccl::Result<Shared<u8>> {
        let (src, mut dst) = (Dynamic::new(src, data_type)?, Dynamic::new(dst, data_type)?);
        operation(&src, &mut dst)?;
        comm.synchronize()?;
        Ok(dst.into_inner())
    };

    #[cfg(feature = "cuda")]
    if crate::cuda::ordinal(&device).is_some() {
        let result = Tensor::empty([len], (&device, dtype));
        let pin = |tensor: Tensor<1, K>| crate::cuda::pin(comm, tensor.into_dispatch());
        run(or_abort(comm, || Ok((pin(tensor)?, pin(result.clone())?)))?)?;
        return Ok(result);
    }

    let dst = run(or_abort(comm, || {
        let data = tensor.try_into_data().map_err(Error::tensor)?;
        let src = host::upload(comm, data.as_bytes())?.into();
        Ok((src, comm.stream().alloc_zeros(len * dtype.size())?.into()))
    })?)?;
    let data = TensorData::from_bytes_vec(host::download(comm, &dst)?, [len], dtype);
    Ok(Tensor::from_data(data, (&device, dtype)))
}

/// The ranks have agreed on the call by now, so they would wait for one that cannot prepare it.
fn or_abort<T>(comm: &Communicator, prepare: impl FnOnce() -> Result<T>) -> Result<T> {
    prepare().inspect_err(|_| {
        if comm.check().is_ok() {
            comm.abort();
        }
    })
}

fn data_type(dtype: DType) -> Result<DataType> {
    Ok(match dtype {
        DType::F64 => DataType::F64,
        DType::F32 | DType::Flex32 => DataType::F32,
        DType::F16 => DataType::F16,
        DType::BF16 => DataType::BF16,
        DType::I64 => DataType::I64,
        DType::I32 => DataType::I32,
        DType::I16 => DataType::I16,
        DType::I8 => DataType::I8,
        DType::U64 => DataType::U64,
        DType::U32 => DataType::U32,
        DType::U16 => DataType::U16,
        DType::U8 => DataType::U8,
        DType::Bool(_) | DType::QFloat(_) => {
            let problem = format_args!("NCCL has no element type for {}", dtype.name());
            return Err(Error::tensor(problem));
        }
    })
}
