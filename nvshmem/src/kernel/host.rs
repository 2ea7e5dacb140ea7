//! Registering a module with NVSHMEM.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use gpucomm_bootstrap::backend::Channel;
use gpucomm_kernel::backend::{Host, Image, Owner, Party};
use gpucomm_locate::Version;

use crate::error::check;
use crate::runtime::Release;
use crate::{Error, Result, Team, World};

#[derive(Debug)]
struct Registered {
    image: Image,
    /// Code that does not call NVSHMEM has nothing to register.
    is_registered: bool,
    world: World,
}

impl Host for World {
    type Error = Error;
    type Team = Team;

    fn place(&self) -> (&Arc<CudaContext>, &Channel) {
        (&self.runtime.context, &self.runtime.world().channel)
    }

    fn drain(&self) -> Result<()> {
        self.runtime.drain(&self.runtime.world().channel)
    }

    fn adopt(&self, image: &Image) -> Result<Option<Box<dyn Owner>>> {
        let (runtime, release) = (&self.runtime, image.nvshmem_release()?);
        if let Some([major, minor, patch]) = release {
            gpucomm_locate::check_device_code(Version::new(major, minor, patch), self.version())?;
            let (init, _calls) = (
                runtime.library.nvshmemx_cumodule_init()?,
                runtime.calls.lock(),
            );
            // SAFETY: the module is loaded in the current context, and holds NVSHMEM's device state.
            check("nvshmemx_cumodule_init", unsafe {
                init(image.handle.cast())
            })?;
            runtime.world().channel.expect_signals();
        }
        Ok(Some(Box::new(Registered {
            image: image.clone(),
            is_registered: release.is_some(),
            world: self.clone(),
        })))
    }
}

impl Owner for Registered {
    fn party(&self) -> &dyn Party {
        &self.world
    }

    fn expect_uncounted_work(&self) {
        self.world.runtime.channel.gpu().expect_uncounted_work();
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.world.runtime.release(Release::Module {
            handle: self.image.handle,
            is_registered: self.is_registered,
        });
    }
}
