//! Loading device code for a communicator, and a launch as its work.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::{CudaContext, CudaStream};
use gpucomm_bootstrap::backend::{Channel, ForeignGraph, Operation};
use gpucomm_kernel::backend::{self, Host, Image, Owner, Party, Site};

use super::layout::Layout;
use crate::ops::abandon;
use crate::{Communicator, Error, Result};

impl Host for Communicator {
    type Error = Error;
    type Team = Self;

    fn place(&self) -> (&Arc<CudaContext>, &Channel) {
        (&self.core.context, &self.core.channel)
    }

    fn drain(&self) -> Result<()> {
        self.core.channel.drain_gpu(&self.core.context)
    }

    fn adopt(&self, image: &Image) -> Result<Option<Box<dyn Owner>>> {
        if image.nvshmem_release()?.is_some() {
            return Err(Error::DeviceCode {
                name: image.name,
                problem: "it calls NVSHMEM, so load it with `nvshmem::Module`".into(),
            });
        }
        if image.nccl.is_some() {
            Layout::of(image, self.core.raw.library.version())?;
        }
        Ok(None)
    }
}

impl Communicator {
    #[inline]
    fn on(&self, stream: &Arc<CudaStream>) -> Result<Cow<'_, Self>> {
        match self.op_stream.raw == stream.cu_stream() && !self.op_stream.is_borrowed() {
            true => Ok(Cow::Borrowed(self)),
            false => self.with_stream(stream).map(Cow::Owned),
        }
    }
}

impl Party for Communicator {
    fn key(&self) -> (usize, usize) {
        self.core.lock_key()
    }

    fn check(&self, kernel: &'static str, stream: &CudaStream) -> backend::Result<()> {
        self.core.check_ready(kernel)?;
        Ok(self.check_stream(kernel, stream)?)
    }

    fn allows_slices(&self) -> bool {
        self.allows_slices
    }

    fn enter_graph(&self, site: &Site<'_>, graph: &ForeignGraph) -> backend::Result<()> {
        Ok(Self::enter_graph(&*self.on(site.stream)?, graph)?)
    }

    fn submit(
        &self,
        site: &Site<'_>,
        operation: Option<Operation>,
        launch: &mut dyn FnMut() -> backend::Result<()>,
    ) -> backend::Result<()> {
        let (comm, core, is_captured) = (self.on(site.stream)?, &*self.core, site.graph.is_some());
        // NCCL is not called, so the family's lock is not needed.
        let launched = core.locked_alone(site.kernel, || {
            core.has_kernels.store(true, Relaxed);
            operation.map_or(Ok(()), |operation| core.channel.begin(operation))?;
            comm.before_launch(is_captured)?;
            launch()?;
            comm.after_launch(is_captured)
        });
        Ok(launched.map_err(|error| match operation {
            Some(_) => abandon([core], error),
            None => error,
        })?)
    }
}
