//! Holding a stream back at a [`Gate`].

use std::{ffi::c_uint, sync::LazyLock};

use cudarc::driver::{
    CudaContext, DriverError,
    sys::{self, CUdeviceptr, CUresult, CUstream},
};
use gpucomm_buffer::stream::{StreamId, bind};

use super::TrackedStream;
use crate::control::{Counter, Gate};

type WaitValue = unsafe extern "C" fn(CUstream, CUdeviceptr, u32, c_uint) -> CUresult;

/// Drivers have it from CUDA 11.7 on, and cudarc only if it is built for one of those.
static WAIT_VALUE: LazyLock<Option<WaitValue>> =
    // SAFETY: that is the function's type.
    LazyLock::new(|| unsafe { crate::device::driver_function("cuStreamWaitValue32_v2") });

/// Gives `gate` a counter that the streams of `context` can wait for, unless it has one.
pub(crate) fn pin_counter(gate: &Gate, context: &CudaContext) -> Result<(), DriverError> {
    if gate.counter.get().is_some() {
        return Ok(());
    }
    bind(context)?;
    let mut counter = Counter::new(context.cu_ctx().addr());
    let (word, flags) = (
        counter.word.as_ptr().cast(),
        sys::CU_MEMHOSTREGISTER_DEVICEMAP,
    );
    // SAFETY: the word is never freed, and the GPU only reads it.
    unsafe {
        // A spare word is still pinned, unless its context has ended and a new one has its address.
        match sys::cuMemHostRegister_v2(word, size_of::<u32>(), flags) {
            CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED => {}
            status => status.result()?,
        }
        sys::cuMemHostGetDevicePointer_v2(&mut counter.address, word, 0).result()?;
    }
    gate.counter.get_or_init(|| counter);
    Ok(())
}

/// Makes later work on `stream`, which is not being captured, wait until `gate` is open for `ticket`.
/// Returns false where the host must wait instead: with an old driver, and for a
/// [new kind](Gate::awaits_new_kind) of call.
pub(crate) fn hold_back(
    gate: &Gate,
    ticket: u64,
    stream: &TrackedStream,
) -> Result<bool, DriverError> {
    let counter = gate.counter.get().filter(|_| !gate.awaits_new_kind());
    let (Some(counter), Some(wait)) = (counter, *WAIT_VALUE) else {
        return Ok(false);
    };
    let (raw, value) = (stream.raw(), counter.value(ticket));
    let (wanted, mut last) = (
        (StreamId::of(raw), counter.address, value),
        stream.last_gate.lock(),
    );
    if *last == wanted {
        return Ok(true);
    }
    bind(stream.stream().context())?;
    // SAFETY: a stream lives while a call launches there, and the word is pinned in its context.
    unsafe {
        let at_least = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ;
        wait(raw, counter.address, value, at_least as c_uint).result()?;
    }
    *last = wanted;
    Ok(true)
}
