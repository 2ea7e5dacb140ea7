//! What a communicator can offer to kernels.

use gpucomm_kernel::Module;
use gpucomm_kernel::backend::Host;

use super::ffi;
use super::layout::Layout;
use crate::comm::State;
use crate::{Communicator, Result};

/// What a communicator can offer to kernels. [`DeviceRequirements`](crate::DeviceRequirements) has the terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ncclCommProperties")]
pub struct DeviceProperties {
    /// Whether it can make a device communicator at all.
    pub has_device_api: bool,
    /// Whether it has NVLink multicast.
    pub has_multimem: bool,
    /// Whether GIN can connect all its ranks.
    pub has_gin: bool,
    /// Whether GIN can connect the ranks of each rail.
    pub has_rail_gin: bool,
    /// The number of its LSA teams, from NCCL 2.29.7 on.
    pub lsa_teams: Option<usize>,
}

impl Communicator {
    /// What this communicator can offer to the kernels of `module`. Local. Needs NCCL 2.29.2.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`](crate::Error::Library) before NCCL 2.29.2, and
    /// [`Error::DeviceCode`](crate::Error::DeviceCode) unless `module` was built for an NCCL that the
    /// loaded one can stand in for. See also the [common errors](Communicator#common-errors).
    #[doc(alias = "ncclCommQueryProperties")]
    pub fn device_properties(&self, module: &Module<impl Host>) -> Result<DeviceProperties> {
        let library = ffi::library()?;
        let query = library.ncclCommQueryProperties()?;
        let mut raw = Layout::of(module.image(), library.version())?.initialized("properties")?;
        // SAFETY: `comm` is locked, and the struct is initialized, with its own size and release.
        (self.core).call("ncclCommQueryProperties", &[State::Active], |comm| unsafe {
            query(comm, raw.as_mut_ptr())
        })?;
        let has = |field| raw.get(field).is_some_and(|value| value != 0);
        Ok(DeviceProperties {
            has_device_api: has("deviceApiSupport"),
            has_multimem: has("multimemSupport"),
            has_gin: has("ginType"),
            has_rail_gin: has("railedGinType"),
            lsa_teams: raw.get("nLsaTeams").map(|count| count as usize),
        })
    }
}
