//! The host functions of the device API. `nccl.h` does not declare them, so `nccl-sys` lacks them.
//!
//! Their structs differ between releases, and are known only through a [`Layout`](super::layout).

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use nccl_sys::{ncclComm_t, ncclResult_t, ncclWindow_t};

use crate::Result;

/// Some of a communicator's ranks, at equal distances: NCCL's `ncclTeam`.
///
/// [`Launch::structure`](gpucomm_kernel::Launch::structure) passes it to a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[doc(alias = "ncclTeam")]
pub struct DeviceTeam {
    // Every build of device code checks this layout against the headers.
    size: c_int,
    rank: c_int,
    stride: c_int,
}

impl DeviceTeam {
    /// The number of members.
    pub fn size(self) -> usize {
        self.size as usize
    }

    /// This rank's place among them.
    pub fn rank(self) -> usize {
        self.rank as usize
    }

    /// The distance between two neighbours, in ranks of the communicator.
    pub fn stride(self) -> usize {
        self.stride as usize
    }
}

gpucomm_locate::function_table! {
    [2, 28, 3] fn ncclDevCommCreate(comm: ncclComm_t, requirements: *const c_void, out: *mut c_void) -> ncclResult_t;
    [2, 28, 3] fn ncclDevCommDestroy(comm: ncclComm_t, device: *const c_void) -> ncclResult_t;
    [2, 28, 3] fn ncclTeamWorld(comm: ncclComm_t) -> DeviceTeam;
    [2, 28, 3] fn ncclTeamLsa(comm: ncclComm_t) -> DeviceTeam;
    [2, 28, 3] fn ncclTeamRail(comm: ncclComm_t) -> DeviceTeam;
    [2, 29, 2] fn ncclCommQueryProperties(comm: ncclComm_t, properties: *mut c_void) -> ncclResult_t;
    [2, 29, 2] fn ncclGetPeerDevicePointer(window: ncclWindow_t, offset: usize, peer: c_int, out: *mut *mut c_void) -> ncclResult_t;
    [2, 29, 2] fn ncclGetLsaMultimemDevicePointer(window: ncclWindow_t, offset: usize, out: *mut *mut c_void) -> ncclResult_t;
}

pub(super) fn library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    let nccl = nccl_sys::load()?;
    Ok(LIBRARY.get_or_init(|| Library::new(gpucomm_locate::Loaded::clone(nccl))))
}
