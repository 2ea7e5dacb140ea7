//! The GPU of a rank.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaContext, DriverError, sys};

use crate::{Error, Result, process};

/// Fails if the CUDA driver library cannot be loaded, where cudarc would panic.
pub fn require_driver() -> Result<()> {
    process::start()?;
    driver().map(drop).ok_or(Error::NoDriver)
}

/// A function that cudarc knows only if it is built for certain releases of CUDA.
///
/// # Safety
///
/// `F` is the function's type.
pub unsafe fn driver_function<F: Copy>(name: &str) -> Option<F> {
    // SAFETY: the caller vouches for the type, and the driver is never unloaded.
    unsafe { driver()?.get(name) }
        .ok()
        .map(|function| *function)
}

fn driver() -> Option<&'static libloading::Library> {
    static DRIVER: OnceLock<Option<libloading::Library>> = OnceLock::new();
    let driver = DRIVER.get_or_init(|| {
        ["libcuda.so", "libcuda.so.1"].into_iter().find_map(|name| {
            // SAFETY: the driver's initializers have no preconditions, and it is never unloaded.
            unsafe { libloading::Library::new(name) }.ok()
        })
    });
    driver.as_ref()
}

/// The most ranks that were seen to use the GPU of `context`. A host has fewer GPUs than this has room for.
#[inline]
fn sharers(context: &CudaContext) -> &'static AtomicU32 {
    static SHARERS: [AtomicU32; 64] = [const { AtomicU32::new(1) }; 64];
    &SHARERS[context.ordinal() % SHARERS.len()]
}

/// Notes that this many ranks, this one included, use the GPU of `context`.
pub fn note_gpu_sharers(context: &CudaContext, ranks: usize) {
    sharers(context).fetch_max(ranks as u32, Relaxed);
}

/// How many ranks are known to use the GPU of `context`. It is at least 1.
#[inline]
pub fn gpu_sharers(context: &CudaContext) -> u32 {
    sharers(context).load(Relaxed)
}

/// Opens the GPU for a local rank. The driver alone interprets `CUDA_VISIBLE_DEVICES`.
pub(crate) fn open(local_rank: usize) -> Result<Arc<CudaContext>> {
    require_driver()?;
    let count = match CudaContext::device_count() {
        Ok(count) => usize::try_from(count).unwrap_or(0),
        Err(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE)) => 0,
        Err(DriverError(sys::CUresult::CUDA_ERROR_STUB_LIBRARY)) => return Err(Error::NoDriver),
        Err(error) => {
            return Err(Error::Cuda {
                call: "cuInit",
                error,
            });
        }
    };
    let ordinal = ordinal(
        local_rank,
        count,
        std::env::var("CUDA_VISIBLE_DEVICES").ok(),
    )?;
    tracing::debug!(local_rank, ordinal, count, "chose a GPU");
    CudaContext::new(ordinal).map_err(|error| Error::Cuda {
        call: "cuDevicePrimaryCtxRetain",
        error,
    })
}

fn ordinal(local_rank: usize, count: usize, visible: Option<String>) -> Result<usize> {
    local_rank.checked_rem(count).ok_or_else(|| Error::NoGpu {
        hint: match visible.as_deref().map(str::trim) {
            Some("") => "CUDA_VISIBLE_DEVICES is empty, which hides every GPU; unset it".into(),
            Some(list) => format!("CUDA_VISIBLE_DEVICES={list:?} names none of `nvidia-smi -L`"),
            None => "ask the scheduler or the container for one, or run without a GPU under \
                     `gpucomm run --simulate`"
                .into(),
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_local_rank_picks_among_the_visible_gpus() {
        assert_eq!(ordinal(3, 8, None).unwrap(), 3);
        assert_eq!(ordinal(3, 1, Some("GPU-8932f937-d72c".into())).unwrap(), 0);
    }

    #[test]
    fn an_empty_device_list_is_named_as_the_cause() {
        let error = ordinal(0, 0, Some(String::new())).unwrap_err();
        assert!(error.to_string().contains("CUDA_VISIBLE_DEVICES is empty"));
    }
}
