//! Single numbers that all ranks need on the host.

use nccl::{Arithmetic, Buffer, BufferMut, Communicator, DataType, Element};

use crate::device::enter;
use crate::host::{download, reduce};
use crate::{Error, Result};

/// The sum of every rank's `value`. Collective and blocking.
///
/// # Errors
///
/// Fails as [`Communicator::all_reduce`] and [`Communicator::synchronize`] do.
pub fn sum<T: Element>(comm: &Communicator, value: T) -> Result<T> {
    Ok(reduce(comm, &[value], nccl::Sum)?[0])
}

/// The greatest of every rank's `value`. Collective and blocking.
///
/// # Errors
///
/// Fails as [`sum`] does.
pub fn max<T: Element>(comm: &Communicator, value: T) -> Result<T> {
    Ok(reduce(comm, &[value], nccl::Max)?[0])
}

/// The Euclidean norm of gradients that are spread over the ranks. Every rank gets the same bits.
/// Collective and blocking.
///
/// Each rank has its own part of the `sharded` tensors. All ranks have the same `replicated` ones, which
/// count once. The squares are added in `f64`.
///
/// # Errors
///
/// Returns [`Error::Usage`] unless the tensors hold `f16`, `bf16`, `f32` or `f64`. It also fails as
/// [`sum`] does.
///
/// # Examples
///
/// ```no_run
/// # fn example(comm: &nccl::Communicator) -> gpucomm_mesh::Result<()> {
/// # let (weights, biases) = (comm.stream().alloc_zeros::<f32>(8)?, comm.stream().alloc_zeros::<f32>(8)?);
/// let norm = gpucomm_mesh::global_norm(comm, &[&weights], &[&biases])?;
/// let scale = (1.0 / norm).min(1.0);
/// # Ok(()) }
/// ```
pub fn global_norm<B: Buffer>(comm: &Communicator, sharded: &[B], replicated: &[B]) -> Result<f64> {
    use DataType::{BF16, F16, F32, F64};
    let (stream, kernels) = (enter(comm)?, comm.kernels()?);
    let mut total = stream.alloc_zeros::<f64>(1)?;
    let sum = total.lease_mut(stream)?;
    for (index, tensor) in sharded.iter().chain(replicated).enumerate() {
        let tensor = tensor.lease(stream)?;
        let (ends, data_type) = ((tensor.ptr(), sum.ptr()), tensor.data_type());
        if !matches!(data_type, F16 | BF16 | F32 | F64) {
            let problem = format!("a tensor holds {data_type}; give floats of at least 16 bits");
            return Err(Error::usage("global_norm", problem));
        }
        if index < sharded.len() || comm.rank() == 0 {
            let (squares, raw) = (Arithmetic::AddSquares, stream.cu_stream());
            // SAFETY: both buffers are leased to the stream, and have the types that the kernel needs.
            unsafe { kernels.apply(squares, ends, tensor.len(), data_type, raw) }?;
        }
    }
    drop(sum);
    comm.all_reduce_in_place(&mut total, nccl::Sum)?;
    Ok(download(comm, &total)?[0].sqrt())
}
