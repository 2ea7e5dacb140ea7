//! A window as a kernel sees it.

use std::ffi::c_int;
use std::ptr::{self, null_mut};
use std::sync::Arc;

use gpucomm_buffer::Element;
use gpucomm_kernel::Handle;
use gpucomm_kernel::backend::{self, Leases, Party, Site};

use super::layout::Layout;
use super::{DeviceCommunicator, ffi};
use crate::comm::State;
use crate::{Error, Result, Window};

impl<T: Element> Window<T> {
    /// The address at which this rank's kernels reach the window of `rank`, if they can. It is valid
    /// while the window is. Local. Needs NCCL 2.29.2.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`] before NCCL 2.29.2, [`Error::Rank`] if there is no such rank, and
    /// [`Error::Usage`] unless the window is symmetric. See also the
    /// [common errors](crate::Communicator#common-errors).
    #[doc(alias = "ncclGetPeerDevicePointer")]
    pub fn peer_ptr(&self, rank: usize) -> Result<Option<u64>> {
        const NAME: &str = "peer_ptr";
        let (core, get) = (&self.comm.core, ffi::library()?.ncclGetPeerDevicePointer()?);
        let (window, rank, mut out) = (self.raw(NAME)?, core.check_rank(NAME, rank)?, null_mut());
        // SAFETY: the window's communicator is locked, and `out` is writable.
        core.call("ncclGetPeerDevicePointer", &[State::Active], |_| unsafe {
            get(window, 0, rank as c_int, &mut out)
        })?;
        Ok((!out.is_null()).then_some(out as u64))
    }

    /// The address at which `multimem` instructions reach the windows of the whole LSA team, if `device`
    /// was made with [`multimem`](crate::DeviceRequirements::multimem). Local. Needs NCCL 2.29.2.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`] before NCCL 2.29.2, and [`Error::Usage`] unless the window is
    /// symmetric and `device` is of its communicator. See also the
    /// [common errors](crate::Communicator#common-errors).
    #[doc(alias = "ncclGetLsaMultimemDevicePointer")]
    pub fn multicast_ptr(&self, device: &DeviceCommunicator) -> Result<Option<u64>> {
        const NAME: &str = "multicast_ptr";
        let get = ffi::library()?.ncclGetLsaMultimemDevicePointer()?;
        let (core, window, mut out) = (&self.comm.core, self.raw(NAME)?, null_mut());
        if !Arc::ptr_eq(core, &device.comm.core) {
            let problem = "the device communicator is another communicator's; give the window's";
            return Err(Error::usage(NAME, problem));
        }
        // Without that, NCCL would set multicast up now, and wait for the other ranks to do the same.
        if device.has_multimem {
            core.call(
                "ncclGetLsaMultimemDevicePointer",
                &[State::Active],
                // SAFETY: the window's communicator is locked, and `out` is writable.
                |_| unsafe { get(window, 0, &mut out) },
            )?;
        }
        Ok((!out.is_null()).then_some(out as u64))
    }
}

impl<T: Element> Handle for Window<T> {
    #[inline]
    fn bytes(&self) -> &[u8] {
        let window = &self.window;
        // SAFETY: an address has no padding.
        unsafe { std::slice::from_raw_parts(ptr::from_ref(window).cast(), size_of_val(window)) }
    }

    #[inline]
    fn party(&self) -> &dyn Party {
        &self.comm
    }

    /// It is released only after the communicator's work, and its graphs.
    fn lend<'a>(&'a self, site: &Site<'a>, leases: &mut Leases<'a>) -> backend::Result<()> {
        self.raw(site.kernel)?;
        Layout::release_of(site.image, self.comm.core.raw.library)?;
        match site.graph {
            None => _ = leases.keep(self.region.lease(site.stream)?),
            Some(_) => self.region.admit_to_graph(site.stream, true)?,
        }
        Ok(())
    }
}
