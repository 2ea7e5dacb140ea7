//! Waiting until the other GPUs of this process have finished with NVSHMEM's memory.

use cudarc::driver::{CudaContext, DriverError, result, sys};
use gpucomm_bootstrap::backend::Channel;
use gpucomm_buffer::stream::bind;

use crate::Result;

/// Waits for the other GPUs that this process uses. cudarc enqueues a copy to one of them there, and
/// does not tell the source.
pub(crate) fn drain_other_gpus(context: &CudaContext, channel: &Channel) -> Result<()> {
    let _guard = channel.uninterruptible("waiting for copies to other GPUs");
    let mut others =
        (0..result::device::get_count()?).filter(|&it| it as usize != context.ordinal());
    let drained = others.try_for_each(drain_primary_context);
    Ok(bind(context).and(drained)?)
}

fn drain_primary_context(ordinal: i32) -> Result<(), DriverError> {
    let (device, mut flags, mut is_active) = (result::device::get(ordinal)?, 0, 0);
    // SAFETY: the device exists, and both outputs are writable.
    unsafe { sys::cuDevicePrimaryCtxGetState(device, &mut flags, &mut is_active) }.result()?;
    if is_active == 0 {
        return Ok(());
    }
    // SAFETY: the context is retained for as long as it is used.
    unsafe {
        let context = result::primary_ctx::retain(device)?;
        let drained = result::ctx::set_current(context).and_then(|()| result::ctx::synchronize());
        drained.and(result::primary_ctx::release(device))
    }
}
