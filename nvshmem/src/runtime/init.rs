//! Starting NVSHMEM.

use std::ffi::{c_char, c_int};
use std::sync::{Arc, OnceLock};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUdevice_attribute as Attribute;
use gpucomm_bootstrap::Job;
use gpucomm_bootstrap::backend::{Channel, note_gpu_sharers};
use nvshmem_sys::{Library, nvshmemx_init_attr_t, nvshmemx_uniqueid_t};
use parking_lot::Mutex;

use super::agreement::{exchange, unanimous};
use super::claim::Claim;
use super::heap::{Capacity, Heap, MIN_ALIGN};
use super::scratch::Scratch;
use super::settings::{HEAP_SIZE, Limits, MAX_MEMORY};
use super::slots::TEAM_SLOTS;
use super::{Runtime, TeamState, finalize, libraries, team_state};
use crate::error::check;
use crate::ffi::pointer;
use crate::{Bootstrap, Error, Options, Result};

const INIT_WITH_UNIQUEID: u32 = 1 << 3;
const STATUS_INITIALIZED: c_int = 2;
const STATUS_LIMITED_MPG: c_int = 3;
const ID_WORDS: usize = size_of::<nvshmemx_uniqueid_t>() / 8;

/// All that one PE can find out before it needs the others.
struct Prepared {
    library: &'static Library,
    context: Arc<CudaContext>,
    claim: Claim,
    bootstrap: Bootstrap,
    limits: Limits,
    capacity: Capacity,
    gpu: [c_char; 16],
    /// Rank 0's unique id, or zeros.
    id: [u64; ID_WORDS],
}

impl Prepared {
    /// What must be the same on every PE.
    fn settings(&self) -> [u64; 6] {
        [
            self.capacity.limit,
            self.capacity.granularity.unwrap_or(0),
            self.limits.reduce_scatter_bytes,
            self.limits.team_slots(false),
            self.limits.multicast_blocks,
            self.bootstrap as u64,
        ]
    }
}

pub(crate) fn init(job: &Job, options: &Options) -> Result<Runtime> {
    let _span = tracing::info_span!("nvshmem_init", rank = job.rank()).entered();
    let channel = job.open_channel("NVSHMEM")?;
    let ranks: Vec<usize> = (0..job.size()).collect();

    // A PE that still holds the last world would keep the others waiting for its end.
    let is_free = finalize::check_last_world_was_dropped();
    exchange(&channel, "init", is_free)?;

    // Once one PE is inside the library it cannot be called back, so all must be ready first.
    let prepared = finalize::finish_last_world().and_then(|()| prepare(job, options));
    let mine = prepared.as_ref().map(|it| (it.settings(), it.gpu, it.id));
    let all = exchange(&channel, "init settings", mine.map_err(Error::clone))?;
    let Prepared {
        library,
        context,
        mut claim,
        bootstrap,
        limits,
        capacity,
        gpu,
        ..
    } = prepared?;
    unanimous(
        "init",
        &ranks,
        all.iter().map(|(settings, ..)| settings),
        |settings| {
            format!(
                "the settings {settings:?} (heap, growth step, scratch, teams, blocks, bootstrap)"
            )
        },
    )?;
    let gpu_sharers = all.iter().filter(|(_, theirs, _)| *theirs == gpu).count() as u64;
    note_gpu_sharers(&context, gpu_sharers as usize);
    let (.., id) = all[0];

    // NVSHMEM opens NCCL by name, which gives it the copy that is open already.
    if gpu_sharers == 1
        && let Err(error) = nccl_sys::load()
    {
        tracing::debug!(%error, "NVSHMEM looks for NCCL by itself");
    }

    claim.keep();
    let channel = Arc::new(channel.on_gpu(&context, true)?);
    let id = (bootstrap == Bootstrap::UniqueId).then_some(id);
    let status = {
        let _guard = channel.uninterruptible("nvshmemx_hostlib_init_attr");
        // SAFETY: NVSHMEM has just started in the current context, and the claim keeps threads out.
        start(library, job, id).and_then(|status| Ok((status, unsafe { libraries::init_all() }?)))
    };
    let outcome = status.as_ref().map(drop).map_err(Error::clone);
    let started = exchange(&channel, "init status", outcome).and_then(|_| {
        let (status, has_libraries) = status?;
        let is_limited = status == STATUS_LIMITED_MPG;
        let scratch = allocate_scratch(library, &channel)?;
        let mut heap = Heap::new(capacity, scratch);
        heap.insert(scratch, MIN_ALIGN);
        let peer = library.nvshmem_ptr()?;
        // SAFETY: the library is running, the claim keeps other threads out of it, `scratch` lies
        // in its heap, and each PE exists.
        let is_mapped = |&pe: &usize| !unsafe { peer(pointer(scratch), pe as c_int) }.is_null();
        let predefined = predefined_teams(library, job, &channel, scratch, is_limited)?;
        if has_libraries {
            // Their launchers enqueue kernels that we do not see.
            channel.gpu().expect_uncounted_work();
            predefined[0].channel.expect_signals();
        }
        Ok(Runtime {
            library,
            calls: Mutex::default(),
            stream: context.default_stream(),
            context,
            my_pe: job.rank(),
            n_pes: job.size(),
            is_limited,
            gpu_sharers,
            limits,
            is_mapped: ranks.iter().map(is_mapped).collect(),
            predefined,
            channel: channel.clone(),
            split_teams: Mutex::default(),
            duplicates: Mutex::default(),
            heap: Mutex::new(heap),
            registry: Mutex::default(),
            releases: Mutex::default(),
            scratch: Scratch::new(scratch),
            may_feed_other_gpus: false.into(),
            allows_slices: false.into(),
        })
    });
    match &started {
        Ok(runtime) => tracing::info!(
            version = %library.version(),
            path = %library.path().display(),
            n_pes = runtime.n_pes,
            is_limited = runtime.is_limited,
            "NVSHMEM is running"
        ),
        Err(error) => {
            tracing::error!(%error, "NVSHMEM did not start");
            // The half-started library still uses the context.
            std::mem::forget(channel);
        }
    }
    started
}

