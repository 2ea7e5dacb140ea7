//! The checks on an operation's arguments, which uphold the invariant of [`Call`].

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
use gpucomm_bootstrap::backend::{Captured, ForeignGraph};
use gpucomm_buffer::stream::bind;
use gpucomm_buffer::{Buffer, BufferMut, DataType, Lease};

use super::call::{Call, Combine, Kind};
use super::single_rank;
use crate::library::require;
use crate::reduction::{Operator, reducible};
use crate::{Communicator, Error, ReduceOp, Reduction, Result, Version};

/// The checks on one operation's arguments.
#[derive(Clone, Copy)]
pub(crate) struct Args<'a> {
    pub(crate) comm: &'a Communicator,
    pub(crate) name: &'static str,
    /// The framework's capture that the stream is in.
    pub(crate) capture: Option<u64>,
}

impl<'a> Args<'a> {
    /// Fails unless the communicator takes operations. Makes its context current.
    #[inline(always)]
    pub(crate) fn new(comm: &'a Communicator, name: &'static str) -> Result<Self> {
        comm.core.check_ready(name)?;
        bind(&comm.core.context)?;
        let capture = comm.foreign_graph()?.as_ref().map(ForeignGraph::id);
        Ok(Self {
            comm,
            name,
            capture,
        })
    }

