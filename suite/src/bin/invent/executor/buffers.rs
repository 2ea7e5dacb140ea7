//! Buffers of every kind, and the ordering between streams that is the program's own duty.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use cudarc::driver::{CudaSlice, CudaStream};
use gpucomm_buffer::{Error, Lease, Region};
use nccl::Shared;
use nvshmem::Symmetric;

pub enum Buffer {
    Slice(CudaSlice<u32>),
    Shared(Shared<u32>),
    Symmetric(Symmetric<u32>),
}

/// Evaluates `$body` with `$it` as the buffer in its own type.
macro_rules! with_type {
    ($buffer:expr, $it:ident => $body:expr) => {
        match $buffer {
            Buffer::Slice($it) => $body,
            Buffer::Shared($it) => $body,
            Buffer::Symmetric($it) => $body,
        }
    };
}
pub(super) use with_type;

impl Buffer {
    pub fn symmetric(&self) -> Result<Symmetric<u32>> {
        match self {
            Self::Symmetric(buffer) => Ok(buffer.clone()),
            _ => bail!("a team's operation needs symmetric memory"),
        }
    }
}

// SAFETY: every call goes to the buffer inside.
unsafe impl nccl::Buffer for Buffer {
    type Element = u32;

    fn element_count(&self) -> usize {
        with_type!(self, it => it.element_count())
    }

    fn lease<'a>(&'a self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        with_type!(self, it => it.lease(stream))
    }

    fn region(&self) -> Option<Region> {
        with_type!(self, it => it.region())
    }
}

// SAFETY: as above.
unsafe impl nccl::BufferMut for Buffer {
    fn lease_mut<'a>(&'a mut self, stream: &'a CudaStream) -> Result<Lease<'a>, Error> {
        with_type!(self, it => it.lease_mut(stream))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    /// A read by one of cudarc's own copies.
    CudarcRead,
    Write,
}

/// A buffer, with the streams that the program must itself wait for before it uses the buffer.
///
/// Events order the uses, but a read of cudarc's replaces the event of all reads before it, as does any
/// read of symmetric memory. The program adds no other wait, so any race that remains is a fault of
/// the crates.
pub struct Slot {
    /// A graph may go on using the memory after this is dropped.
    pub buffer: Option<Buffer>,
    is_symmetric: bool,
    /// The reads that the event stands for.
    reads: Vec<(Arc<CudaStream>, Access)>,
    /// The streams with a use that no event stands for.
    untracked: Vec<Arc<CudaStream>>,
}

impl Slot {
    pub fn new(buffer: Buffer) -> Self {
        Self {
            is_symmetric: matches!(buffer, Buffer::Symmetric(_)),
            buffer: Some(buffer),
            reads: Vec::new(),
            untracked: Vec::new(),
        }
    }

    pub fn buffer(&mut self) -> Result<&mut Buffer> {
        self.buffer
            .as_mut()
            .context("the program uses a buffer that it has dropped")
    }

    /// Readies `stream` to use the buffer.
    pub fn prepare(&mut self, access: Access, stream: &Arc<CudaStream>) -> Result<()> {
        let mut awaited = Vec::new();
        if access == Access::Write {
            awaited = std::mem::take(&mut self.untracked);
            self.reads.clear();
        } else {
            let replaces = access == Access::CudarcRead || self.is_symmetric;
            for (reader, earlier) in self.reads.extract_if(.., |_| replaces) {
                // Even the free of a slice would not wait for cudarc's earlier read.
                match (&self.buffer, earlier) {
                    (Some(Buffer::Slice(_)), Access::CudarcRead) => awaited.push(reader),
                    _ => self.untracked.push(reader),
                }
            }
            self.reads.push((stream.clone(), access));
        }
        Ok(awaited.iter().try_for_each(|other| stream.join(other))?)
    }

    /// Notes that all streams are idle.
    pub fn settle(&mut self) {
        self.reads.clear();
        self.untracked.clear();
    }

    /// Also overwrites the memory if CUDA's pool hands it out again, so that a GPU shows an early free.
    pub fn drop_buffer(&mut self, home: &Arc<CudaStream>, len: usize) -> Result<()> {
        self.buffer = None;
        Ok(home.alloc_zeros::<u32>(len).map(drop)?)
    }
}
