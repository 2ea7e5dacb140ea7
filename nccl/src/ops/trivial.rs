//! Collectives that need no peer: those of no elements, and those of a single rank.
//!
//! Some releases of NCCL leak 176 bytes of host memory for each call or group that queues no work
//! of theirs. A mesh with a dimension of one makes such calls in every step, so with those releases
//! the crate does what NCCL would: one copy, or nothing.

use std::ops::Range;

use cudarc::driver::result::memcpy_dtod_async;
use cudarc::driver::sys::CUstream;
use gpucomm_buffer::stream::bind;

use super::call::{Call, Kind};
use crate::{Result, Version};

const LEAKING: Range<Version> = Version::new(2, 27, 0)..Version::new(2, 29, 7);

/// Whether `call` is trivial, and the loaded NCCL would leak for it.
#[inline(always)]
pub(super) fn bypasses_nccl(call: &Call<'_>) -> bool {
    let is_trivial = match call.kind {
        Kind::Send(_) | Kind::Recv(_) => false,
        Kind::AllToAllUneven { send, recv } => send.iter().chain(recv).all(|&count| count == 0),
        _ => call.count == 0 || call.comm.size() == 1 && call.single_rank_scaling().is_none(),
    };
    is_trivial && LEAKING.contains(&call.comm.core.raw.library.version())
}

/// Carries out a call that [`bypasses_nccl`].
///
/// # Safety
///
/// `stream` is live and in the communicator's context.
pub(super) unsafe fn issue(call: &Call<'_>, stream: CUstream) -> Result<()> {
    if call.count > 0 && call.src != call.dst {
        bind(&call.comm.core.context)?;
        let bytes = call.count * call.data_type.size();
        // SAFETY: on a single rank both buffers hold `count` elements, and they are leased.
        unsafe { memcpy_dtod_async(call.dst, call.src, bytes, stream) }?;
    }
    Ok(())
}