    /// A lease that counts only once it is confirmed.
    #[inline(always)]
    pub(crate) fn read(self, buffer: &'a impl Buffer) -> Result<Lease<'a>> {
        match self.capture {
            None => Ok(buffer.lease(self.comm.stream())?.tentative()),
            Some(_) => Self::lend_to_graph(self.comm, buffer, false).map(Captured::lease),
        }
    }

    #[inline(always)]
    pub(crate) fn write(self, buffer: &'a mut impl BufferMut) -> Result<Lease<'a>> {
        match self.capture {
            None => Ok(buffer.lease_mut(self.comm.stream())?.tentative()),
            Some(_) => Self::lend_to_graph(self.comm, buffer, true).map(Captured::lease),
        }
    }

    #[cold]
    fn lend_to_graph(comm: &Communicator, buffer: &impl Buffer, writes: bool) -> Result<Captured> {
        let graph = comm
            .foreign_graph()?
            .ok_or(gpucomm_buffer::Error::Capturing)?;
        Ok(graph.lend(buffer, comm.stream(), writes, comm.allows_slices)?)
    }

    #[inline]
    pub(crate) fn length(
        self,
        argument: &'static str,
        found: usize,
        expected: usize,
    ) -> Result<()> {
        if found != expected {
            return Err(Error::Length {
                operation: self.name,
                argument,
                expected,
                found,
            });
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn rank(self, rank: usize) -> Result<usize> {
        self.comm.core.check_rank(self.name, rank)
    }

    /// A buffer that the root must give, and that other ranks leave alone.
    pub(super) fn at_root<B>(
        self,
        argument: &str,
        buffer: Option<B>,
        root: usize,
    ) -> Result<Option<B>> {
        if self.rank(root)? != self.comm.rank() {
            return Ok(None);
        }
        let missing = || {
            Error::usage(
                self.name,
                format!("this rank is the root; give it {argument}"),
            )
        };
        buffer.map(Some).ok_or_else(missing)
    }

    /// The length of one part for each rank. No buffer is as long as a saturated result.
    #[inline]
    pub(super) fn for_all(self, part: usize) -> usize {
        part.saturating_mul(self.comm.size())
    }

    pub(super) fn total(self, argument: &'static str, counts: &[usize]) -> Result<usize> {
        self.length(argument, counts.len(), self.comm.size())?;
        Ok(counts
            .iter()
            .fold(0, |sum, &count| sum.saturating_add(count)))
    }

    /// Where this rank's part starts in a buffer of parts like `part`, in bytes.
    #[inline]
    pub(super) fn own_part(self, part: &Lease<'_>) -> u64 {
        (self.comm.rank() as u64).saturating_mul(part.num_bytes() as u64)
    }

    /// The length of each rank's part of `whole`, and the address of this rank's.
    pub(super) fn divide(self, whole: &Lease<'_>) -> Result<(usize, u64)> {
        let (len, size) = (whole.len(), self.comm.size());
        if !len.is_multiple_of(size) {
            return Err(Error::Indivisible {
                operation: self.name,
                len,
                size,
            });
        }
        Ok((
            len / size,
            whole.ptr() + (whole.num_bytes() / size * self.comm.rank()) as u64,
        ))
    }

    #[inline]
    pub(super) fn combine<T>(self, op: impl Reduction<T>, buffer: &Lease<'_>) -> Result<Combine> {
        let data_type = buffer.data_type();
        if matches!(data_type, DataType::F8E4M3 | DataType::F8E5M2) {
            self.check_fp8()?;
        }
        let unsupported = || {
            let problem = format!("NCCL cannot reduce {data_type}; convert to a 32-bit type");
            Error::usage(self.name, problem)
        };
        let operator = match self.comm.size() {
            1 => single_rank::operator(self.name, op.operator(), data_type)?,
            _ => op.operator(),
        };
        if matches!(data_type, DataType::I8 | DataType::U8)
            && matches!(operator, Operator::BuiltIn(ReduceOp::Avg))
        {
            let problem = format!(
                "NCCL would add {data_type} in 8 bits, where an average's sum overflows; convert \
                 to a 32-bit type"
            );
            return Err(Error::usage(self.name, problem));
        }
        Ok((operator, reducible(data_type).ok_or_else(unsupported)?))
    }

    fn check_fp8(self) -> Result<()> {
        let core = &self.comm.core;
        require(core.raw.library, "reducing FP8", Version::new(2, 24, 0))?;
        if core
            .context
            .attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            < 9
        {
            let problem = "reducing FP8 needs a Hopper GPU or newer; convert to f16 or bf16";
            return Err(Error::usage(self.name, problem));
        }
        Ok(())
    }

    /// A call on all of one buffer.
    #[inline]
    pub(super) fn single(self, kind: Kind<'a>, buffer: &Lease<'_>) -> Call<'a> {
        let Self {
            comm,
            name,
            capture,
        } = self;
        let (data_type, count, ptr) = (buffer.data_type(), buffer.len(), buffer.ptr());
        Call {
            comm,
            name,
            kind,
            data_type,
            count,
            src: ptr,
            dst: ptr,
            is_tracked: buffer.is_tracked(),
            capture,
            memory: None,
        }
    }

    /// A call on two buffers. They may overlap only if the shorter starts `in_place` bytes into
    /// the longer.
    #[inline]
    pub(super) fn pair(
        self,
        kind: Kind<'a>,
        count: usize,
        src: &Lease<'_>,
        dst: &Lease<'_>,
        in_place: Option<u64>,
    ) -> Result<Call<'a>> {
        let Self {
            comm,
            name,
            capture,
        } = self;
        let data_type = src.data_type();
        same_type(name, data_type, dst.data_type())?;
        let (short, long) = if src.len() <= dst.len() {
            (src, dst)
        } else {
            (dst, src)
        };
        let end = |lease: &Lease<'_>| lease.ptr() + lease.num_bytes() as u64;
        let overlaps = !short.is_empty() && short.ptr() < end(long) && long.ptr() < end(short);
        if overlaps && in_place.is_none_or(|offset| short.ptr() != long.ptr() + offset) {
            return Err(Error::Overlap { operation: name });
        }
        Ok(Call {
            comm,
            name,
            kind,
            data_type,
            count,
            src: src.ptr(),
            dst: dst.ptr(),
            is_tracked: src.is_tracked() || dst.is_tracked(),
            capture,
            memory: None,
        })
    }
}

#[inline]
pub(crate) fn same_type(operation: &'static str, src: DataType, dst: DataType) -> Result<()> {
    match src == dst {
        true => Ok(()),
        false => Err(Error::TypeMismatch {
            operation,
            src,
            dst,
        }),
    }
}
