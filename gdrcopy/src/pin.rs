//! Pinned and mapped pages, and the order of their release: unmap, unpin, free, close.

use std::ffi::c_void;
use std::{io, mem, ptr};

use gdrcopy_sys::{
    GDR_INFO_WC_MAPPING, GPU_PAGE_SIZE, gdr_info_v1_t, gdr_info_v2_t, gdr_mh_t, gdr_pin_flags_t,
};
use gpucomm_buffer::Region;

use crate::library::{self, check};
use crate::{Backend, Caching, Error, Gdr, MapOptions, Result};

/// The whole pages that hold a region.
#[derive(Debug)]
pub(crate) struct PinnedPages {
    pub(crate) handle: gdr_mh_t,
    /// Where the CPU sees the first page; null until it is mapped.
    pages: *mut c_void,
    len: usize,
    /// From the first page to the region.
    offset: usize,
    /// Taken, and forgotten, if the pages cannot be released.
    owners: Option<(Region, Gdr)>,
}

// SAFETY: the mapping belongs to the process, and the handle is only used under the library's lock.
unsafe impl Send for PinnedPages {}
// SAFETY: as above; no reference ever points into the mapping.
unsafe impl Sync for PinnedPages {}

fn page_size(backend: Backend) -> usize {
    match backend {
        Backend::Gdrdrv(_) => GPU_PAGE_SIZE,
        // It asks CUDA about the first address, so that should be as near the buffer as it can.
        // SAFETY: `sysconf` has no preconditions.
        Backend::DmaBuf => unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize },
    }
}

impl PinnedPages {
    /// Pins and maps `region`.
    pub(crate) fn new(gdr: &Gdr, region: Region, options: MapOptions) -> Result<(Self, Caching)> {
        if region.is_empty() {
            return Err(Error::Empty);
        }
        // Pinning takes any address, but only one at the start of a page can then be mapped.
        let page = page_size(gdr.backend());
        let offset = region.ptr() as usize % page;
        let start = region.ptr() - offset as u64;
        let len = (offset + region.num_bytes()).next_multiple_of(page);

        let library = library::lock()?;
        let mut handle = gdr_mh_t::default();
        // SAFETY: the connection is open, and `region` keeps the memory allocated.
        let status = unsafe {
            if options.force_pcie {
                let flags = gdr_pin_flags_t::GDR_PIN_FLAG_FORCE_PCIE.0;
                library.gdr_pin_buffer_v2()?(gdr.raw(), start, len, flags, &mut handle)
            } else {
                library.gdr_pin_buffer()?(gdr.raw(), start, len, 0, 0, &mut handle)
            }
        };
        // Dropping `this` or `region` may need the lock, or wait for a stream.
        drop(library);
        if status != 0 {
            let cause = io::Error::from_raw_os_error(status);
            return Err(Error::Pin { bytes: len, cause });
        }
        let owners = Some((region, gdr.clone()));
        let mut this = Self {
            handle,
            pages: ptr::null_mut(),
            len,
            offset,
            owners,
        };
        this.map(gdr, options.caching)?;
        let caching = this.caching(gdr)?;
        Ok((this, caching))
    }

    fn map(&mut self, gdr: &Gdr, caching: Option<Caching>) -> Result<()> {
        let library = library::lock()?;
        // A call that fails may still write this.
        let mut pages = ptr::null_mut();
        // SAFETY: the handle is pinned on this connection for `len` bytes, and not yet mapped.
        let status = unsafe {
            match caching.map(|caching| caching.request().0 as i32) {
                Some(flags) => {
                    library.gdr_map_v2()?(gdr.raw(), self.handle, &mut pages, self.len, flags)
                }
                None => library.gdr_map()?(gdr.raw(), self.handle, &mut pages, self.len),
            }
        };
        check("gdr_map", status).map(|()| self.pages = pages)
    }

    fn caching(&self, gdr: &Gdr) -> Result<Caching> {
        let library = library::lock()?;
        if let Ok(get_info) = library.gdr_get_info_v2() {
            let mut info = gdr_info_v2_t::default();
            // SAFETY: the handle is pinned on this connection, and `info` has this call's layout.
            check("gdr_get_info_v2", unsafe {
                get_info(gdr.raw(), self.handle, &mut info)
            })?;
            return Ok(Caching::from_raw(info.mapping_type));
        }
        let mut info = gdr_info_v1_t::default();
        // SAFETY: as above.
        check("gdr_get_info", unsafe {
            library.gdr_get_info()?(gdr.raw(), self.handle, &mut info)
        })?;
        Ok(if info.bits & GDR_INFO_WC_MAPPING == 0 {
            Caching::Cached
        } else {
            Caching::WriteCombining
        })
    }

    /// Where the CPU sees the region's first byte.
    #[inline]
    pub(crate) fn start(&self) -> *mut c_void {
        self.pages.wrapping_byte_add(self.offset)
    }

    fn release(&self, gdr: &Gdr) -> Result<()> {
        let library = library::lock()?;
        if !self.pages.is_null() {
            // SAFETY: this is the range that was mapped, and nothing refers to it any more.
            check("gdr_unmap", unsafe {
                library.gdr_unmap()?(gdr.raw(), self.handle, self.pages, self.len)
            })?;
        }
        // SAFETY: the handle is pinned on this connection, is unmapped, and is not used again.
        check("gdr_unpin_buffer", unsafe {
            library.gdr_unpin_buffer()?(gdr.raw(), self.handle)
        })
    }
}

impl Drop for PinnedPages {
    fn drop(&mut self) {
        if let Some(owners) = self.owners.take()
            && !library::released("mapping", self.release(&owners.1))
        {
            mem::forget(owners);
        }
    }
}
