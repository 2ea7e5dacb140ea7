//! Initialization through a unique id, and finalization.

use std::ffi::{c_int, c_uint};
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex};

use super::team::Team;
use super::{INTERNAL, INVALID_VALUE, WORLD, World, fatal};
use crate::cuda::context;
use crate::ffi::{self, Failure, Out, Result, Status, ensure, lock};
use crate::leaks::Live;
use crate::mail::{ID_BYTES, Topic};
use crate::settings::{NvshmemMode, SETTINGS, Version};
use crate::task;

const WITH_UNIQUE_ID: c_uint = 1 << 3;
const BOOTSTRAPPED: c_int = 1;

static STATUS: AtomicI32 = AtomicI32::new(0);

/// The start of `nvshmemx_init_attr_t`, which is the same in every version.
#[repr(C)]
struct Attributes {
    _versions_and_mpi: [usize; 4],
    id: *const [u8; ID_BYTES],
    rank: c_int,
    size: c_int,
}

#[unsafe(no_mangle)]
extern "C" fn nvshmemx_vendor_get_version_info(
    major: &mut c_int,
    minor: &mut c_int,
    patch: &mut c_int,
) {
    Version(*major, *minor, *patch) = SETTINGS.nvshmem;
}

#[unsafe(no_mangle)]
extern "C" fn nvshmemx_get_uniqueid(out: Out<[u8; ID_BYTES]>) -> Status {
    ffi::enter("nvshmemx_get_uniqueid", || {
        let mut id = Topic::random().to_id();
        id[..4].copy_from_slice(&((1 << 16) + ID_BYTES as c_int).to_ne_bytes());
        out.set(id)
    })
}

/// Like the real one, this keeps the pointer and not the id.
#[unsafe(no_mangle)]
extern "C" fn nvshmemx_set_attr_uniqueid_args(
    rank: c_int,
    size: c_int,
    id: *const [u8; ID_BYTES],
    attributes: &mut Attributes,
) -> Status {
    ffi::enter("nvshmemx_set_attr_uniqueid_args", || {
        (attributes.id, attributes.rank, attributes.size) = (id, rank, size);
        Ok(())
    })
}

fn bootstrap(flags: c_uint, attributes: Option<&Attributes>) -> Result<Team> {
    // The real library does the same under any launcher that does not speak its PMI.
    let Some(attributes) = attributes.filter(|_| flags & WITH_UNIQUE_ID != 0) else {
        return Ok(Team::new(Topic::random(), 0, vec![0]));
    };
    let Attributes { id, rank, size, .. } = *attributes;
    // SAFETY: the caller must keep the id alive until this call returns.
    let topic = unsafe { id.as_ref() }.and_then(Topic::from_id);
    let topic = topic.ok_or(Failure::new(
        INVALID_VALUE,
        "the id did not come from nvshmemx_get_uniqueid",
    ))?;
    ensure!(
        (0..size).contains(&rank),
        INVALID_VALUE,
        "invalid PE {rank} of {size}"
    );
    let all = Team::new(topic, rank as usize, (0..size as usize).collect());
    task::block_on(all.host.compare(&format!("init of {size} PEs"), []))?;
    Ok(all)
}

#[unsafe(no_mangle)]
extern "C" fn nvshmemx_hostlib_init_attr(flags: c_uint, attributes: Option<&Attributes>) -> Status {
    ffi::enter("nvshmemx_hostlib_init_attr", || {
        ensure!(
            lock(&WORLD).is_none(),
            INTERNAL,
            "NVSHMEM is already initialized"
        );
        let all = Arc::new(bootstrap(flags, attributes)?);
        STATUS.store(BOOTSTRAPPED, Ordering::SeqCst);
        let (context, status) = match (context::current(), SETTINGS.nvshmem_mode) {
            (Ok(context), NvshmemMode::SharedGpu) => (context, 3),
            (Ok(context), NvshmemMode::Mps) => (context, 4),
            (Ok(context), mode) if mode != NvshmemMode::Failed => (context, 2),
            // Up to 3.4, only the init status tells of the failure.
            _ if SETTINGS.nvshmem < Version(3, 5, 0) => return Ok(()),
            _ => return Err(Failure::new(INTERNAL, "found no usable GPU")),
        };
        let world = Arc::new(World {
            context,
            teams: Mutex::new(Team::predefined(&all)),
            slots: Mutex::default(),
            all,
            heap: Mutex::default(),
            registered: Mutex::default(),
            outstanding: Mutex::default(),
            _live: Live::new("NVSHMEM initialization"),
        });
        world.duplicate_predefined_teams()?;
        *lock(&WORLD) = Some(world);
        STATUS.store(status, Ordering::SeqCst);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvshmemx_init_status() -> c_int {
    STATUS.load(Ordering::SeqCst)
}

/// Frees the heap without waiting for any stream.
#[unsafe(no_mangle)]
extern "C" fn nvshmemx_hostlib_finalize() {
    if STATUS.load(Ordering::SeqCst) <= BOOTSTRAPPED {
        return;
    }
    fatal("nvshmemx_hostlib_finalize", |world| {
        world.barrier("finalize")?;
        lock(&world.heap).clear();
        lock(&WORLD).take();
        STATUS.store(BOOTSTRAPPED, Ordering::SeqCst);
        Ok(())
    });
}
