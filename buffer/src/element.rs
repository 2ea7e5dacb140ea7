//! The types that device buffers may hold.

use std::fmt;

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};

mod sealed {
    pub trait Sealed {}
}

/// A number type that a peer may overwrite with any bits.
///
/// The trait is sealed, because cudarc's `DeviceRepr` also admits `bool`, which a peer could
/// make invalid.
///
/// ```
/// fn sendable<T: gpucomm_buffer::Element>() {}
/// sendable::<u8>();
/// ```
///
/// ```compile_fail,E0277
/// fn sendable<T: gpucomm_buffer::Element>() {}
/// sendable::<bool>();
/// ```
pub trait Element:
    sealed::Sealed
    + DeviceRepr
    + ValidAsZeroBits
    + Copy
    + Default
    + PartialEq
    + fmt::Debug
    + Send
    + Sync
    + Unpin
    + 'static
{
    /// This type as a value.
    const TYPE: DataType;
}

macro_rules! elements {
    ($($variant:ident $name:literal $size:literal $(#[$feature:meta])? $type:ty,)*) => {
        /// An element type as a value. It has all its variants, whichever features are on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DataType {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl DataType {
            /// The size of one element in bytes, which is also its alignment.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => $size,)*
                }
            }

            /// The name in messages, such as `f32`.
            #[inline]
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        $(
            $(#[$feature])?
            const _: () = {
                assert!(size_of::<$type>() == $size);
                impl sealed::Sealed for $type {}
                impl Element for $type {
                    const TYPE: DataType = DataType::$variant;
                }
            };
        )*
    };
}

elements! {
    I8 "i8" 1 i8,
    U8 "u8" 1 u8,
    I16 "i16" 2 i16,
    U16 "u16" 2 u16,
    I32 "i32" 4 i32,
    U32 "u32" 4 u32,
    I64 "i64" 8 i64,
    U64 "u64" 8 u64,
    F16 "f16" 2 #[cfg(feature = "f16")] half::f16,
    BF16 "bf16" 2 #[cfg(feature = "f16")] half::bf16,
    F32 "f32" 4 f32,
    F64 "f64" 8 f64,
    F8E4M3 "f8e4m3" 1 #[cfg(feature = "f8")] float8::F8E4M3,
    F8E5M2 "f8e5m2" 1 #[cfg(feature = "f8")] float8::F8E5M2,
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