fn prepare(job: &Job, options: &Options) -> Result<Prepared> {
    let mut claim = Claim::new()?;
    let library = nvshmem_sys::load()?;
    library.init()?;
    // SAFETY: this function may be called at any time.
    if unsafe { library.init_status()?() } >= STATUS_INITIALIZED {
        return Err(Error::AlreadyInitialized);
    }
    let settings = claim.settings(library, job, options)?;
    let context = job.device()?;
    context.bind_to_thread()?;
    let capacity = capacity(&settings.limits, options, &context)?;
    let gpu = context.uuid()?.bytes;
    let limits = claim.apply(settings);

    let mut id = [0; ID_WORDS];
    let bootstrap = options.bootstrap_for(library.version());
    if bootstrap == Bootstrap::UniqueId && job.rank() == 0 {
        let mut created = nvshmemx_uniqueid_t::new(library.version());
        // SAFETY: the id is filled in for this version, and the plugin is known to load.
        check("nvshmemx_get_uniqueid", unsafe {
            library.nvshmemx_get_uniqueid()?(&mut created)
        })?;
        // SAFETY: an id is plain bytes without padding.
        id = unsafe { std::mem::transmute::<nvshmemx_uniqueid_t, [u64; ID_WORDS]>(created) };
    }
    Ok(Prepared {
        library,
        context,
        claim,
        bootstrap,
        limits,
        capacity,
        gpu,
        id,
    })
}

