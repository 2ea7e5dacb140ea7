//! The entry points of NVSHMEM's host library. Like the real ones, most end the process on misuse.

mod collective;
mod heap;
mod init;
mod multicast;
mod rma;
mod signal;
mod team;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::cuda::context::Context;
use crate::cuda::stream::Handle;
use crate::engine;
use crate::ffi::{self, Failure, Result, Status, ensure, lock, unsupported};
use crate::leaks::Live;
use crate::memory::Address;
use crate::os;
use crate::settings::{NvshmemMode, SETTINGS};
use crate::task::Task;

const INVALID_VALUE: Status = 1;
const NOT_SUPPORTED: Status = 3;
const INTERNAL: Status = 7;

/// What exists between initialization and finalization.
struct World {
    context: Context,
    all: Arc<team::Team>,
    teams: Mutex<BTreeMap<team::Id, Arc<team::Team>>>,
    /// The duplicates of each team that has some.
    slots: Mutex<multicast::Slots>,
    heap: Mutex<BTreeMap<Address, heap::Block>>,
    /// The start and length of each registered buffer.
    registered: Mutex<BTreeMap<Address, usize>>,
    /// Non-blocking transfers that no quiet has completed yet.
    outstanding: Mutex<Vec<rma::Transfer>>,
    _live: Live,
}

static WORLD: Mutex<Option<Arc<World>>> = Mutex::new(None);

fn world() -> Result<Arc<World>> {
    lock(&WORLD)
        .clone()
        .ok_or(Failure::new(INTERNAL, "NVSHMEM is not initialized"))
}

impl World {
    fn submit(&self, stream: Handle, task: Task) -> Result {
        let stream = stream.resolve_in(|| Ok(self.context))?;
        let mut engine = engine::lock();
        ensure!(
            engine.stream(stream)?.context == self.context.id,
            INVALID_VALUE,
            "the stream is not in NVSHMEM's context"
        );
        engine.submit(stream, task)
    }

    /// Whether only a network reaches the PE.
    fn is_remote(&self, pe: usize) -> bool {
        machine(pe) != machine(self.all.host.rank)
    }

    fn require_own_gpu(&self) -> Result {
        ensure!(
            SETTINGS.nvshmem_mode != NvshmemMode::SharedGpu,
            NOT_SUPPORTED,
            "not supported when PEs share a GPU without MPS"
        );
        Ok(())
    }
}

/// The number of the machine that a PE runs on.
fn machine(pe: usize) -> usize {
    match SETTINGS.nvshmem_mode {
        NvshmemMode::Remote => pe,
        NvshmemMode::Cyclic => pe % 2,
        _ => 0,
    }
}

/// Exports `$function` from release `$since` on. For an older one the dynamic loader, which asks an
/// indirect function for the address, finds none. A module can have one of these.
macro_rules! export_since {
    ($since:expr, $name:expr, $function:path) => {
        #[unsafe(export_name = $name)]
        extern "C" fn resolve() -> *const () {
            let (major, minor) = $since;
            match $crate::settings::SETTINGS.nvshmem >= $crate::settings::Version(major, minor, 0) {
                true => $function as *const (),
                false => std::ptr::null(),
            }
        }
        std::arch::global_asm!(concat!(".type ", $name, ", %gnu_indirect_function"));
    };
}
use export_since;

fn exit() -> ! {
    os::_exit(255)
}

/// Runs the body of an entry point that ends the process if it fails.
fn fatal<T>(name: &'static str, body: impl FnOnce(Arc<World>) -> Result<T>) -> T {
    ffi::enter_for(name, || body(world()?)).unwrap_or_else(|| exit())
}

/// The same for one that has a status, which only an injected fault makes other than 0.
fn fatal_with_status(name: &'static str, body: impl FnOnce(Arc<World>) -> Result) -> Status {
    ffi::enter(name, || {
        world().and_then(body).or_else(|failure| {
            failure.report(name);
            exit()
        })
    })
}

unsupported! {
    NOT_SUPPORTED;
    nvshmemx_cumodule_init nvshmemx_cumodule_finalize nvshmemx_culibrary_init
    nvshmemx_culibrary_finalize
}
