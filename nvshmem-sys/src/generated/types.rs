// Generated from the headers of NVSHMEM 3.9.1; see CONTRIBUTING.md before you edit.
// Copyright (c) NVIDIA CORPORATION & AFFILIATES. See NOTICE for the licence.

pub const NVSHMEM_TEAM_CONFIG_MASK_NUM_CONTEXTS: i32 = 1;
pub const NVSHMEM_TEAM_CONFIG_MASK_UNIQUEID: i32 = 2;
pub const NVSHMEM_VENDOR_MAJOR_VERSION: i32 = 3;
pub const NVSHMEM_VENDOR_MINOR_VERSION: i32 = 9;
pub const NVSHMEM_VENDOR_PATCH_VERSION: i32 = 1;
pub const NVSHMEM_VENDOR_PACKAGE_VERSION: i32 = 0;
pub const NVSHMEM_VENDOR_STRING: &::core::ffi::CStr = c"NVSHMEM v3.9.1";
pub const NVSHMEM_MAJOR_VERSION: i32 = 1;
pub const NVSHMEM_MINOR_VERSION: i32 = 3;
pub const NVSHMEM_VENDOR_VERSION: i32 = 30901;
pub const NVSHMEM_MAX_NAME_LEN: i32 = 256;
#[repr(C)]
#[derive(Debug)]
pub struct CUstream_st {
    _unused: [u8; 0],
}
pub type cudaStream_t = *mut CUstream_st;
#[repr(C)]
#[derive(Debug)]
pub struct CUmod_st {
    _unused: [u8; 0],
}
pub type CUmodule = *mut CUmod_st;
#[repr(C)]
#[derive(Debug)]
pub struct CUlib_st {
    _unused: [u8; 0],
}
pub type CUlibrary = *mut CUlib_st;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct dim3 {
    pub x: ::core::ffi::c_uint,
    pub y: ::core::ffi::c_uint,
    pub z: ::core::ffi::c_uint,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of dim3"][::core::mem::size_of::<dim3>() - 12usize];
    ["Alignment of dim3"][::core::mem::align_of::<dim3>() - 4usize];
    ["Offset of field: dim3::x"][::core::mem::offset_of!(dim3, x) - 0usize];
    ["Offset of field: dim3::y"][::core::mem::offset_of!(dim3, y) - 4usize];
    ["Offset of field: dim3::z"][::core::mem::offset_of!(dim3, z) - 8usize];
};
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct __half {
    pub x: ::core::ffi::c_ushort,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of __half"][::core::mem::size_of::<__half>() - 2usize];
    ["Alignment of __half"][::core::mem::align_of::<__half>() - 2usize];
    ["Offset of field: __half::x"][::core::mem::offset_of!(__half, x) - 0usize];
};
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct __nv_bfloat16 {
    pub x: ::core::ffi::c_ushort,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of __nv_bfloat16"][::core::mem::size_of::<__nv_bfloat16>() - 2usize];
    ["Alignment of __nv_bfloat16"][::core::mem::align_of::<__nv_bfloat16>() - 2usize];
    ["Offset of field: __nv_bfloat16::x"][::core::mem::offset_of!(__nv_bfloat16, x) - 0usize];
};
pub type half = __half;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct cudaLaunchConfig_t {
    pub gridDim: dim3,
    pub blockDim: dim3,
    pub dynamicSmemBytes: usize,
    pub stream: cudaStream_t,
    pub attrs: *mut ::core::ffi::c_void,
    pub numAttrs: ::core::ffi::c_uint,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of cudaLaunchConfig_t"][::core::mem::size_of::<cudaLaunchConfig_t>() - 56usize];
    ["Alignment of cudaLaunchConfig_t"][::core::mem::align_of::<cudaLaunchConfig_t>() - 8usize];
    ["Offset of field: cudaLaunchConfig_t::gridDim"]
        [::core::mem::offset_of!(cudaLaunchConfig_t, gridDim) - 0usize];
    ["Offset of field: cudaLaunchConfig_t::blockDim"]
        [::core::mem::offset_of!(cudaLaunchConfig_t, blockDim) - 12usize];
    ["Offset of field: cudaLaunchConfig_t::dynamicSmemBytes"]
        [::core::mem::offset_of!(cudaLaunchConfig_t, dynamicSmemBytes) - 24usize];
    ["Offset of field: cudaLaunchConfig_t::stream"]
        [::core::mem::offset_of!(cudaLaunchConfig_t, stream) - 32usize];
    ["Offset of field: cudaLaunchConfig_t::attrs"]
        [::core::mem::offset_of!(cudaLaunchConfig_t, attrs) - 40usize];
    ["Offset of field: cudaLaunchConfig_t::numAttrs"]
        [::core::mem::offset_of!(cudaLaunchConfig_t, numAttrs) - 48usize];
};
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nvshmemx_uniqueid_v1 {
    pub version: ::core::ffi::c_int,
    pub internal: [::core::ffi::c_char; 124usize],
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of nvshmemx_uniqueid_v1"][::core::mem::size_of::<nvshmemx_uniqueid_v1>() - 128usize];
    ["Alignment of nvshmemx_uniqueid_v1"][::core::mem::align_of::<nvshmemx_uniqueid_v1>() - 4usize];
    ["Offset of field: nvshmemx_uniqueid_v1::version"]
        [::core::mem::offset_of!(nvshmemx_uniqueid_v1, version) - 0usize];
    ["Offset of field: nvshmemx_uniqueid_v1::internal"]
        [::core::mem::offset_of!(nvshmemx_uniqueid_v1, internal) - 4usize];
};
pub type nvshmemx_uniqueid_t = nvshmemx_uniqueid_v1;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nvshmemx_uniqueid_args_v1 {
    pub version: ::core::ffi::c_int,
    pub id: *mut nvshmemx_uniqueid_v1,
    pub myrank: ::core::ffi::c_int,
    pub nranks: ::core::ffi::c_int,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of nvshmemx_uniqueid_args_v1"]
        [::core::mem::size_of::<nvshmemx_uniqueid_args_v1>() - 24usize];
    ["Alignment of nvshmemx_uniqueid_args_v1"]
        [::core::mem::align_of::<nvshmemx_uniqueid_args_v1>() - 8usize];
    ["Offset of field: nvshmemx_uniqueid_args_v1::version"]
        [::core::mem::offset_of!(nvshmemx_uniqueid_args_v1, version) - 0usize];
    ["Offset of field: nvshmemx_uniqueid_args_v1::id"]
        [::core::mem::offset_of!(nvshmemx_uniqueid_args_v1, id) - 8usize];
    ["Offset of field: nvshmemx_uniqueid_args_v1::myrank"]
        [::core::mem::offset_of!(nvshmemx_uniqueid_args_v1, myrank) - 16usize];
    ["Offset of field: nvshmemx_uniqueid_args_v1::nranks"]
        [::core::mem::offset_of!(nvshmemx_uniqueid_args_v1, nranks) - 20usize];
};
pub type nvshmemx_uniqueid_args_t = nvshmemx_uniqueid_args_v1;
impl nvshmemx_signal_op_t {
    pub const NVSHMEM_SIGNAL_SET: nvshmemx_signal_op_t = nvshmemx_signal_op_t(9);
    pub const NVSHMEM_SIGNAL_ADD: nvshmemx_signal_op_t = nvshmemx_signal_op_t(10);
}
#[repr(transparent)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq)]
pub struct nvshmemx_signal_op_t(pub ::core::ffi::c_uint);
pub type nvshmemx_qp_handle_t = ::core::ffi::c_int;
pub type nvshmemx_team_uniqueid_t = u64;
pub type nvshmem_team_t = i32;
pub type nvshmemx_team_t = nvshmem_team_t;
impl nvshmem_team_id_t {
    pub const NVSHMEM_TEAM_INVALID: nvshmem_team_id_t = nvshmem_team_id_t(-1);
    pub const NVSHMEM_TEAM_WORLD: nvshmem_team_id_t = nvshmem_team_id_t(0);
    pub const NVSHMEM_TEAM_WORLD_INDEX: nvshmem_team_id_t = nvshmem_team_id_t(0);
    pub const NVSHMEM_TEAM_SHARED: nvshmem_team_id_t = nvshmem_team_id_t(1);
    pub const NVSHMEM_TEAM_SHARED_INDEX: nvshmem_team_id_t = nvshmem_team_id_t(1);
    pub const NVSHMEMX_TEAM_NODE: nvshmem_team_id_t = nvshmem_team_id_t(2);
    pub const NVSHMEM_TEAM_NODE_INDEX: nvshmem_team_id_t = nvshmem_team_id_t(2);
    pub const NVSHMEMX_TEAM_SAME_MYPE_NODE: nvshmem_team_id_t = nvshmem_team_id_t(3);
    pub const NVSHMEM_TEAM_SAME_MYPE_NODE_INDEX: nvshmem_team_id_t = nvshmem_team_id_t(3);
    pub const NVSHMEM_TEAM_SAME_GPU_INDEX: nvshmem_team_id_t = nvshmem_team_id_t(4);
    pub const NVSHMEM_TEAM_GPU_LEADERS_INDEX: nvshmem_team_id_t = nvshmem_team_id_t(5);
    pub const NVSHMEM_TEAM_MC_SHARED: nvshmem_team_id_t = nvshmem_team_id_t(6);
    pub const NVSHMEM_TEAM_MC_SHARED_INDEX: nvshmem_team_id_t = nvshmem_team_id_t(6);
    pub const NVSHMEM_TEAM_CFT_SHARED: nvshmem_team_id_t = nvshmem_team_id_t(7);
    pub const NVSHMEM_TEAM_CFT_SHARED_INDEX: nvshmem_team_id_t = nvshmem_team_id_t(7);
    pub const NVSHMEM_TEAM_CFT_MC_SHARED: nvshmem_team_id_t = nvshmem_team_id_t(8);
    pub const NVSHMEM_TEAM_CFT_MC_SHARED_INDEX: nvshmem_team_id_t = nvshmem_team_id_t(8);
    pub const NVSHMEM_TEAMS_MIN: nvshmem_team_id_t = nvshmem_team_id_t(9);
    pub const NVSHMEM_TEAM_INDEX_MAX: nvshmem_team_id_t = nvshmem_team_id_t(2147483647);
}
#[repr(transparent)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq)]
pub struct nvshmem_team_id_t(pub ::core::ffi::c_int);
impl nvshmemx_smem_amount_t {
    pub const NVSHMEMX_SMEM_RECOMMENDED: nvshmemx_smem_amount_t = nvshmemx_smem_amount_t(0);
    pub const NVSHMEMX_SMEM_MINIMUM: nvshmemx_smem_amount_t = nvshmemx_smem_amount_t(1);
    pub const NVSHMEMX_SMEM_BARRIERS_ONLY: nvshmemx_smem_amount_t = nvshmemx_smem_amount_t(2);
    pub const NVSHMEMX_SMEM_AMOUNT_MAX: nvshmemx_smem_amount_t = nvshmemx_smem_amount_t(2147483647);
}
#[repr(transparent)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq)]
pub struct nvshmemx_smem_amount_t(pub ::core::ffi::c_uint);
pub type nvshmemx_region_handle_t = u64;
impl nvshmemx_region_hint_t {
    pub const NVSHMEMX_REGION_HINT_NONE: nvshmemx_region_hint_t = nvshmemx_region_hint_t(0);
    pub const NVSHMEMX_REGION_HINT_BATCH_RMA: nvshmemx_region_hint_t = nvshmemx_region_hint_t(1);
}
#[repr(transparent)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq)]
pub struct nvshmemx_region_hint_t(pub ::core::ffi::c_uint);
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nvshmemx_region_attrs {
    pub hints: u32,
    pub reserved: [::core::ffi::c_char; 60usize],
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of nvshmemx_region_attrs"][::core::mem::size_of::<nvshmemx_region_attrs>() - 64usize];
    ["Alignment of nvshmemx_region_attrs"]
        [::core::mem::align_of::<nvshmemx_region_attrs>() - 4usize];
    ["Offset of field: nvshmemx_region_attrs::hints"]
        [::core::mem::offset_of!(nvshmemx_region_attrs, hints) - 0usize];
    ["Offset of field: nvshmemx_region_attrs::reserved"]
        [::core::mem::offset_of!(nvshmemx_region_attrs, reserved) - 4usize];
};
pub type nvshmemx_region_attrs_t = nvshmemx_region_attrs;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nvshmemx_init_args_v2 {
    pub version: ::core::ffi::c_int,
    pub uid_args: nvshmemx_uniqueid_args_t,
    pub cuda_device_id: ::core::ffi::c_int,
    pub content: [::core::ffi::c_char; 92usize],
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of nvshmemx_init_args_v2"][::core::mem::size_of::<nvshmemx_init_args_v2>() - 128usize];
    ["Alignment of nvshmemx_init_args_v2"]
        [::core::mem::align_of::<nvshmemx_init_args_v2>() - 8usize];
    ["Offset of field: nvshmemx_init_args_v2::version"]
        [::core::mem::offset_of!(nvshmemx_init_args_v2, version) - 0usize];
    ["Offset of field: nvshmemx_init_args_v2::uid_args"]
        [::core::mem::offset_of!(nvshmemx_init_args_v2, uid_args) - 8usize];
    ["Offset of field: nvshmemx_init_args_v2::cuda_device_id"]
        [::core::mem::offset_of!(nvshmemx_init_args_v2, cuda_device_id) - 32usize];
    ["Offset of field: nvshmemx_init_args_v2::content"]
        [::core::mem::offset_of!(nvshmemx_init_args_v2, content) - 36usize];
};
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nvshmemx_init_args_v1 {
    pub version: ::core::ffi::c_int,
    pub uid_args: nvshmemx_uniqueid_args_t,
    pub content: [::core::ffi::c_char; 96usize],
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of nvshmemx_init_args_v1"][::core::mem::size_of::<nvshmemx_init_args_v1>() - 128usize];
    ["Alignment of nvshmemx_init_args_v1"]
        [::core::mem::align_of::<nvshmemx_init_args_v1>() - 8usize];
    ["Offset of field: nvshmemx_init_args_v1::version"]
        [::core::mem::offset_of!(nvshmemx_init_args_v1, version) - 0usize];
    ["Offset of field: nvshmemx_init_args_v1::uid_args"]
        [::core::mem::offset_of!(nvshmemx_init_args_v1, uid_args) - 8usize];
    ["Offset of field: nvshmemx_init_args_v1::content"]
        [::core::mem::offset_of!(nvshmemx_init_args_v1, content) - 32usize];
};
pub type nvshmemx_init_args_t = nvshmemx_init_args_v2;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nvshmemx_init_attr_v2 {
    pub version: ::core::ffi::c_int,
    pub mpi_comm: *mut ::core::ffi::c_void,
    pub args: nvshmemx_init_args_t,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of nvshmemx_init_attr_v2"][::core::mem::size_of::<nvshmemx_init_attr_v2>() - 144usize];
    ["Alignment of nvshmemx_init_attr_v2"]
        [::core::mem::align_of::<nvshmemx_init_attr_v2>() - 8usize];
    ["Offset of field: nvshmemx_init_attr_v2::version"]
        [::core::mem::offset_of!(nvshmemx_init_attr_v2, version) - 0usize];
    ["Offset of field: nvshmemx_init_attr_v2::mpi_comm"]
        [::core::mem::offset_of!(nvshmemx_init_attr_v2, mpi_comm) - 8usize];
    ["Offset of field: nvshmemx_init_attr_v2::args"]
        [::core::mem::offset_of!(nvshmemx_init_attr_v2, args) - 16usize];
};
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nvshmemx_init_attr_v1 {
    pub version: ::core::ffi::c_int,
    pub mpi_comm: *mut ::core::ffi::c_void,
    pub args: nvshmemx_init_args_t,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of nvshmemx_init_attr_v1"][::core::mem::size_of::<nvshmemx_init_attr_v1>() - 144usize];
    ["Alignment of nvshmemx_init_attr_v1"]
        [::core::mem::align_of::<nvshmemx_init_attr_v1>() - 8usize];
    ["Offset of field: nvshmemx_init_attr_v1::version"]
        [::core::mem::offset_of!(nvshmemx_init_attr_v1, version) - 0usize];
    ["Offset of field: nvshmemx_init_attr_v1::mpi_comm"]
        [::core::mem::offset_of!(nvshmemx_init_attr_v1, mpi_comm) - 8usize];
    ["Offset of field: nvshmemx_init_attr_v1::args"]
        [::core::mem::offset_of!(nvshmemx_init_attr_v1, args) - 16usize];
};
pub type nvshmemx_init_attr_t = nvshmemx_init_attr_v2;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nvshmem_team_config_v2 {
    pub version: ::core::ffi::c_int,
    pub num_contexts: ::core::ffi::c_int,
    pub uniqueid: nvshmemx_team_uniqueid_t,
    pub padding: [::core::ffi::c_char; 48usize],
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of nvshmem_team_config_v2"][::core::mem::size_of::<nvshmem_team_config_v2>() - 64usize];
    ["Alignment of nvshmem_team_config_v2"]
        [::core::mem::align_of::<nvshmem_team_config_v2>() - 8usize];
    ["Offset of field: nvshmem_team_config_v2::version"]
        [::core::mem::offset_of!(nvshmem_team_config_v2, version) - 0usize];
    ["Offset of field: nvshmem_team_config_v2::num_contexts"]
        [::core::mem::offset_of!(nvshmem_team_config_v2, num_contexts) - 4usize];
    ["Offset of field: nvshmem_team_config_v2::uniqueid"]
        [::core::mem::offset_of!(nvshmem_team_config_v2, uniqueid) - 8usize];
    ["Offset of field: nvshmem_team_config_v2::padding"]
        [::core::mem::offset_of!(nvshmem_team_config_v2, padding) - 16usize];
};
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nvshmem_team_config_v1 {
    pub version: ::core::ffi::c_int,
    pub num_contexts: ::core::ffi::c_int,
    pub padding: [::core::ffi::c_char; 56usize],
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of nvshmem_team_config_v1"][::core::mem::size_of::<nvshmem_team_config_v1>() - 64usize];
    ["Alignment of nvshmem_team_config_v1"]
        [::core::mem::align_of::<nvshmem_team_config_v1>() - 4usize];
    ["Offset of field: nvshmem_team_config_v1::version"]
        [::core::mem::offset_of!(nvshmem_team_config_v1, version) - 0usize];
    ["Offset of field: nvshmem_team_config_v1::num_contexts"]
        [::core::mem::offset_of!(nvshmem_team_config_v1, num_contexts) - 4usize];
    ["Offset of field: nvshmem_team_config_v1::padding"]
        [::core::mem::offset_of!(nvshmem_team_config_v1, padding) - 8usize];
};
pub type nvshmem_team_config_t = nvshmem_team_config_v2;
impl nvshmemx_cmp_type {
    pub const NVSHMEM_CMP_EQ: nvshmemx_cmp_type = nvshmemx_cmp_type(0);
    pub const NVSHMEM_CMP_NE: nvshmemx_cmp_type = nvshmemx_cmp_type(1);
    pub const NVSHMEM_CMP_GT: nvshmemx_cmp_type = nvshmemx_cmp_type(2);
    pub const NVSHMEM_CMP_LE: nvshmemx_cmp_type = nvshmemx_cmp_type(3);
    pub const NVSHMEM_CMP_LT: nvshmemx_cmp_type = nvshmemx_cmp_type(4);
    pub const NVSHMEM_CMP_GE: nvshmemx_cmp_type = nvshmemx_cmp_type(5);
    pub const NVSHMEM_CMP_SENTINEL: nvshmemx_cmp_type = nvshmemx_cmp_type(2147483647);
}
#[repr(transparent)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq)]
pub struct nvshmemx_cmp_type(pub ::core::ffi::c_uint);
pub use self::nvshmemx_cmp_type as nvshmemx_cmp_type_t;
impl nvshmemx_thread_support {
    pub const NVSHMEM_THREAD_SINGLE: nvshmemx_thread_support = nvshmemx_thread_support(0);
    pub const NVSHMEM_THREAD_FUNNELED: nvshmemx_thread_support = nvshmemx_thread_support(1);
    pub const NVSHMEM_THREAD_SERIALIZED: nvshmemx_thread_support = nvshmemx_thread_support(2);
    pub const NVSHMEM_THREAD_MULTIPLE: nvshmemx_thread_support = nvshmemx_thread_support(3);
    pub const NVSHMEM_THREAD_TYPE_SENTINEL: nvshmemx_thread_support =
        nvshmemx_thread_support(2147483647);
}
#[repr(transparent)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq)]
pub struct nvshmemx_thread_support(pub ::core::ffi::c_uint);
pub use self::nvshmemx_thread_support as nvshmemx_thread_support_t;
impl nvshmemx_init_status_t {
    pub const NVSHMEM_STATUS_NOT_INITIALIZED: nvshmemx_init_status_t = nvshmemx_init_status_t(0);
    pub const NVSHMEM_STATUS_IS_BOOTSTRAPPED: nvshmemx_init_status_t = nvshmemx_init_status_t(1);
    pub const NVSHMEM_STATUS_IS_INITIALIZED: nvshmemx_init_status_t = nvshmemx_init_status_t(2);
    pub const NVSHMEM_STATUS_LIMITED_MPG: nvshmemx_init_status_t = nvshmemx_init_status_t(3);
    pub const NVSHMEM_STATUS_FULL_MPG: nvshmemx_init_status_t = nvshmemx_init_status_t(4);
    pub const NVSHMEM_STATUS_INVALID: nvshmemx_init_status_t = nvshmemx_init_status_t(2147483647);
}
#[repr(transparent)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq)]
pub struct nvshmemx_init_status_t(pub ::core::ffi::c_uint);
impl nvshmemx_qp_handle_index_t {
    pub const NVSHMEMX_QP_HOST: nvshmemx_qp_handle_index_t = nvshmemx_qp_handle_index_t(0);
    pub const NVSHMEMX_QP_DEFAULT: nvshmemx_qp_handle_index_t = nvshmemx_qp_handle_index_t(1);
    pub const NVSHMEMX_QP_ANY: nvshmemx_qp_handle_index_t = nvshmemx_qp_handle_index_t(2147483647);
    pub const NVSHMEMX_QP_ALL: nvshmemx_qp_handle_index_t = nvshmemx_qp_handle_index_t(2147483647);
}
#[repr(transparent)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq)]
pub struct nvshmemx_qp_handle_index_t(pub ::core::ffi::c_uint);
impl nvshmem_pe_index_t {
    pub const NVSHMEM_PE_INVALID: nvshmem_pe_index_t = nvshmem_pe_index_t(-1);
    pub const NVSHMEMX_PE_ANY: nvshmem_pe_index_t = nvshmem_pe_index_t(32768);
    pub const NVSHMEMX_PE_ALL: nvshmem_pe_index_t = nvshmem_pe_index_t(32768);
}
#[repr(transparent)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq)]
pub struct nvshmem_pe_index_t(pub ::core::ffi::c_int);
impl nvshmemx_status {
    pub const NVSHMEMX_SUCCESS: nvshmemx_status = nvshmemx_status(0);
    pub const NVSHMEMX_ERROR_INVALID_VALUE: nvshmemx_status = nvshmemx_status(1);
    pub const NVSHMEMX_ERROR_OUT_OF_MEMORY: nvshmemx_status = nvshmemx_status(2);
    pub const NVSHMEMX_ERROR_NOT_SUPPORTED: nvshmemx_status = nvshmemx_status(3);
    pub const NVSHMEMX_ERROR_SYMMETRY: nvshmemx_status = nvshmemx_status(4);
    pub const NVSHMEMX_ERROR_GPU_NOT_SELECTED: nvshmemx_status = nvshmemx_status(5);
    pub const NVSHMEMX_ERROR_COLLECTIVE_LAUNCH_FAILED: nvshmemx_status = nvshmemx_status(6);
    pub const NVSHMEMX_ERROR_INTERNAL: nvshmemx_status = nvshmemx_status(7);
    pub const NVSHMEMX_ERROR_SENTINEL: nvshmemx_status = nvshmemx_status(2147483647);
}
#[repr(transparent)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq)]
pub struct nvshmemx_status(pub ::core::ffi::c_uint);
impl flags {
    pub const NVSHMEMX_INIT_THREAD_PES: flags = flags(1);
    pub const NVSHMEMX_INIT_WITH_MPI_COMM: flags = flags(2);
    pub const NVSHMEMX_INIT_WITH_SHMEM: flags = flags(4);
    pub const NVSHMEMX_INIT_WITH_UNIQUEID: flags = flags(8);
    pub const NVSHMEMX_INIT_MAX: flags = flags(-2147483648);
}
#[repr(transparent)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq)]
pub struct flags(pub ::core::ffi::c_int);
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nvshmemx_collective_launch_attr {
    pub cuda_config: cudaLaunchConfig_t,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of nvshmemx_collective_launch_attr"]
        [::core::mem::size_of::<nvshmemx_collective_launch_attr>() - 56usize];
    ["Alignment of nvshmemx_collective_launch_attr"]
        [::core::mem::align_of::<nvshmemx_collective_launch_attr>() - 8usize];
    ["Offset of field: nvshmemx_collective_launch_attr::cuda_config"]
        [::core::mem::offset_of!(nvshmemx_collective_launch_attr, cuda_config) - 0usize];
};
pub type nvshmemx_collective_launch_attr_t = nvshmemx_collective_launch_attr;
