//! The GPU's side of some buckets: their memory, the copies in and out, and the collectives.

use cudarc::driver::{CudaStream, result};
use gpucomm_bootstrap::backend;
use gpucomm_buffer::stream::{Marker, bind};
use gpucomm_buffer::{Buffer, BufferMut, DataType, Lease, Shared, Untyped};

use super::layout::{Extent, Layout};
use crate::kernels::{Arithmetic, Kernels, Transfer};
use crate::ops::{Args, same_type};
use crate::{Communicator, Error, ReduceOp, Result};

#[derive(Debug)]
pub(super) struct Flat {
    pub comm: Communicator,
    side: Communicator,
    op: ReduceOp,
    /// Its home is the stream of `comm`.
    pub memory: Shared<u8>,
    base: u64,
    pub layout: Layout,
    kernels: Kernels,
    /// How many buckets have been launched since the last join.
    launched: usize,
    /// Whether the side stream has been given work since then.
    is_forked: bool,
    /// Where the side stream takes over, and then where the last bucket ends.
    marker: Marker,
}

#[derive(Clone, Copy)]
pub(super) enum Way {
    In,
    Out,
}

impl Flat {
    /// `memory` holds all of `layout`, is aligned for its types, and is at home on the stream of `comm`.
    pub fn new(
        comm: &Communicator,
        memory: Shared<u8>,
        layout: Layout,
        op: ReduceOp,
    ) -> Result<Self> {
        let base = memory.lease(comm.stream())?.ptr();
        Ok(Self {
            kernels: comm.kernels()?,
            side: comm.side()?,
            marker: Marker::new(&comm.core.context)?,
            base,
            comm: comm.clone(),
            op,
            memory,
            layout,
            launched: 0,
            is_forked: false,
        })
    }

