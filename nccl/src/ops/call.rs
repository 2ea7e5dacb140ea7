//! One checked operation, and the C calls that carry it out.

use std::ffi::{c_int, c_void};

use cudarc::driver::sys::CUstream;
use gpucomm_bootstrap::backend::Memory;
use gpucomm_buffer::DataType;
use nccl_sys::{Library, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclScalarResidence_t};

use super::single_rank;
use crate::backend::{Collective, Operation, Substitute, Taken};
use crate::library::{Status, check, status_of};
use crate::reduction::Operator;
use crate::{Communicator, ReduceOp, Result};

/// Operations that only move data send bytes, so that every type works with every NCCL.
const BYTE: ncclDataType_t = ncclDataType_t::ncclUint8;

/// An operator, with NCCL's name for the type that it combines.
pub(crate) type Combine = (Operator, ncclDataType_t);

/// It has a tag of its own. One that shared the operator's would not be a constant in an inlined call.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum Kind<'a> {
    AllReduce(Combine),
    Reduce(Combine, usize),
    ReduceScatter(Combine),
    Broadcast(usize),
    AllGather,
    AllToAll,
    Gather(usize),
    Scatter(usize),
    Send(usize),
    Recv(usize),
    AllGatherUneven(&'a [usize]),
    AllToAllUneven {
        send: &'a [usize],
        recv: &'a [usize],
    },
}

/// An operation whose arguments have been checked: `src` and `dst` address all that `kind` and
/// `count` make NCCL read and write on this rank, and ranks are in range. The buffers stay leased
/// until it has been submitted.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub(crate) comm: &'a Communicator,
    pub(crate) name: &'static str,
    pub(crate) kind: Kind<'a>,
    pub(crate) data_type: DataType,
    /// NCCL's count: for operations with a part for each rank, the length of one part.
    pub(crate) count: usize,
    pub(crate) src: u64,
    pub(crate) dst: u64,
    /// Whether a buffer is safe code's, as opposed to one that its owner vouches for.
    pub(crate) is_tracked: bool,
    /// The framework's capture that its buffers were lent to.
    pub(crate) capture: Option<u64>,
    /// What the buffer is, if all ranks must mean the same one.
    pub(crate) memory: Option<&'a Memory>,
}

/// The arguments that all C calls share.
#[derive(Clone, Copy)]
struct Target {
    library: &'static Library,
    comm: ncclComm_t,
    stream: CUstream,
}

impl Kind<'_> {
    /// Whether NCCL queues it as sends and receives, some of them perhaps to this rank itself.
    pub(crate) fn is_made_of_transfers(self) -> bool {
        !matches!(
            self,
            Self::AllReduce(_)
                | Self::Reduce(..)
                | Self::ReduceScatter(_)
                | Self::Broadcast(_)
                | Self::AllGather
        )
    }

    #[inline]
    pub(crate) fn is_transfer(self) -> bool {
        matches!(self, Self::Send(_) | Self::Recv(_))
    }
}

