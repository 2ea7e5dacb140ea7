//! Collectives on tensors.

use candle_core::{DType, Device, Shape, Tensor};
use nccl::{Communicator, Job, ReduceOp};

use crate::collective::{Call, Collective, Gradient};
use crate::{Error, Result};

/// A communicator for the tensors of one candle device.
///
/// Each call returns a new tensor, and takes one of any layout. On a GPU it is enqueued on the
/// device's stream, like candle's own operations. On `Device::Cpu` it copies through the rank's GPU
/// and blocks. The results have no gradient, so a backward pass through one is an error.
///
/// # Common errors
///
/// A call returns [`Error::Usage`] for a tensor on another device, and [`Error::Nccl`] if the
/// [`Communicator`]'s method of that name fails.
#[derive(Clone, Debug)]
pub struct Comm {
    communicator: Communicator,
    device: Device,
}

impl Comm {
    /// Connects all ranks of `job`. Collective and blocking.
    ///
    /// # Errors
    ///
    /// Fails as [`Communicator::connect`] and [`new`](Self::new) do.
    pub fn connect(job: &Job, device: &Device) -> Result<Self> {
        let stream = match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => device.cuda_stream(),
            _ => job.device().map_err(nccl::Error::from)?.per_thread_stream(),
        };
        Self::new(&Communicator::connect(job, &stream)?, device)
    }

    /// Uses a communicator that exists, such as one of a [`Mesh`](crate::Mesh).
    ///
    /// # Errors
    ///
    /// Fails unless `device` is the communicator's GPU or the CPU.
    pub fn new(communicator: &Communicator, device: &Device) -> Result<Self> {
        let communicator = match device {
            Device::Cpu => communicator.clone(),
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => communicator.with_stream(&device.cuda_stream())?,
            _ => {
                return Err(Error::usage(format!(
                    "{device:?} is not supported; use the CPU, or a GPU with the feature `cuda` of \
                     gpucomm-candle"
                )));
            }
        };
        let device = device.clone();
        Ok(Self {
            communicator,
            device,
        })
    }

    /// This rank's number, in `0..size`.
    pub fn rank(&self) -> usize {
        self.communicator.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.communicator.size()
    }

    /// The device whose tensors it takes.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The communicator underneath, on the device's stream.
    pub fn communicator(&self) -> &Communicator {
        &self.communicator
    }

    /// Waits for the device's work. Call it before you read a result on the host, since candle's own
    /// waits cannot return the failure of a peer.
    ///
    /// # Errors
    ///
    /// Fails as [`Communicator::synchronize`] does.
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.communicator.synchronize()?)
    }

    /// Combines the ranks' tensors, element by element.
    ///
    /// # Errors
    ///
    /// See the [common errors](Self#common-errors).
    pub fn all_reduce(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
        self.call(tensor, Call::AllReduce(op), Gradient::Unknown)
    }

    /// Gives every rank the tensor of `root`. The others' tensors give only the shape and the type.
    ///
    /// # Errors
    ///
    /// See the [common errors](Self#common-errors).
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Result<Tensor> {
        self.call(tensor, Call::Broadcast(root), Gradient::Unknown)
    }

    /// Joins the ranks' tensors along the first dimension. Scalars give a vector.
    ///
    /// # Errors
    ///
    /// See the [common errors](Self#common-errors).
    pub fn all_gather(&self, tensor: &Tensor) -> Result<Tensor> {
        self.call(tensor, Call::AllGather, Gradient::Unknown)
    }

    /// Combines the ranks' tensors, and gives each rank its part of the first dimension.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] unless the ranks divide that dimension. See also the
    /// [common errors](Self#common-errors).
    pub fn reduce_scatter(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
        self.call(tensor, Call::ReduceScatter(op), Gradient::Unknown)
    }

    /// Sends each rank its part of the first dimension, and joins the parts that arrive.
    ///
    /// # Errors
    ///
    /// Fails as [`reduce_scatter`](Self::reduce_scatter) does.
    pub fn all_to_all(&self, tensor: &Tensor) -> Result<Tensor> {
        self.call(tensor, Call::AllToAll, Gradient::Unknown)
    }

    /// Sends a tensor to `peer`. Later work waits until the peer has received it.
    ///
    /// # Errors
    ///
    /// See the [common errors](Self#common-errors).
    pub fn send(&self, tensor: &Tensor, peer: usize) -> Result<()> {
        self.call(tensor, Call::Send(peer), Gradient::Unknown)
            .map(drop)
    }

    /// Receives a tensor from `peer`.
    ///
    /// # Errors
    ///
    /// See the [common errors](Self#common-errors).
    pub fn recv(&self, shape: impl Into<Shape>, dtype: DType, peer: usize) -> Result<Tensor> {
        let blank = Tensor::zeros(shape, dtype, &self.device)?;
        self.call(&blank, Call::Recv(peer), Gradient::Unknown)
    }

    pub(crate) fn call(&self, tensor: &Tensor, call: Call, gradient: Gradient) -> Result<Tensor> {
        self.check_device("the tensor", tensor)?;
        let (mut dims, size) = (tensor.dims().to_vec(), self.size());
        match (call, dims.first_mut()) {
            (Call::Send(_), _) => dims = vec![0],
            (Call::AllGather, None) => dims = vec![size],
            (Call::AllGather, Some(rows)) => *rows *= size,
            (Call::ReduceScatter(_), Some(rows)) if rows.is_multiple_of(size) => *rows /= size,
            (Call::AllToAll, Some(rows)) if rows.is_multiple_of(size) => {}
            (Call::ReduceScatter(_) | Call::AllToAll, _) => {
                return Err(Error::usage(format!(
                    "a tensor of shape {dims:?} cannot be cut among {size} ranks; pad its first \
                     dimension to a multiple of {size}"
                )));
            }
            _ => {}
        }
        Ok(self.contiguous(tensor)?.apply_op1(Collective {
            comm: self.clone(),
            call,
            gradient,
            output: dims.into(),
        })?)
    }

    fn contiguous(&self, tensor: &Tensor) -> Result<Tensor> {
        // candle has no kernel that copies these types with strides.
        let lacks_kernel = matches!(tensor.dtype(), DType::I16 | DType::I32 | DType::F8E4M3);
        if lacks_kernel && self.device.is_cuda() && !tensor.is_contiguous() {
            self.synchronize()?;
            let on_host = tensor.to_device(&Device::Cpu)?.contiguous()?;
            return Ok(on_host.to_device(&self.device)?);
        }
        Ok(tensor.contiguous()?)
    }

    pub(crate) fn check_device(&self, what: &str, tensor: &Tensor) -> Result<()> {
        match tensor.device().same_device(&self.device) {
            true => Ok(()),
            false => Err(Error::usage(format!(
                "{what} is on {:?}, and the communicator on {:?}; make it on `comm.device()`",
                tensor.device(),
                self.device
            ))),
        }
    }

    /// Fails on every rank if `outcome` is an error on any. Collective and blocking.
    pub(crate) fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        let own = outcome.as_ref().err().map(Error::to_string);
        let problems = gpucomm_mesh::gather_values(&self.communicator, &own)?;
        let value = outcome?;
        let mut problems = problems.into_iter().enumerate();
        match problems.find_map(|(rank, problem)| Some((rank, problem?))) {
            None => Ok(value),
            Some((rank, problem)) => Err(Error::usage(format!(
                "on rank {rank} of `{}`: {problem}",
                self.communicator.name()
            ))),
        }
    }
}