    /// Runs `work`, which uses the memory on the communicator's stream.
    pub fn with_stream<R>(
        &self,
        name: &'static str,
        work: impl FnOnce(Args<'_>) -> Result<R>,
    ) -> Result<R> {
        let (comm, args) = (&self.comm, Args::new(&self.comm, name)?);
        if args.capture.is_some() {
            args.read(&self.memory).map(drop)?;
            return work(args);
        }
        if !comm.tracked.is_per_thread() {
            return work(args);
        }
        let gpu = comm.core.channel.gpu();
        gpu.follow_other_threads(&comm.tracked)?;
        let outcome = work(args);
        gpu.after_launch(&comm.tracked, None);
        outcome
    }

    /// Copies between leased buffers and the tensors from `first` on, of which there are enough. A
    /// tensor that `adds` keeps what it holds.
    pub fn copy(
        &self,
        args: Args<'_>,
        first: usize,
        leases: &mut [Lease<'_>],
        way: Way,
        adds: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let (tensors, stream) = (&self.layout.tensors, self.comm.op_stream.raw);
        for (lease, tensor) in leases.iter().zip(&tensors[first..]) {
            same_type(args.name, lease.data_type(), tensor.data_type)?;
            args.length("a tensor", lease.len(), tensor.len())?;
        }
        leases.iter_mut().for_each(Lease::confirm);
        let all = leases.iter().zip(first..).map(|(lease, index)| {
            let (src, dst) = match way {
                Way::In => (lease.ptr(), self.address(&tensors[index])),
                Way::Out => (self.address(&tensors[index]), lease.ptr()),
            };
            let bytes = lease.num_bytes() as u64;
            (index, Transfer { src, dst, bytes })
        });
        // SAFETY: the types and the lengths match, the buffers are leased to this stream, and the
        // memory is freed in its order. No tensor of FP8 adds.
        unsafe {
            for (index, Transfer { src, dst, .. }) in all.clone().filter(|it| adds(it.0)) {
                let (len, data_type) = (tensors[index].len(), tensors[index].data_type);
                (self.kernels).apply(Arithmetic::Add, (src, dst), len, data_type, stream)?;
            }
            let copies = all.filter(|it| !adds(it.0)).map(|it| it.1);
            Ok(self.kernels.copy(copies, stream)?)
        }
    }

    /// Fails unless tensor `index` can be added to.
    pub fn check_addable(&self, name: &'static str, index: usize) -> Result<()> {
        match self.layout.tensors[index].data_type {
            DataType::F8E4M3 | DataType::F8E5M2 => Err(Error::usage(
                name,
                "FP8 is too coarse for that; convert to f16 or bf16",
            )),
            _ => Ok(()),
        }
    }

    pub fn zero(&self, _: Args<'_>, index: usize) -> Result<()> {
        let (tensor, stream) = (&self.layout.tensors[index], self.comm.op_stream.raw);
        // SAFETY: the tensor lies in the memory, which is freed in the order of this stream.
        Ok(
            unsafe {
                result::memset_d8_async(self.address(tensor), 0, tensor.bytes.len(), stream)
            }?,
        )
    }

    /// Launches the buckets that need only the first `ready` tensors. It follows a call of
    /// [`with_stream`](Self::with_stream).
    pub fn launch(&mut self, ready: usize) -> Result<()> {
        let waiting = &self.layout.buckets[self.launched..];
        let due = waiting.iter().take_while(|it| it.1 <= ready).count();
        if due == 0 {
            return Ok(());
        }
        let (own, side) = (self.comm.op_stream.raw, self.side.op_stream.raw);
        // SAFETY: the handles keep their streams alive, and their context is current.
        unsafe {
            self.marker
                .set(own)
                .and_then(|()| self.marker.hold_back(side))
        }?;
        self.is_forked = true;
        let launched = (self.launched..self.launched + due).try_for_each(|index| {
            let extent = &self.layout.buckets[index].0;
            let mut bucket = Bucket(self.address(extent), extent.len(), extent.data_type);
            let memory = Some(&self.layout.identify(index));
            (self.side.at_once()).all_reduce_as("all_reduce", memory, &mut bucket, self.op)?;
            self.launched += 1;
            Ok(())
        });
        // SAFETY: as above.
        let marked = unsafe { self.marker.set(side) };
        // Without the marker the memory could be freed too early.
        marked.inspect_err(|_| std::mem::forget(self.memory.region()))?;
        launched
    }

    /// Has the communicator's stream wait for the buckets, and starts again with the first.
    pub fn join(&mut self) -> Result<()> {
        self.with_stream("finish", |_| self.hold_back())?;
        (self.launched, self.is_forked) = (0, false);
        Ok(())
    }

    fn hold_back(&self) -> Result<()> {
        if !self.is_forked {
            return Ok(());
        }
        bind(&self.comm.core.context)?;
        // SAFETY: the handle keeps its stream alive, and its context is current.
        Ok(unsafe { self.marker.hold_back(self.comm.op_stream.raw) }?)
    }

    fn address(&self, extent: &Extent) -> u64 {
        self.base + extent.bytes.start as u64
    }
}

impl Drop for Flat {
    fn drop(&mut self) {
        if backend::forked() || self.hold_back().is_err() {
            // The side stream may still be using the memory.
            std::mem::forget(self.memory.region());
        }
    }
}

/// The address, the length and the type of one bucket.
struct Bucket(u64, usize, DataType);

// SAFETY: the lease has the bucket's length and type.
unsafe impl Buffer for Bucket {
    type Element = Untyped;

    fn element_count(&self) -> usize {
        self.1
    }

    fn lease<'a>(&'a self, _: &'a CudaStream) -> Result<Lease<'a>, gpucomm_buffer::Error> {
        // SAFETY: the memory's stream waits for the bucket before any free, and a graph keeps it.
        Ok(unsafe { Lease::unmanaged(self.0, self.1, self.2) })
    }
}

// SAFETY: every bit pattern is a valid `Element`.
unsafe impl BufferMut for Bucket {
    fn lease_mut<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> Result<Lease<'a>, gpucomm_buffer::Error> {
        Buffer::lease(self, stream)
    }
}
