//! Reduction operators, and the element types that NVSHMEM offers each of them for.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use gpucomm_buffer::Element;
#[cfg(feature = "f16")]
use gpucomm_buffer::{bf16, f16};
use nvshmem_sys::{Library, cudaStream_t, nvshmem_team_t};

use crate::{Error, Result};

/// The team, the destination, the source, the length of the result, and the stream.
type Function =
    unsafe extern "C" fn(nvshmem_team_t, *mut c_void, *const c_void, usize, cudaStream_t) -> c_int;

/// The two C functions of one operator and element type.
#[derive(Clone, Copy, Debug)]
pub struct Functions {
    pub(crate) reduce: Function,
    /// Releases before 3.1 have none.
    pub(crate) reduce_scatter: Option<Function>,
}

impl Functions {
    fn find(
        cache: &OnceLock<Self>,
        library: &Library,
        element: &str,
        operator: &str,
    ) -> Result<Self> {
        if let Some(functions) = cache.get() {
            return Ok(*functions);
        }
        let find = |collective| {
            let name = format!("nvshmemx_{element}_{operator}_{collective}_on_stream");
            let mut known = Library::FUNCTIONS.iter();
            let known = known.find(|(known, _)| *known == name);
            let &(name, since) = known.expect("the table has each pair of type and operator");
            let symbol = library.function(name, since)?;
            // SAFETY: every function of these two families has this signature, up to the type that
            // its pointers point to, and the library is never closed.
            Ok::<_, Error>(unsafe { std::mem::transmute::<*mut c_void, Function>(symbol.as_ptr()) })
        };
        let functions = Self {
            reduce: find("reduce")?,
            reduce_scatter: find("reducescatter").ok(),
        };
        Ok(*cache.get_or_init(|| functions))
    }
}

mod sealed {
    pub trait Sealed<T> {
        const NAME: &'static str;
        fn functions(library: &super::Library) -> super::Result<super::Functions>;
    }
}

/// An operator that NVSHMEM can reduce elements of type `T` with.
///
/// [`Sum`], [`Prod`], [`Min`] and [`Max`] serve integers and floats of 16 bits or more. [`And`],
/// [`Or`] and [`Xor`] serve integers:
///
/// ```
/// fn reduces<T: nvshmem::Element>(_: impl nvshmem::Operator<T>) {}
/// reduces::<u32>(nvshmem::Xor);
/// ```
///
/// ```compile_fail,E0277
/// fn reduces<T: nvshmem::Element>(_: impl nvshmem::Operator<T>) {}
/// reduces::<f32>(nvshmem::Xor);
/// ```
pub trait Operator<T: Element>: sealed::Sealed<T> + Copy {}

macro_rules! operators {
    ($($(#[$doc:meta])* $operator:ident $name:literal $kind:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $operator;
        operators!($kind $operator $name);
    )*};
    (integers $operator:ident $name:literal) => {
        operators!(types $operator $name: i8 "int8", i16 "int16", i32 "int32", i64 "int64");
        operators!(types $operator $name: u8 "uint8", u16 "uint16", u32 "uint32", u64 "uint64");
    };
    (numbers $operator:ident $name:literal) => {
        operators!(integers $operator $name);
        operators!(types $operator $name: f32 "float", f64 "double");
        #[cfg(feature = "f16")]
        operators!(types $operator $name: f16 "half", bf16 "bfloat16");
    };
    (types $operator:ident $name:literal: $($type:ident $element:literal),*) => {$(
        impl Operator<$type> for $operator {}
        impl sealed::Sealed<$type> for $operator {
            const NAME: &'static str = $name;
            fn functions(library: &Library) -> Result<Functions> {
                static CACHE: OnceLock<Functions> = OnceLock::new();
                Functions::find(&CACHE, library, $element, $name)
            }
        }
    )*};
}

operators! {
    /// The sum. Integers wrap.
    Sum "sum" numbers,
    /// The product. Integers wrap.
    Prod "prod" numbers,
    /// The least.
    Min "min" numbers,
    /// The greatest.
    Max "max" numbers,
    /// Bitwise and.
    And "and" integers,
    /// Bitwise or.
    Or "or" integers,
    /// Bitwise exclusive or.
    Xor "xor" integers,
}
