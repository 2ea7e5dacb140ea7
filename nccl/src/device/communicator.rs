//! The communicator as a kernel sees it.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use gpucomm_kernel::backend::{self, Host, Leases, Party, Site};
use gpucomm_kernel::{Handle, Module};
use nccl_sys::ncclResult_t;

use super::layout::Layout;
use super::{DeviceRequirements, DeviceTeam, ffi};
use crate::comm::{RawDevice, State};
use crate::{Communicator, Error, Result, Version};

const NAME: &str = "device_communicator";

/// What a kernel needs to use NCCL's device API. [`Launch::handle`](gpucomm_kernel::Launch::handle)
/// passes it as an `ncclDevComm`.
///
/// Dropping it never communicates, and its launches run on. It is released as a
/// [`Window`](crate::Window) is, once every rank has dropped it.
#[derive(Clone)]
#[doc(alias("ncclDevComm", "ncclDevCommDestroy"))]
pub struct DeviceCommunicator {
    raw: Arc<RawDevice>,
    size: usize,
    /// The release whose layout it has.
    release: u32,
    teams: [DeviceTeam; 3],
    pub(super) has_multimem: bool,
    pub(super) comm: Communicator,
}

impl Communicator {
    /// Makes a device communicator for the kernels of `module`, and of other code that was built
    /// against the same NCCL. Collective, blocking. Needs NCCL 2.28.7.
    ///
    /// # Errors
    ///
    /// Returns [`Error::DeviceCode`] unless `module` was built for an NCCL that has these requirements,
    /// and that the loaded one can stand in for. All ranks get [`Error::Usage`] if their requirements
    /// differ, or the GPUs and the network cannot meet them. See also the
    /// [common errors](Communicator#common-errors).
    #[doc(alias = "ncclDevCommCreate")]
    pub fn device_communicator(
        &self,
        module: &Module<impl Host>,
        requirements: &DeviceRequirements,
    ) -> Result<DeviceCommunicator> {
        let (core, library) = (&self.core, ffi::library()?);
        let layout = Layout::of(module.image(), library.version())?;
        let (create, destroy) = (library.ncclDevCommCreate()?, library.ncclDevCommDestroy()?);
        let team_queries = [
            library.ncclTeamWorld()?,
            library.ncclTeamLsa()?,
            library.ncclTeamRail()?,
        ];
        let mut wanted = requirements.to_raw(NAME, layout)?;
        let (words, size) = layout.communicator()?;

        core.check_process()?;
        let _changing = core.windows.lock();
        // As many values as `window` gives, so that neither can be taken for the other.
        let all = self.release_windows(&[0, requirements.fingerprint(), 1])?;
        if let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) {
            let problem = format!(
                "rank 0 and rank {rank} have different requirements; give the same on every rank"
            );
            return Err(Error::usage(NAME, problem));
        }

        // A non-blocking communicator writes it from its thread, so a failure leaks it.
        let mut words = ManuallyDrop::new(words);
        let created = core.call("ncclDevCommCreate", &[State::Active], |comm| {
            // SAFETY: `comm` is locked. Both structs have the layout of a release that the library
            // knows, and it copies the requirements.
            unsafe { create(comm, wanted.as_mut_ptr(), words.as_mut_ptr().cast()) }
        });
        match created {
            Ok(()) => {}
            Err(Error::Nccl {
                status: ncclResult_t::ncclInvalidUsage | ncclResult_t::ncclInvalidArgument,
                message,
                ..
            }) if core.poll_background().is_ok() => {
                drop(ManuallyDrop::into_inner(words));
                let problem = format!(
                    "NCCL cannot meet the requirements here: {message}; `device_properties` tells \
                     what it can"
                );
                return Err(Error::usage(NAME, problem));
            }
            Err(error @ (Error::Usage { .. } | Error::Aborted { .. })) => return Err(error),
            Err(error) => return Err(core.fail(error)),
        }
        let words = ManuallyDrop::into_inner(words);
        let raw = Arc::new(RawDevice { words, destroy });
        core.raw.devices.lock().push(raw.clone());
        let teams = core.locked(NAME, || {
            // SAFETY: the communicator is locked and active.
            Ok(team_queries.map(|ask| unsafe { ask(core.raw.ptr) }))
        })?;
        Ok(DeviceCommunicator {
            raw,
            size,
            release: Layout::release_of(module.image(), library)?,
            teams,
            has_multimem: requirements.has_multimem(),
            comm: self.clone(),
        })
    }
}

impl DeviceCommunicator {
    /// All ranks.
    #[doc(alias = "ncclTeamWorld")]
    pub fn world_team(&self) -> DeviceTeam {
        self.teams[0]
    }

    /// The ranks whose windows a kernel of this rank can load and store.
    #[doc(alias = "ncclTeamLsa")]
    pub fn lsa_team(&self) -> DeviceTeam {
        self.teams[1]
    }

    /// The ranks that have this rank's place in their LSA teams.
    #[doc(alias = "ncclTeamRail")]
    pub fn rail_team(&self) -> DeviceTeam {
        self.teams[2]
    }
}

impl Handle for DeviceCommunicator {
    #[inline]
    fn bytes(&self) -> &[u8] {
        // SAFETY: the words hold that many bytes, and nothing writes them any more.
        unsafe { std::slice::from_raw_parts(self.raw.words.as_ptr().cast(), self.size) }
    }

    #[inline]
    fn party(&self) -> &dyn Party {
        &self.comm
    }

    /// It is released only after the communicator's work, and its graphs.
    fn lend<'a>(&'a self, site: &Site<'a>, _: &mut Leases<'a>) -> backend::Result<()> {
        let theirs = Layout::release_of(site.image, self.comm.core.raw.library)?;
        if theirs != self.release {
            let [theirs, ours] = [theirs, self.release].map(Version::from_nccl_code);
            let problem = format!(
                "it was built against NCCL {theirs}, and the device communicator is for code of \
                 {ours}; make one for this module"
            );
            return Err(Error::usage(site.kernel, problem).into());
        }
        Ok(())
    }
}

impl fmt::Debug for DeviceCommunicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceCommunicator")
            .field(&self.comm)
            .finish()
    }
}