impl Call<'_> {
    /// A copy for a function that is not inlined. For a plain copy the compiler passes the original's
    /// address, and the hot path must then build the call in memory too.
    #[inline(always)]
    pub(super) fn spill(&self) -> Self {
        let comm = self.comm;
        Self { comm, ..*self }
    }

    /// Whether it takes several C calls, which must then be in one group.
    #[inline(always)]
    pub(crate) fn needs_group(&self) -> bool {
        match self.kind {
            Kind::AllToAll | Kind::Gather(_) | Kind::Scatter(_) => !self.has_native_all_to_all(),
            Kind::AllGatherUneven(_) | Kind::AllToAllUneven { .. } => true,
            _ => self.single_rank_scaling().is_some(),
        }
    }

    /// The operator, if this only scales a single rank's values.
    #[inline(always)]
    pub(super) fn single_rank_scaling(&self) -> Option<Combine> {
        match self.kind {
            Kind::AllReduce(by) | Kind::Reduce(by, _) | Kind::ReduceScatter(by)
                if matches!(by.0, Operator::PreMulSum(_)) && self.comm.size() == 1 =>
            {
                Some(by)
            }
            _ => None,
        }
    }

    /// If the handle's substitute takes it: that, the call as it sees it, and how.
    pub(super) fn substituted(&self) -> Option<(&dyn Substitute, Collective, Taken)> {
        let substitute = self.comm.substitute.as_deref()?;
        let is_sum = |by: Combine| matches!(by.0, Operator::BuiltIn(ReduceOp::Sum));
        let (operation, root) = match self.kind {
            _ if self.count == 0 || self.comm.tuning.is_some() => return None,
            Kind::AllReduce(by) if is_sum(by) => (Operation::AllReduce, 0),
            Kind::ReduceScatter(by) if is_sum(by) => (Operation::ReduceScatter, 0),
            Kind::AllGather => (Operation::AllGather, 0),
            Kind::Broadcast(root) => (Operation::Broadcast, root),
            Kind::AllToAll => (Operation::AllToAll, 0),
            _ => return None,
        };
        let Self {
            data_type,
            count,
            src,
            dst,
            ..
        } = *self;
        let call = Collective {
            operation,
            root,
            data_type,
            count,
            src,
            dst,
        };
        Some((substitute, call, substitute.takes(&call)?))
    }

    /// All-to-all, gather and scatter came in one release.
    #[inline(always)]
    fn has_native_all_to_all(&self) -> bool {
        self.comm.core.raw.library.version() >= crate::Version::new(2, 28, 3)
    }

    /// Hands the operation to NCCL.
    ///
    /// # Safety
    ///
    /// The communicator is locked and active, `stream` is live and in its context, and a group is
    /// open if the call needs one.
    #[inline(always)]
    pub(crate) unsafe fn issue(&self, stream: CUstream) -> Result<Status> {
        let raw_comm = &self.comm.core.raw;
        let target = Target {
            library: raw_comm.library,
            comm: raw_comm.ptr,
            stream,
        };
        if self.needs_group() {
            // SAFETY: the caller has opened the group.
            return unsafe { self.spill().issue_in_parts(target) };
        }
        let Target { library, comm, .. } = target;
        let (src, dst) = (self.src as *const c_void, self.dst as *mut c_void);
        let (count, bytes) = (self.count, self.count * self.data_type.size());
        let stream = stream.cast();

        // Each collective has a twin that also takes the handle's tuning.
        macro_rules! collective {
            ($plain:ident | $tuned:ident: $($argument:expr),*) => {
                match &self.comm.tuning {
                    None => {
                        let status = library.$plain()?(src, dst, $($argument,)* comm, stream);
                        status_of(library, stringify!($plain), status)
                    }
                    Some(tuning) => {
                        let config = &raw const tuning.config;
                        let status = library.$tuned()?(src, dst, $($argument,)* comm, stream, config);
                        status_of(library, stringify!($tuned), status)
                    }
                }
            };
        }

        // SAFETY: the caller vouches for `comm` and `stream`. The invariant of `Call` covers the
        // pointers, counts and ranks, and the leases keep the memory valid until the work has run.
        unsafe {
            match self.kind {
                Kind::AllReduce(by) => target.with_operator(
                    by,
                    #[inline(always)]
                    |op| collective!(ncclAllReduce | ncclAllReduceConfig: count, by.1, op),
                ),
                Kind::Reduce(by, root) => target.with_operator(
                    by,
                    |op| collective!(ncclReduce | ncclReduceConfig: count, by.1, op, root as c_int),
                ),
                Kind::ReduceScatter(by) => target.with_operator(
                    by,
                    |op| collective!(ncclReduceScatter | ncclReduceScatterConfig: count, by.1, op),
                ),
                Kind::Broadcast(root) => {
                    collective!(ncclBroadcast | ncclBroadcastConfig: bytes, BYTE, root as c_int)
                }
                Kind::Gather(root) => {
                    collective!(ncclGather | ncclGatherConfig: bytes, BYTE, root as c_int)
                }
                Kind::Scatter(root) => {
                    collective!(ncclScatter | ncclScatterConfig: bytes, BYTE, root as c_int)
                }
                Kind::AllGather => collective!(ncclAllGather | ncclAllGatherConfig: bytes, BYTE),
                Kind::AllToAll => collective!(ncclAlltoAll | ncclAlltoAllConfig: bytes, BYTE),
                Kind::Send(peer) => target.send(self.src, bytes, peer),
                Kind::Recv(peer) => target.recv(self.dst, bytes, peer),
                Kind::AllGatherUneven(_) | Kind::AllToAllUneven { .. } => {
                    self.spill().issue_as_transfers(target)
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Call::issue`], in a group.
    unsafe fn issue_in_parts(&self, target: Target) -> Result<Status> {
        let Some(by) = self.single_rank_scaling() else {
            // SAFETY: the caller's promises are the same.
            return unsafe { self.issue_as_transfers(target) };
        };
        let (library, comm, stream) = (target.library, target.comm, target.stream.cast());
        let all_reduce = library.ncclAllReduce()?;
        for (offset, len) in single_rank::parts(self.count, self.data_type) {
            let (src, dst) = ((self.src + offset) as _, (self.dst + offset) as _);
            // SAFETY: on one rank every reduction is an all-reduce of `count`, which the parts fill.
            unsafe {
                target.with_operator(by, |op| {
                    let status = all_reduce(src, dst, len, by.1, op, comm, stream);
                    status_of(library, "ncclAllReduce", status)
                })
            }?;
        }
        Ok(Status::Done)
    }

    /// Carries out an operation that NCCL lacks through sends and receives.
    ///
    /// # Safety
    ///
    /// As for [`Call::issue`], in a group.
    unsafe fn issue_as_transfers(&self, target: Target) -> Result<Status> {
        let (rank, count, element) = (self.comm.rank(), self.count, self.data_type.size());
        let only = |is_party: bool| if is_party { count } else { 0 };
        let (mut src, mut dst) = (self.src, self.dst);
        for peer in 0..self.comm.size() {
            let (send, recv) = match self.kind {
                Kind::Gather(root) => (only(peer == root), only(rank == root)),
                Kind::Scatter(root) => (only(rank == root), only(peer == root)),
                Kind::AllGatherUneven(counts) => (counts[rank], counts[peer]),
                Kind::AllToAllUneven { send, recv } => (send[peer], recv[peer]),
                _ => (count, count),
            };
            let (send, recv) = (send * element, recv * element);
            // SAFETY: the parts follow each other and add up to the checked lengths.
            unsafe {
                if send > 0 {
                    target.send(src, send, peer)?;
                }
                if recv > 0 {
                    target.recv(dst, recv, peer)?;
                }
            }
            if !matches!(self.kind, Kind::AllGatherUneven(_)) {
                src += send as u64;
            }
            dst += recv as u64;
        }
        Ok(Status::Done)
    }
}

/// The methods require a locked, active communicator, and arguments as NCCL does.
impl Target {
    unsafe fn send(self, src: u64, bytes: usize, peer: usize) -> Result<Status> {
        let (send, stream) = (self.library.ncclSend()?, self.stream.cast());
        // SAFETY: the caller vouches for the arguments.
        let status = unsafe { send(src as _, bytes, BYTE, peer as c_int, self.comm, stream) };
        status_of(self.library, "ncclSend", status)
    }

    unsafe fn recv(self, dst: u64, bytes: usize, peer: usize) -> Result<Status> {
        let (recv, stream) = (self.library.ncclRecv()?, self.stream.cast());
        // SAFETY: the caller vouches for the arguments.
        let status = unsafe { recv(dst as _, bytes, BYTE, peer as c_int, self.comm, stream) };
        status_of(self.library, "ncclRecv", status)
    }

    /// Runs `call` with NCCL's value for an operator. One that must be created lives only for the
    /// call, since NCCL copies it before it returns.
    #[inline(always)]
    unsafe fn with_operator(
        self,
        (operator, data_type): Combine,
        call: impl FnOnce(ncclRedOp_t) -> Result<Status>,
    ) -> Result<Status> {
        let mut factor = match operator {
            Operator::BuiltIn(op) => return call(op.to_raw()),
            Operator::PreMulSum(factor) => factor,
        };
        let create = self.library.ncclRedOpCreatePreMulSum()?;
        let destroy = self.library.ncclRedOpDestroy()?;
        let (mut op, now) = (
            ncclRedOp_t::ncclSum,
            ncclScalarResidence_t::ncclScalarHostImmediate,
        );
        // SAFETY: `factor` starts with a value of `data_type`, which NCCL reads at once.
        let created =
            unsafe { create(&mut op, (&raw mut factor).cast(), data_type, now, self.comm) };
        check(self.library, "ncclRedOpCreatePreMulSum", created)?;
        let status = call(op);
        // SAFETY: `op` was made for this communicator, and its only use has returned.
        check(self.library, "ncclRedOpDestroy", unsafe {
            destroy(op, self.comm)
        })?;
        status
    }
}
