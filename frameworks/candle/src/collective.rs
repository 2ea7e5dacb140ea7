//! Collectives and packing as operations on tensors. No other file touches a tensor's storage.

use std::ops::Range;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CustomOp1, DType, Layout, Shape, Tensor, WithDType};
use gpucomm_mesh::host;
use nccl::cudarc::driver::{CudaSlice, CudaView};
use nccl::{Element, ReduceOp};

use crate::{Comm, Error, Result};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Call {
    /// Communicates nothing, and is there for its gradient.
    Copy,
    AllReduce(ReduceOp),
    Broadcast(usize),
    AllGather,
    ReduceScatter(ReduceOp),
    AllToAll,
    Send(usize),
    Recv(usize),
}

/// How the gradient of a call's input follows from that of its output.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Gradient {
    /// That depends on what the ranks do with the output, which only the caller knows.
    Unknown,
    Same,
    SumOfRanks,
    OwnPart,
}

pub(crate) struct Collective {
    pub comm: Comm,
    pub call: Call,
    pub gradient: Gradient,
    pub output: Shape,
}

/// Evaluates `$body` with `$T` as the element type of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_element!($dtype, $T => $body, U8 u8, U32 u32, I16 i16, I32 i32, I64 i64,
            F8E4M3 nccl::F8E4M3, BF16 nccl::bf16, F16 nccl::f16, F32 f32, F64 f64)
    };
    ($dtype:expr, $T:ident => $body:expr, $($name:ident $type:ty),*) => {
        match $dtype {
            $(DType::$name => {
                type $T = $type;
                $body
            })*
            other => Err(Error::usage(format!(
                "candle does not compute with {other:?}; communicate its bytes as U8"
            ))),
        }
    };
}

impl Collective {
    fn run<T: Element>(&self, src: &CudaView<T>) -> Result<CudaSlice<T>> {
        let comm = self.comm.communicator();
        // SAFETY: any bits are a valid element, and the call writes them all.
        let mut dst = unsafe { comm.stream().alloc(self.output.elem_count()) }?;
        match self.call {
            Call::Copy => comm.stream().memcpy_dtod(src, &mut dst)?,
            Call::AllReduce(op) => comm.all_reduce(src, &mut dst, op)?,
            Call::Broadcast(root) => {
                comm.broadcast((comm.rank() == root).then_some(src), &mut dst, root)?;
            }
            Call::AllGather => comm.all_gather(src, &mut dst)?,
            Call::ReduceScatter(op) => comm.reduce_scatter(src, &mut dst, op)?,
            Call::AllToAll => comm.all_to_all(src, &mut dst)?,
            Call::Send(peer) => comm.send(src, peer)?,
            Call::Recv(peer) => comm.recv(&mut dst, peer)?,
        }
        Ok(dst)
    }

    fn run_from_host<T: Element + WithDType>(
        &self,
        storage: &CpuStorage,
        layout: &Layout,
    ) -> Result<CpuStorage> {
        let comm = self.comm.communicator();
        let src = host::upload(comm, &storage.as_slice::<T>()?[elements(layout)])?;
        let dst = self.run(&src.as_view())?;
        Ok(T::to_cpu_storage_owned(host::download(comm, &dst)?))
    }

    #[cfg(feature = "cuda")]
    fn run_on_gpu<T: Element + candle_core::cuda::CudaDType>(
        &self,
        storage: &candle_core::CudaStorage,
        layout: &Layout,
    ) -> Result<candle_core::CudaStorage> {
        let src = storage.as_cuda_slice::<T>()?.slice(elements(layout));
        Ok(T::wrap_cuda_slice(self.run(&src)?, storage.device.clone()))
    }
}

/// Lays the elements of contiguous tensors of one type end to end. There is at least one. The result
/// has no gradient.
pub(crate) fn join(comm: &Comm, parts: &[Tensor]) -> Result<Tensor> {
    match comm.device() {
        // candle would launch a copy for each.
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(device) => {
            with_element!(parts[0].dtype(), T => join_on_gpu::<T>(comm, device, parts))
        }
        _ => {
            let flats = parts.iter().map(|it| it.detach().flatten_all());
            Ok(Tensor::cat(&flats.collect::<Result<Vec<_>, _>>()?, 0)?)
        }
    }
}

#[cfg(feature = "cuda")]
fn join_on_gpu<T: Element + candle_core::cuda::CudaDType>(
    comm: &Comm,
    device: &candle_core::CudaDevice,
    parts: &[Tensor],
) -> Result<Tensor> {
    use candle_core::Storage;

    let storages = Vec::from_iter(parts.iter().map(Tensor::storage_and_layout));
    let views = storages.iter().map(|(storage, layout)| match &**storage {
        Storage::Cuda(storage) => Ok(storage.as_cuda_slice::<T>()?.slice(elements(layout))),
        _ => Err(Error::usage("a gradient is not on the communicator's GPU")),
    });
    let whole =
        gpucomm_mesh::device::join(comm.communicator(), &views.collect::<Result<Vec<_>>>()?)?;
    let len = whole.len();
    let storage = Storage::Cuda(T::wrap_cuda_slice(whole, device.clone()));
    Ok(Tensor::from((storage, Shape::from(len))))
}

/// The input is contiguous. An empty view may begin past the end of its storage.
fn elements(layout: &Layout) -> Range<usize> {
    match layout.shape().elem_count() {
        0 => 0..0,
        len => layout.start_offset()..layout.start_offset() + len,
    }
}

impl CustomOp1 for Collective {
    fn name(&self) -> &'static str {
        "collective"
    }

    fn cpu_fwd(
        &self,
        storage: &CpuStorage,
        layout: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        let output = with_element!(storage.dtype(), T => self.run_from_host::<T>(storage, layout))?;
        Ok((output, self.output.clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        storage: &candle_core::CudaStorage,
        layout: &Layout,
    ) -> candle_core::Result<(candle_core::CudaStorage, Shape)> {
        let output = with_element!(storage.dtype(), T => self.run_on_gpu::<T>(storage, layout))?;
        Ok((output, self.output.clone()))
    }

    fn bwd(
        &self,
        input: &Tensor,
        _: &Tensor,
        grad: &Tensor,
    ) -> candle_core::Result<Option<Tensor>> {
        Ok(Some(match self.gradient {
            Gradient::Same => grad.clone(),
            Gradient::SumOfRanks => self.comm.all_reduce(grad, nccl::Sum)?,
            Gradient::OwnPart => {
                let rows = input.dim(0)?;
                grad.narrow(0, self.comm.rank() * rows, rows)?
            }
            Gradient::Unknown => Err(Error::usage(format!(
                "the loss depends on {:?}, which has no gradient; detach its input, or use the \
                 layers of `TensorParallel`",
                self.call
            )))?,
        }))
    }
}
