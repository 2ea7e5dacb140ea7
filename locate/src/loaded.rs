//! A library that is open in this process.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

use crate::{Component, Error, Version};

/// A library that is open in this process, and stays open until the process ends.
#[derive(Debug, Clone)]
pub struct Loaded {
    component: Component,
    library: &'static Library,
    version: Version,
    path: PathBuf,
}

impl Loaded {
    /// Opens a file and asks it for its version. `fallback` serves for releases that cannot say.
    pub(crate) fn open(
        component: Component,
        path: &Path,
        fallback: Option<Version>,
    ) -> Result<Self, Error> {
        let failed = |reason| Error::Open {
            component,
            path: path.to_owned(),
            reason,
        };
        // Plugins load later from the same folder, so a link to it must not change under them.
        let real_folder = path.parent().and_then(|folder| folder.canonicalize().ok());
        let pinned = real_folder.zip(path.file_name());
        let pinned = pinned.map_or_else(|| path.to_owned(), |(folder, name)| folder.join(name));
        // SAFETY: the initializers of these libraries have no preconditions. That a file of this
        // name is that library is the same trust that the dynamic loader places in its search path.
        let library =
            unsafe { Library::open(Some(&pinned), RTLD_LAZY | RTLD_LOCAL) }.map_err(|error| {
                failed(
                    std::error::Error::source(&error)
                        .map_or_else(|| error.to_string(), ToString::to_string),
                )
            })?;
        // These libraries start threads and register exit handlers, so closing one is never safe.
        let library = &*Box::leak(Box::new(library));
        let version = ask_version(component, library)
            .or(fallback)
            .ok_or_else(|| failed("it does not report a version".to_owned()))?;
        Ok(Self {
            component,
            library,
            version,
            path: path.to_owned(),
        })
    }

    /// The version that the library itself reports.
    #[inline]
    pub fn version(&self) -> Version {
        self.version
    }

    /// The file that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The address of an exported symbol.
    pub fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the symbol is read as a bare address, which suits every symbol.
        let symbol = unsafe { self.library.get::<*mut c_void>(name) }.ok()?;
        NonNull::new(symbol.into_raw())
    }

    /// Fails unless the library is at least release `needed`. For what is not a function: an
    /// element type, a flag or a field of a struct.
    #[inline]
    pub fn require(&self, what: &'static str, needed: Version) -> Result<(), Error> {
        if self.version >= needed {
            Ok(())
        } else {
            Err(self.unsupported(what, needed))
        }
    }

    /// The address of the function `name`, which release `since` added.
    #[doc(hidden)]
    pub fn function(&self, name: &'static str, since: Version) -> Result<NonNull<c_void>, Error> {
        // Some names are exported before they become public, with no promise of their signature.
        self.require(name, since)?;
        let address = CString::new(name).ok().and_then(|name| self.symbol(&name));
        address.ok_or_else(|| self.unsupported(name, since))
    }

    #[cold]
    fn unsupported(&self, what: &'static str, needed: Version) -> Error {
        Error::Unsupported {
            component: self.component,
            what,
            needed,
            loaded: self.version,
            path: self.path.clone(),
        }
    }
}

fn ask_version(component: Component, library: &Library) -> Option<Version> {
    type Out = *mut c_int;
    let [mut a, mut b, mut c]: [c_int; 3] = [0; 3];
    // SAFETY: each function has had this signature in every release, needs no initialization, and
    // writes only through its arguments.
    unsafe {
        match component {
            Component::Nccl => {
                library
                    .get::<unsafe extern "C" fn(Out) -> c_int>(c"ncclGetVersion")
                    .ok()?(&mut a);
                return (a > 0).then(|| Version::from_nccl_code(a.unsigned_abs()));
            }
            Component::Nvshmem => {
                let name = c"nvshmemx_vendor_get_version_info";
                library
                    .get::<unsafe extern "C" fn(Out, Out, Out)>(name)
                    .ok()?(&mut a, &mut b, &mut c);
            }
            Component::Gdrcopy => {
                library
                    .get::<unsafe extern "C" fn(Out, Out)>(c"gdr_runtime_get_version")
                    .ok()?(&mut a, &mut b);
            }
        }
    }
    let version = Version::new(a.try_into().ok()?, b.try_into().ok()?, c.try_into().ok()?);
    (version.major > 0).then_some(version)
}

/// The file of a copy that is already in this process, such as PyTorch's.
pub(crate) fn already_open(component: Component) -> Option<PathBuf> {
    let function = match component {
        Component::Nccl => c"ncclGetVersion",
        Component::Nvshmem => c"nvshmem_malloc",
        Component::Gdrcopy => c"gdr_open",
    };
    component.sonames().iter().find_map(|&soname| {
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: `RTLD_NOLOAD` runs no code. `dladdr` fills `info` when it succeeds, with a file
        // name that lives as long as the library, which is never closed.
        let name = unsafe {
            let library = Library::open(Some(soname), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
            let address = ManuallyDrop::new(library)
                .get::<*mut c_void>(function)
                .ok()?
                .into_raw();
            if libc::dladdr(address, info.as_mut_ptr()) == 0 {
                return None;
            }
            CStr::from_ptr(info.assume_init().dli_fname)
        };
        Some(PathBuf::from(OsStr::from_bytes(name.to_bytes())))
    })
}
