//! The streams on which work overlaps with the stream that started it.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, DriverError, sys::CUstream};
use gpucomm_buffer::stream::{StreamId, bind};
use parking_lot::Mutex;

/// Streams and threads come and go, so only this many of their sides are remembered.
const KEPT: usize = 16;

/// CUDA takes it for the highest priority that the GPU has.
const HIGHEST_PRIORITY: i32 = i32::MIN;

/// Each stream has a side of its own, so work waits there only for what it would wait for at home.
#[derive(Default)]
pub(super) struct Sides(Mutex<Vec<(StreamId, Arc<CudaStream>)>>);

impl Sides {
    pub fn of(
        &self,
        context: &Arc<CudaContext>,
        origin: CUstream,
        has_priority: bool,
    ) -> Result<Arc<CudaStream>, DriverError> {
        let (origin, mut sides) = (StreamId::of(origin), self.0.lock());
        if let Some((_, side)) = sides.iter().find(|(known, _)| *known == origin) {
            return Ok(Arc::clone(side));
        }
        let priority = if has_priority { HIGHEST_PRIORITY } else { 0 };
        let side = owner_of_sides(context)?.new_stream_with_priority(priority)?;
        sides.truncate(KEPT - 1);
        sides.insert(0, (origin, Arc::clone(&side)));
        Ok(side)
    }
}

/// The first stream that is made through a `CudaContext` waits for the whole GPU, and turns on event
/// tracking for every later kernel. A second handle to the same context spares the framework both.
fn owner_of_sides(context: &Arc<CudaContext>) -> Result<Arc<CudaContext>, DriverError> {
    if context.is_managing_stream_synchronization() || !context.is_primary() {
        return Ok(Arc::clone(context));
    }
    let second = CudaContext::new(context.ordinal())?;
    // SAFETY: the framework's slices are not tracked either, so leases order all that they use.
    unsafe { second.disable_event_tracking() };
    bind(context).map(|()| second)
}
