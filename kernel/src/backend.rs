//! What the `nccl` and `nvshmem` crates implement. Not part of the stable interface.

use std::fmt::Debug;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaContext, CudaStream};
use gpucomm_bootstrap::backend::{Channel, ForeignGraph, Operation};
use gpucomm_buffer::Lease;

pub use crate::error::{Error, Result};
pub use crate::image::Image;
pub use crate::submission::Submission;

/// What device code is loaded with.
pub trait Host: 'static {
    /// The library's error.
    type Error: From<Box<Error>>;

    /// The ranks that launch a kernel together.
    type Team: Party;

    /// The context to load into, and the channel whose failure ends a wait for it.
    fn place(&self) -> (&Arc<CudaContext>, &Channel);

    /// Waits for all work on the GPU.
    fn drain(&self) -> Result<(), Self::Error>;

    /// Refuses code that the library cannot serve. An owner takes over the unloading.
    fn adopt(&self, image: &Image) -> Result<Option<Box<dyn Owner>>, Self::Error>;
}

/// A library that a module is registered with, and so a party to each of its launches.
pub trait Owner: Debug + Send + Sync {
    /// The library.
    fn party(&self) -> &dyn Party;

    /// Notes that the program may launch the module's kernels by itself.
    fn expect_uncounted_work(&self);
}

/// Parties with one key are one.
pub type Key = (usize, usize);

/// The key of a module's [`Owner`], whose lock comes last.
pub const OWNER: Key = (usize::MAX, 0);

/// A communicator, a world or a team whose work a launch is.
pub trait Party {
    /// Its place in the order of the locks that [`submit`](Self::submit) takes.
    fn key(&self) -> Key;

    /// Fails if [`submit`](Self::submit) would refuse the launch.
    fn check(&self, site: &Site<'_>) -> Result<()>;

    /// Whether the program has vouched for the slices that a framework captures.
    fn allows_slices(&self) -> bool;

    /// Has the graph keep it.
    fn enter_graph(&self, site: &Site<'_>, graph: &ForeignGraph) -> Result<()>;

    /// Lets `launch` proceed as its work, and as its next collective if it `is_collective`. Fails
    /// unless it takes work on that stream.
    fn submit(
        &self,
        site: &Site<'_>,
        is_collective: bool,
        launch: &mut Submission<'_, '_>,
    ) -> Result<()>;
}

/// Something of a library's that a kernel takes as an argument: one of NCCL's windows or device
/// communicators, or one of NVSHMEM's teams. Only those crates implement it.
pub trait Handle {
    /// The argument's value.
    #[doc(hidden)]
    fn bytes(&self) -> &[u8];

    /// What it belongs to.
    #[doc(hidden)]
    fn party(&self) -> &dyn Party;

    /// Keeps it valid for the launch, or for the graph's replays.
    #[doc(hidden)]
    fn lend<'a>(&'a self, site: &Site<'a>, leases: &mut Leases<'a>) -> Result<()>;
}

/// Where a kernel is being launched. Its context is current.
#[derive(Debug)]
pub struct Site<'a> {
    /// The kernel's name.
    pub kernel: &'static str,
    /// What the ranks compare for a collective launch.
    pub operation: &'a Operation,
    /// The kernel's module.
    pub image: &'a Image,
    /// The stream.
    pub stream: &'a Arc<CudaStream>,
    /// The graph that the stream is being captured in.
    pub graph: Option<ForeignGraph>,
    /// Whether that graph may have cudarc's slices.
    pub allows_slices: bool,
}

/// The leases of one launch. They count only once they are confirmed.
#[derive(Debug, Default)]
pub struct Leases<'a>(Vec<Lease<'a>>);

impl<'a> Leases<'a> {
    /// Keeps `lease` if its end has anything to do, and returns its address.
    #[inline(always)]
    pub fn keep(&mut self, lease: Lease<'a>) -> CUdeviceptr {
        let address = lease.ptr();
        if lease.has_ending() {
            self.0.push(lease.tentative());
        }
        address
    }

    #[inline(always)]
    pub(crate) fn confirm(&mut self) {
        self.0.iter_mut().for_each(Lease::confirm);
    }

    #[inline(always)]
    pub(crate) fn end(&mut self) {
        while self.0.pop().is_some() {}
    }
}
