//! Loading device code for a communicator, and a launch as its work.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::CudaContext;
use gpucomm_bootstrap::backend::{Channel, ForeignGraph};
use gpucomm_kernel::backend::{self, Host, Image, Key, Owner, Party, Site, Submission};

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

impl Party for Communicator {
    #[inline]
    fn key(&self) -> Key {
        self.core.lock_key()
    }

    fn check(&self, site: &Site<'_>) -> backend::Result<()> {
        self.core.check_ready(site.kernel)?;
        Ok(self.with_stream(site.stream).map(drop)?)
    }

    fn allows_slices(&self) -> bool {
        self.allows_slices
    }

    fn enter_graph(&self, site: &Site<'_>, graph: &ForeignGraph) -> backend::Result<()> {
        Ok(Self::enter_graph(&self.with_stream(site.stream)?, graph)?)
    }

    fn submit(
        &self,
        site: &Site<'_>,
        is_collective: bool,
        launch: &mut Submission<'_, '_>,
    ) -> backend::Result<()> {
        if !Arc::ptr_eq(self.stream(), site.stream) || self.op_stream.is_borrowed() {
            return self
                .with_stream(site.stream)?
                .submit(site, is_collective, launch);
        }
        let (core, is_captured) = (&*self.core, site.graph.is_some());
        core.check_ready(site.kernel)?;
        // NCCL is not called, so the family's lock is not needed.
        let launched = core.locked_alone(
            site.kernel,
            #[inline(always)]
            || {
                core.raw.has_kernels.store(true, Relaxed);
                if is_collective {
                    core.channel.begin(site.operation)?;
                }
                self.before_launch(is_captured)?;
                launch.proceed(site)?;
                self.after_launch(is_captured)
            },
        );
        match launched {
            Ok(()) => Ok(()),
            Err(error) if is_collective => Err(abandon([core], error).into()),
            Err(error) => Err(error.into()),
        }
    }
}
