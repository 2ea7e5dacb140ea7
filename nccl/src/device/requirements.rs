//! What kernels need of a device communicator.

use std::collections::BTreeMap;

use gpucomm_bootstrap::backend::fingerprint;

use super::layout::{Layout, Struct};
use crate::Result;
use crate::library::c_int;

const MULTIMEM: &str = "lsaMultimem";

/// What a [`DeviceCommunicator`](crate::DeviceCommunicator) is to provide. What is not set keeps the
/// default of NCCL's headers.
///
/// The *LSA* team has the ranks whose memory a kernel can load and store. *GIN* is NCCL's networking
/// from a kernel. A *rail* has the ranks with the same place in each LSA team.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
#[doc(alias = "ncclDevCommRequirements")]
pub struct DeviceRequirements {
    fields: BTreeMap<&'static str, usize>,
    /// NCCL's name for the ranks that GIN connects.
    gin: Option<&'static str>,
}

impl DeviceRequirements {
    /// No barriers, no multicast and no network.
    pub fn new() -> Self {
        Self::default()
    }

    /// Barriers of the LSA team. A kernel usually takes one for each block.
    pub fn lsa_barriers(self, count: usize) -> Self {
        self.with("lsaBarrierCount", count)
    }

    /// Barriers of all ranks, which go through GIN between LSA teams.
    pub fn barriers(self, count: usize) -> Self {
        self.with("barrierCount", count)
    }

    /// Barriers of the rail, through GIN.
    pub fn rail_gin_barriers(self, count: usize) -> Self {
        self.with("railGinBarrierCount", count)
    }

    /// Barriers of all ranks, through GIN alone. Needs NCCL 2.30.
    pub fn world_gin_barriers(self, count: usize) -> Self {
        self.with("worldGinBarrierCount", count)
    }

    /// NVLink multicast in the LSA team.
    pub fn multimem(self) -> Self {
        self.with(MULTIMEM, 1)
    }

    /// Connects all ranks through GIN.
    pub fn gin(mut self) -> Self {
        self.gin = Some("NCCL_GIN_CONNECTION_FULL");
        self
    }

    /// Connects only the ranks of each rail through GIN. Needs NCCL 2.29.7.
    pub fn rail_gin(mut self) -> Self {
        self.gin = Some("NCCL_GIN_CONNECTION_RAIL");
        self
    }

    /// The number of GIN contexts to aim for.
    pub fn gin_contexts(self, count: usize) -> Self {
        self.with("ginContextCount", count)
    }

    /// GIN signals, numbered from 0.
    pub fn gin_signals(self, count: usize) -> Self {
        self.with("ginSignalCount", count)
    }

    /// GIN counters, numbered from 0.
    pub fn gin_counters(self, count: usize) -> Self {
        self.with("ginCounterCount", count)
    }

    fn with(mut self, field: &'static str, value: usize) -> Self {
        self.fields.insert(field, value);
        self
    }

    pub(super) fn has_multimem(&self) -> bool {
        self.fields.contains_key(MULTIMEM)
    }

    pub(super) fn fingerprint(&self) -> u64 {
        fingerprint(format!("{self:?}").bytes().map(u64::from))
    }

    pub(super) fn to_raw<'a>(&self, name: &'static str, layout: Layout<'a>) -> Result<Struct<'a>> {
        let mut raw = layout.initialized("requirements")?;
        for (field, &value) in &self.fields {
            raw.set(field, c_int(name, value)? as u64)?;
        }
        match self.gin.map(|kind| (kind, layout.constant(kind))) {
            None => {}
            // Before there were kinds of connection, there was a switch.
            Some((kind, Err(_))) if kind.ends_with("FULL") => raw.set("ginForceEnable", 1)?,
            Some((_, kind)) => raw.set("ginConnectionType", kind?)?,
        }
        Ok(raw)
    }
}
