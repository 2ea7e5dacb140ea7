//! The functions that start and end NVSHMEM in this build.

use std::ffi::{c_int, c_uint};

use crate::{Error, Library, nvshmemx_init_attr_t};

impl Library {
    /// `linked::init` with the `link` feature, and otherwise `nvshmemx_hostlib_init_attr`.
    ///
    /// # Errors
    ///
    /// Without the feature, if the library is older than 2.11. With it, if the library is too old
    /// for the device archive that was linked.
    pub fn init(
        &self,
    ) -> Result<unsafe extern "C" fn(c_uint, *mut nvshmemx_init_attr_t) -> c_int, Error> {
        #[cfg(feature = "link")]
        {
            gpucomm_locate::check_device_code(
                env!("NVSHMEM_SYS_LINKED_VERSION").parse()?,
                self.version(),
            )?;
            Ok(crate::linked::init)
        }
        #[cfg(not(feature = "link"))]
        {
            self.require(
                "initializing without the `link` feature",
                crate::Version::new(2, 11, 0),
            )?;
            self.nvshmemx_hostlib_init_attr()
        }
    }

    /// `nvshmemx_init_status`, which is part of the headers up to 2.9.
    ///
    /// # Errors
    ///
    /// Without the `link` feature, if the library is older than 2.10.
    pub fn init_status(&self) -> Result<unsafe extern "C" fn() -> c_int, Error> {
        #[cfg(feature = "link")]
        return Ok(crate::linked::gpucomm_nvshmem_init_status);
        #[cfg(not(feature = "link"))]
        self.nvshmemx_init_status()
    }

    /// The function that undoes [`Library::init`].
    ///
    /// # Errors
    ///
    /// Without the `link` feature, if the library is older than 2.11.
    pub fn finalize(&self) -> Result<unsafe extern "C" fn(), Error> {
        #[cfg(feature = "link")]
        return Ok(crate::linked::finalize);
        #[cfg(not(feature = "link"))]
        self.nvshmemx_hostlib_finalize()
    }
}