fn capacity(limits: &Limits, options: &Options, context: &CudaContext) -> Result<Capacity> {
    let supports = |attribute| context.attribute(attribute).is_ok_and(|value| value != 0);
    let grows = limits.may_grow
        && supports(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)
        && supports(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
    let (limit, setting) = match grows {
        // The library's own blocks, the unused end of the last step and the next step's rounding
        // lie in the same address range. With many teams the first can exceed a step.
        true => {
            let reserved = 3 * limits.granularity + ((limits.team_slots(false) / TEAM_SLOTS) << 24);
            (limits.max_memory.saturating_sub(reserved), MAX_MEMORY)
        }
        false => (limits.fixed_heap, HEAP_SIZE),
    };
    let (limit, setting) = match options.heap_size {
        Some(bytes) if bytes as u64 <= limit => (bytes as u64, "Options::heap_size"),
        _ => (limit, setting),
    };
    if !grows && !limits.is_on_host && limit > context.mem_get_info()?.0 as u64 {
        let problem = "the GPU has less memory free; choose a smaller heap";
        return Err(Error::setting(HEAP_SIZE, &limit.to_string(), problem));
    }
    // The scratch words come on top of what the user may allocate.
    let limit = limit + MIN_ALIGN;
    Ok(Capacity {
        limit,
        setting,
        granularity: grows.then_some(limits.granularity),
    })
}

/// Initializes the library, and returns its status once that and the PE numbers are right.
fn start(library: &Library, job: &Job, id: Option<[u64; ID_WORDS]>) -> Result<c_int> {
    let (rank, size) = (job.rank(), job.size());
    let mut attributes = nvshmemx_init_attr_t::new(library.version());
    // SAFETY: the context is current, the settings and the plugin have been checked, and the claim
    // keeps other threads out. `attributes` points to `id`, which outlives the last call.
    let (status, pe, n_pes) = unsafe {
        let id = id.map(|id| std::mem::transmute::<[u64; ID_WORDS], nvshmemx_uniqueid_t>(id));
        let (flags, attributes) = match &id {
            Some(id) => {
                let set = library.nvshmemx_set_attr_uniqueid_args()?;
                let status = set(rank as c_int, size as c_int, id, &mut attributes);
                check("nvshmemx_set_attr_uniqueid_args", status)?;
                (INIT_WITH_UNIQUEID, &raw mut attributes)
            }
            None => (0, std::ptr::null_mut()),
        };
        check(
            "nvshmemx_hostlib_init_attr",
            library.init()?(flags, attributes),
        )?;
        // Up to 3.4 that call reports success even when it found no usable GPU.
        let status = library.init_status()?();
        if status < STATUS_INITIALIZED {
            return Err(Error::NotInitialized { status });
        }
        (
            status,
            library.nvshmem_my_pe()?(),
            library.nvshmem_n_pes()?(),
        )
    };
    if (pe as usize, n_pes as usize) != (rank, size) {
        return Err(Error::WrongIdentity {
            pe,
            n_pes,
            rank,
            size,
        });
    }
    Ok(status)
}

fn allocate_scratch(library: &Library, channel: &Channel) -> Result<u64> {
    let _guard = channel.uninterruptible("nvshmem_malloc");
    // SAFETY: the library is running, the claim keeps other threads out, and all PEs do the same.
    match unsafe { library.nvshmem_malloc()?(MIN_ALIGN as usize) }.expose_provenance() {
        0 => Err(Error::NoBlock { bytes: MIN_ALIGN }),
        address => Ok(address as u64),
    }
}

fn predefined_teams(
    library: &Library,
    job: &Job,
    channel: &Channel,
    scratch: u64,
    is_limited: bool,
) -> Result<Vec<Arc<TeamState>>> {
    let last = if is_limited {
        team_state::WORLD
    } else {
        team_state::SAME_MYPE_NODE
    };
    let mut teams: Vec<TeamState> = Vec::new();
    for (handle, name) in (team_state::WORLD..=last).zip(["world", "shared", "node", "cross-node"])
    {
        let (members, has_multicast) = match is_limited {
            true => ((0..job.size()).collect(), false),
            // SAFETY: the claim keeps other threads out, and predefined teams are always live.
            false => unsafe { team_state::describe(library, handle, scratch) }?,
        };
        // NVSHMEM makes up the cross-node team as if each host's PEs were consecutive.
        let all_have_it = || exchange(channel, "init teams", Ok(members.contains(&job.rank())));
        if handle == team_state::SAME_MYPE_NODE && all_have_it()?.contains(&false) {
            break;
        }
        let channel = channel.split_as("NVSHMEM world", &members, true)?;
        let channel = channel.ok_or(Error::Call {
            call: "nvshmem_team_n_pes",
            status: -1,
        })?;
        channel.set_name(name);
        teams.push(TeamState {
            handle,
            members,
            channel,
            order: Mutex::default(),
            broadcasts_by_node: false,
            has_multicast,
            has_duplicates: OnceLock::new(),
        });
    }
    let across = teams.get(team_state::SAME_MYPE_NODE as usize);
    let hosts = across.map_or(1, |across| across.members.len());
    teams[0].broadcasts_by_node = 1 < hosts && hosts < job.size();
    Ok(teams.into_iter().map(Arc::new).collect())
}
