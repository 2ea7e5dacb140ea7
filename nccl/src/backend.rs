//! What a crate above this one implements to carry out collectives itself. Not part of the stable
//! interface.
//!
//! Its kernels take the place of NCCL's call, and of nothing else. So the checks, the leases, the
//! comparing, graphs and the handling of failures are those of any operation.

use std::fmt::Debug;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{CUdeviceptr, CUstream};
use gpucomm_buffer::DataType;

/// A collective that has several routes. A reduction among them is a sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// `all_reduce`.
    AllReduce,
    /// `reduce_scatter`.
    ReduceScatter,
    /// `all_gather`.
    AllGather,
    /// `broadcast`.
    Broadcast,
    /// `all_to_all`.
    AllToAll,
}

/// A call whose arguments have been checked. Its buffers overlap only as NCCL allows.
#[derive(Clone, Copy, Debug)]
pub struct Collective {
    /// What it is.
    pub operation: Operation,
    /// Of a broadcast.
    pub root: usize,
    /// Of its elements.
    pub data_type: DataType,
    /// The length of one part, which is not 0.
    pub count: usize,
    /// Its source.
    pub src: CUdeviceptr,
    /// Its destination.
    pub dst: CUdeviceptr,
}

/// How a substitute carries out a call.
#[derive(Clone, Copy, Debug)]
pub struct Taken {
    /// Stands for the route, and all else that the ranks must agree on.
    pub name: u64,
    /// Whether it writes into the peers' own buffers. It is then launched only once they agree.
    pub reaches_peers: bool,
}

/// Kernels that stand in for some of NCCL's.
///
/// # Safety
///
/// They touch only the call's buffers, and memory that the substitute keeps valid.
pub unsafe trait Substitute: Debug + Send + Sync {
    /// How it would carry out the call, if it takes it.
    fn takes(&self, call: &Collective) -> Option<Taken>;

    /// Launches a call that it takes.
    ///
    /// # Safety
    ///
    /// The context is current, `stream` is in it, and the buffers stay valid until the call has run.
    /// The stream is ordered after the substitute's last kernel.
    ///
    /// # Errors
    ///
    /// If the driver refuses the launch.
    unsafe fn launch(&self, call: &Collective, stream: CUstream) -> Result<(), DriverError>;

    /// Ends its kernels' waits for good. It does not block.
    fn give_up(&self);

    /// What a kernel has found wrong. That kernel holds its stream until it is given up.
    fn problem(&self) -> Option<String>;
}
