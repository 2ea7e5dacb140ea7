//! The graphs that a framework captures, and what they keep alive.
//!
//! A graph owns a reference through a CUDA user object. CUDA reports its end on a thread that may make
//! no CUDA call. A thread of ours could, but a free there might fall into the framework's next capture.
//! So the references are dropped in later calls of the program's.

use std::{
    any::Any,
    ffi::c_void,
    ptr::{null, null_mut},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use cudarc::driver::{
    CudaStream, DriverError,
    sys::{self, CUdeviceptr, CUgraph, CUgraphNode, CUresult, CUstream, CUstreamCaptureStatus},
};
use gpucomm_buffer::{Buffer, DataType, Error, Lease, Region, stream::is_captured};
use parking_lot::Mutex;

use crate::process;

type Kept = Box<dyn Any + Send>;

type GetCaptureInfo = unsafe extern "C" fn(
    CUstream,
    *mut CUstreamCaptureStatus,
    *mut u64,
    *mut CUgraph,
    *mut *const CUgraphNode,
    *mut usize,
) -> CUresult;

static GET_CAPTURE_INFO: LazyLock<Option<GetCaptureInfo>> =
    // SAFETY: that is the function's type.
    LazyLock::new(|| unsafe { crate::device::driver_function("cuStreamGetCaptureInfo_v2") });

/// How long CUDA may take to report the end of a graph. It was seen to take 40 µs.
const PATIENCE: Duration = Duration::from_millis(250);

/// How many references have been given to graphs, and not dropped yet.
static KEPT: AtomicUsize = AtomicUsize::new(0);

/// Those whose graphs have ended.
static ENDED: Mutex<Vec<Kept>> = Mutex::new(Vec::new());

/// The graph that a stream is being captured in.
#[derive(Debug)]
pub struct ForeignGraph {
    id: u64,
    pub(super) raw: CUgraph,
}

/// Memory that stays valid for all replays of a graph.
///
/// A cold call that returned a whole lease would make the hot path copy its own through memory.
#[derive(Debug)]
pub struct Captured(CUdeviceptr, usize, DataType);

impl Captured {
    /// A lease for the operation that is being captured.
    #[inline(always)]
    pub fn lease<'a>(self) -> Lease<'a> {
        // SAFETY: the graph keeps the memory, or else the program has promised to.
        unsafe { Lease::unmanaged(self.0, self.1, self.2) }
    }
}

impl ForeignGraph {
    /// # Safety
    ///
    /// `stream` is a live stream of the current context. Its capture does not end while the result
    /// exists.
    #[inline(always)]
    pub unsafe fn of(stream: CUstream) -> Result<Option<Self>, DriverError> {
        // SAFETY: the caller vouches for the stream.
        unsafe {
            is_captured(stream)?
                .then(|| capture_info(stream, None))
                .transpose()
        }
    }

    /// No other capture of the process has this number.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Keeps `thing` until the graph and all that were made from it are destroyed, and have run.
    pub fn keep(&self, thing: impl Any + Send) -> Result<(), DriverError> {
        extern "C" fn on_end(kept: *mut c_void) {
            // SAFETY: CUDA calls this once, with the pointer below.
            ENDED
                .lock()
                .push(*unsafe { Box::from_raw(kept.cast::<Kept>()) });
        }
        KEPT.fetch_add(1, SeqCst);
        self.give(
            Box::into_raw(Box::new(Box::new(thing) as Kept)).cast(),
            on_end,
        )
    }

    /// Holds a reference to `count` for just as long.
    pub fn count_in(&self, count: &Arc<()>) -> Result<(), DriverError> {
        extern "C" fn on_end(count: *mut c_void) {
            // SAFETY: CUDA calls this once, with the pointer below.
            drop(unsafe { Arc::from_raw(count.cast::<()>()) });
        }
        self.give(Arc::into_raw(Arc::clone(count)).cast_mut().cast(), on_end)
    }

    /// `on_end` gets `pointer` exactly once, whether or not this succeeds.
    fn give(
        &self,
        pointer: *mut c_void,
        on_end: extern "C" fn(*mut c_void),
    ) -> Result<(), DriverError> {
        let mut object = null_mut();
        let no_sync = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let moves = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        // SAFETY: the object owns the pointer once it exists, and the graph is live during its capture.
        unsafe {
            let created = sys::cuUserObjectCreate(&mut object, pointer, Some(on_end), 1, no_sync);
            created.result().inspect_err(|_| on_end(pointer))?;
            let retained = sys::cuGraphRetainUserObject(self.raw, object, 1, moves).result();
            retained.inspect_err(|_| _ = sys::cuUserObjectRelease(object, 1))
        }
    }

    /// Lends `buffer` to the graph. One that the graph cannot keep is refused, unless the program has
    /// vouched for it.
    pub fn lend(
        &self,
        buffer: &impl Buffer,
        stream: &CudaStream,
        writes: bool,
        allows_slices: bool,
    ) -> Result<Captured, Error> {
        if let Some(region) = buffer.region() {
            region.admit_to_graph(stream, writes)?;
            let captured = Captured(region.ptr(), region.len(), region.data_type());
            return Ok(self.keep(region).map(|()| captured)?);
        }
        let lease = buffer.lease_for_graph(stream)?.tentative();
        match lease.is_tracked() && !allows_slices {
            true => Err(Error::NotCounted),
            false => Ok(Captured(lease.ptr(), lease.len(), lease.data_type())),
        }
    }
}

/// The graph that `stream` is being captured in. `last` gets the nodes that its next work comes after.
///
/// # Safety
///
/// As for [`ForeignGraph::of`].
#[cold]
pub(super) unsafe fn capture_info(
    stream: CUstream,
    last: Option<&mut Vec<CUgraphNode>>,
) -> Result<ForeignGraph, DriverError> {
    let get = GET_CAPTURE_INFO.ok_or(DriverError(CUresult::CUDA_ERROR_NOT_SUPPORTED))?;
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let (mut id, mut raw, mut nodes, mut count) = (0, null_mut(), null(), 0);
    let wanted = match last {
        Some(_) => (&raw mut nodes, &raw mut count),
        None => (null_mut(), null_mut()),
    };
    // SAFETY: the caller vouches for the stream, and the outputs are writable or not wanted.
    unsafe { get(stream, &mut status, &mut id, &mut raw, wanted.0, wanted.1) }.result()?;
    if status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE {
        return Err(DriverError(CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED));
    }
    if let Some(last) = last.filter(|_| count > 0) {
        // SAFETY: CUDA keeps that many nodes there until the next call on the stream.
        last.extend(unsafe { std::slice::from_raw_parts(nodes, count) });
    }
    Ok(ForeignGraph { id, raw })
}

/// Drops what was kept for the graphs that have ended. The caller holds no lock.
pub fn let_go_of_graphs() {
    if KEPT.load(SeqCst) == 0 || process::forked() {
        return;
    }
    let mut ended = std::mem::take(&mut *ENDED.lock());
    let must_stay = |it: &mut Kept| it.downcast_ref().is_some_and(Region::is_home_captured);
    let staying = Vec::from_iter(ended.extract_if(.., must_stay));
    ENDED.lock().extend(staying);
    KEPT.fetch_sub(ended.len(), SeqCst);
}

/// As [`let_go_of_graphs`], and waits briefly for a graph that has only just been destroyed, unless
/// the caller `is_satisfied`. Returns whether it is.
pub fn let_go_of_graphs_until(is_satisfied: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    loop {
        let_go_of_graphs();
        if is_satisfied() || KEPT.load(SeqCst) == 0 || start.elapsed() > PATIENCE {
            return is_satisfied();
        }
        thread::sleep(Duration::from_micros(200));
    }
}

pub(crate) fn let_go_of_all_graphs() {
    let_go_of_graphs_until(process::forked);
}
