//! The words of host memory through which the kernels and the host tell each other to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use cudarc::driver::sys::{self, CUdeviceptr};
use cudarc::driver::{CudaContext, DriverError};
use parking_lot::Mutex;

/// `Board` of `kernels.cu`.
#[derive(Debug, Default)]
#[repr(C)]
struct Words {
    gives_up: AtomicU64,
    problem: AtomicU64,
    found: AtomicU64,
    allowed: AtomicU64,
}

#[derive(Clone, Debug)]
struct Pinned {
    words: &'static Words,
    address: CUdeviceptr,
    context: Arc<CudaContext>,
}

/// Freeing pinned memory waits for the whole GPU, so it is used again instead.
static SPARE: Mutex<Vec<Pinned>> = Mutex::new(Vec::new());

/// No kernel may use it after its drop.
#[derive(Debug)]
pub(crate) struct Board(Pinned);

impl Board {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self, DriverError> {
        if let Some(spare) = SPARE
            .lock()
            .extract_if(.., |it| it.context == *context)
            .next()
        {
            spare.words.gives_up.store(0, SeqCst);
            spare.words.problem.store(0, SeqCst);
            return Ok(Self(spare));
        }
        context.bind_to_thread()?;
        let (mut memory, mut address) = (std::ptr::null_mut(), 0);
        // SAFETY: the outputs are writable. The memory is aligned, and its context is kept for good.
        let words = unsafe {
            let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP;
            sys::cuMemHostAlloc(&mut memory, size_of::<Words>(), flags).result()?;
            sys::cuMemHostGetDevicePointer_v2(&mut address, memory, 0).result()?;
            memory.cast::<Words>().write(Words::default());
            &*memory.cast::<Words>()
        };
        Ok(Self(Pinned {
            words,
            address,
            context: context.clone(),
        }))
    }

    pub fn address(&self) -> CUdeviceptr {
        self.0.address
    }

    /// Ends every wait of every kernel, for good.
    pub fn give_up(&self) {
        self.0.words.gives_up.store(1, SeqCst);
    }

    /// Why a kernel has refused its counts, if one has.
    pub fn problem(&self) -> Option<String> {
        let words = self.0.words;
        let [problem, found, allowed] =
            [&words.problem, &words.found, &words.allowed].map(|it| it.load(SeqCst));
        let problem = match problem {
            0 => return None,
            1 => Problem::ShortSource,
            2 => Problem::NoRoom,
            _ => Problem::OtherWidth,
        };
        Some(problem.describe("that rank", found, allowed))
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        SPARE.lock().push(self.0.clone());
    }
}

/// What can be wrong with the counts of an uneven exchange.
#[derive(Clone, Copy)]
pub(crate) enum Problem {
    ShortSource,
    NoRoom,
    OtherWidth,
}

impl Problem {
    pub fn describe(self, rank: &str, found: u64, allowed: u64) -> String {
        match self {
            Self::ShortSource => format!(
                "the counts of {rank} add up to {found} rows, and its source has {allowed}; send no \
                 more than it has"
            ),
            Self::NoRoom => format!(
                "{rank} is sent {found} rows, and has room for {allowed}; give it a larger destination"
            ),
            Self::OtherWidth => format!(
                "the rows of {rank} have {allowed} bytes, and a peer's {found}; give all ranks the same \
                 width and type"
            ),
        }
    }
}
