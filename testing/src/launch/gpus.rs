//! The GPUs that ranks would see. The driver is asked, because only it knows what
//! `CUDA_VISIBLE_DEVICES` and MIG leave visible.

use anyhow::{Context, Result, ensure};
use cudarc::driver::result::{self, device};
use uuid::Uuid;

/// How many GPUs are visible; an error says why there is none.
pub(super) fn count() -> Result<usize> {
    gpucomm_bootstrap::backend::require_driver()?;
    result::init().context("the CUDA driver finds no usable GPU")?;
    let count = usize::try_from(device::get_count()?)?;
    ensure!(count > 0, "the CUDA driver finds no GPU");
    Ok(count)
}

/// The first visible GPU as an entry of `CUDA_VISIBLE_DEVICES`. MPS renumbers GPUs for its
/// clients, so only a UUID means the same to the daemon and to the ranks.
pub(super) fn first() -> Result<String> {
    count()?;
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
    if let Some(instance) = visible.split(',').next().filter(|v| v.starts_with("MIG-")) {
        return Ok(instance.to_owned());
    }
    let uuid = device::get_uuid(device::get(0)?)?;
    let uuid = Uuid::from_bytes(uuid.bytes.map(|byte| byte.to_ne_bytes()[0]));
    Ok(format!("GPU-{uuid}"))
}
