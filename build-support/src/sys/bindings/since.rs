//! The release that added each function.

use gpucomm_locate::{Component, Version};

/// A release and the functions that it added. A name that ends in `*` is a prefix.
type Additions = (Version, &'static [&'static str]);

const fn v(major: u32, minor: u32, patch: u32) -> Version {
    Version::new(major, minor, patch)
}

const NCCL: &[Additions] = &[
    (v(2, 13, 0), &["ncclGetLastError"]),
    (v(2, 14, 0), &["ncclCommInitRankConfig", "ncclCommFinalize"]),
    (v(2, 18, 0), &["ncclCommSplit"]),
    (
        v(2, 19, 0),
        &[
            "ncclMemAlloc",
            "ncclMemFree",
            "ncclCommRegister",
            "ncclCommDeregister",
        ],
    ),
    (v(2, 22, 0), &["ncclGroupSimulateEnd"]),
    (v(2, 23, 0), &["ncclCommInitRankScalable"]),
    (v(2, 24, 0), &["ncclResetDebugInit"]),
    (
        v(2, 27, 0),
        &[
            "ncclCommShrink",
            "ncclCommWindowRegister",
            "ncclCommWindowDeregister",
        ],
    ),
    (v(2, 28, 3), &["ncclAlltoAll", "ncclGather", "ncclScatter"]),
    (v(2, 28, 7), &["ncclCommRevoke"]),
    (
        v(2, 29, 2),
        &["ncclCommGetUniqueId", "ncclCommGrow", "ncclWinGetUserPtr"],
    ),
    (
        v(2, 29, 2),
        &["ncclPutSignal", "ncclSignal", "ncclWaitSignal"],
    ),
    (
        v(2, 29, 7),
        &["ncclCommSuspend", "ncclCommResume", "ncclCommMemStats"],
    ),
    (v(2, 30, 4), &["ncclParam*"]),
    (
        v(2, 31, 0),
        &[
            "ncclAllReduceConfig",
            "ncclBroadcastConfig",
            "ncclReduceConfig",
            "ncclAllGatherConfig",
        ],
    ),
    (
        v(2, 31, 0),
        &[
            "ncclReduceScatterConfig",
            "ncclAlltoAllConfig",
            "ncclGatherConfig",
            "ncclScatterConfig",
        ],
    ),
    (v(2, 32, 0), &["ncclSetEncryption"]),
];

const NVSHMEM: &[Additions] = &[
    (
        v(2, 11, 0),
        &[
            "nvshmemx_hostlib_*",
            "nvshmemx_get_uniqueid",
            "nvshmemx_set_attr_uniqueid_args",
        ],
    ),
    (
        v(3, 3, 0),
        &[
            "nvshmemx_buffer_register_symmetric",
            "nvshmemx_buffer_unregister_symmetric",
        ],
    ),
    (
        v(3, 3, 0),
        &["nvshmemx_culibrary_*", "nvshmemx_set_attr_mpi_comm_args"],
    ),
    (
        v(3, 3, 0),
        &["nvshmemx_team_get_uniqueid", "nvshmemx_team_init"],
    ),
    (v(3, 5, 0), &["nvshmemx_qp_create"]),
    (
        v(3, 6, 0),
        &["nvshmemx_buffer_register_symmetric_at_preferred_address"],
    ),
    (v(3, 7, 0), &["nvshmemx_flush*", "nvshmemx_half_atomic_*"]),
    (
        v(3, 7, 0),
        &["nvshmemx_float_atomic_*", "nvshmemx_double_atomic_*"],
    ),
    (
        v(3, 8, 0),
        &[
            "nvshmemx_collective_launch*",
            "nvshmemx_region_*",
            "nvshmemx_signal_counted_reset",
        ],
    ),
];

/// The least release that the function `name` of the checked-in declarations needs.
pub fn since(component: Component, name: &str) -> Version {
    let additions = if component == Component::Nccl {
        NCCL
    } else {
        NVSHMEM
    };
    let matches = |pattern: &&str| {
        pattern
            .strip_suffix('*')
            .map_or(*pattern == name, |prefix| name.starts_with(prefix))
    };
    additions
        .iter()
        .find(|(_, names)| names.iter().any(matches))
        .map_or(component.supported().start, |&(version, _)| version)
}
