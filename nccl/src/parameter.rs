//! NCCL's settings, as the library has read them.

use std::ffi::c_int;

use nccl_sys::{Library, ncclParamHandle_t};

use crate::Result;
use crate::library::{c_string, check, copy_text};

/// One of NCCL's settings, such as `NCCL_DEBUG`, as the library has read it. Needs NCCL 2.30.4,
/// and no GPU.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "ncclParamHandle_t")]
pub struct Parameter(ncclParamHandle_t);

// SAFETY: the handle belongs to the library for good, and is only read through.
unsafe impl Send for Parameter {}
// SAFETY: as above. NCCL keeps the text of a value in a buffer of the calling thread.
unsafe impl Sync for Parameter {}

impl Parameter {
    /// Looks up the setting named `key`.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`](crate::Error::Library) if NCCL cannot be loaded or is older than
    /// 2.30.4, [`Error::Usage`](crate::Error::Usage) if `key` holds a NUL byte, and
    /// [`Error::Nccl`](crate::Error::Nccl) if NCCL has no such setting.
    #[doc(alias = "ncclParamBind")]
    pub fn new(key: &str) -> Result<Self> {
        let (library, key) = (nccl_sys::load()?, c_string("Parameter::new", key)?);
        let mut handle = std::ptr::null_mut();
        // SAFETY: the key is terminated, and `handle` is writable.
        check(library, "ncclParamBind", unsafe {
            library.ncclParamBind()?(&mut handle, key.as_ptr())
        })?;
        Ok(Self(handle))
    }

    /// The names of the documented settings.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`](crate::Error::Library) if NCCL cannot be loaded or is older than
    /// 2.30.4, and [`Error::Nccl`](crate::Error::Nccl) if NCCL returns an error.
    #[doc(alias = "ncclParamGetAllParameterKeys")]
    pub fn keys() -> Result<Vec<String>> {
        let (library, mut table, mut len) = (nccl_sys::load()?, std::ptr::null_mut(), 0);
        // SAFETY: both outputs are writable.
        let status = unsafe { library.ncclParamGetAllParameterKeys()?(&mut table, &mut len) };
        check(library, "ncclParamGetAllParameterKeys", status)?;
        // SAFETY: the table holds `len` strings until this thread's next such call.
        Ok((0..len as usize)
            .map(|at| unsafe { copy_text(*table.add(at)) })
            .collect())
    }

    /// The value of the setting named `key`, as text.
    ///
    /// # Errors
    ///
    /// Fails as [`new`](Self::new) does.
    #[doc(alias = "ncclParamGetParameter")]
    pub fn text_of(key: &str) -> Result<String> {
        let (library, key) = (nccl_sys::load()?, c_string("Parameter::text_of", key)?);
        let (mut text, mut len) = (std::ptr::null(), 0);
        // SAFETY: the key is terminated, and both outputs are writable.
        let status = unsafe { library.ncclParamGetParameter()?(key.as_ptr(), &mut text, &mut len) };
        check(library, "ncclParamGetParameter", status)?;
        // SAFETY: the text is valid until this thread's next such call.
        Ok(unsafe { copy_text(text) })
    }

    /// The value: as its bytes, or as the string or integer type that NCCL gives the setting.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Nccl`](crate::Error::Nccl) if the setting has another type than `T`, and
    /// [`Error::Usage`](crate::Error::Usage) if `T` is `String` and the setting holds no string.
    #[doc(alias("ncclParamGet", "ncclParamGetStr", "ncclParamGetI64"))]
    pub fn get<T: ParameterValue>(self) -> Result<T> {
        T::read(nccl_sys::load()?, self)
    }
}

/// A type that a [`Parameter`] can be read as. Sealed.
pub trait ParameterValue: sealed::Read {}

impl<T: sealed::Read> ParameterValue for T {}

mod sealed {
    pub trait Read: Sized {
        fn read(library: &super::Library, parameter: super::Parameter) -> crate::Result<Self>;
    }
}

impl sealed::Read for String {
    fn read(library: &Library, parameter: Parameter) -> Result<Self> {
        let mut text = std::ptr::null();
        // SAFETY: the handle is NCCL's, and `text` is writable.
        check(library, "ncclParamGetStr", unsafe {
            library.ncclParamGetStr()?(parameter.0, &mut text)
        })?;
        if text.is_null() {
            let problem = "the setting holds no string; use `Parameter::text_of`";
            return Err(crate::Error::usage("Parameter::get", problem));
        }
        // SAFETY: the text is valid until this thread's next such call.
        Ok(unsafe { copy_text(text) })
    }
}

impl sealed::Read for Vec<u8> {
    fn read(library: &Library, parameter: Parameter) -> Result<Self> {
        const ROOM: c_int = 4096;
        let (mut bytes, mut len) = (vec![0; ROOM as usize], 0);
        // SAFETY: the handle is NCCL's, and the buffer has the room stated.
        let status = unsafe {
            library.ncclParamGet()?(parameter.0, bytes.as_mut_ptr().cast(), ROOM, &mut len)
        };
        check(library, "ncclParamGet", status)?;
        bytes.truncate(len as usize);
        Ok(bytes)
    }
}

macro_rules! integers {
    ($($type:ty => $call:ident,)*) => {$(
        impl sealed::Read for $type {
            fn read(library: &Library, parameter: Parameter) -> Result<Self> {
                let mut value = 0;
                // SAFETY: the handle is NCCL's, and `value` is writable.
                let status = unsafe { library.$call()?(parameter.0, &mut value) };
                check(library, stringify!($call), status)?;
                Ok(value)
            }
        }
    )*};
}

integers! {
    i8 => ncclParamGetI8,
    i16 => ncclParamGetI16,
    i32 => ncclParamGetI32,
    i64 => ncclParamGetI64,
    u8 => ncclParamGetU8,
    u16 => ncclParamGetU16,
    u32 => ncclParamGetU32,
    u64 => ncclParamGetU64,
}
