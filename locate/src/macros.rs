//! The code that the `-sys` crates have in common.

/// Defines `load` and the module `installed`, from the files that the crate's build script wrote.
/// The crate's `Library` must be in scope.
#[doc(hidden)]
#[macro_export]
macro_rules! loader {
    ($name:literal) => {
        #[doc = concat!("Opens ", $name, ".")]
        /// The first call decides, and later calls return the same result.
        ///
        /// # Errors
        ///
        /// If there is no copy that fits the version features and this machine's driver.
        #[inline]
        pub fn load() -> Result<&'static Library, $crate::Error> {
            use ::std::sync::OnceLock;

            static LIBRARY: OnceLock<Result<Library, $crate::Error>> = OnceLock::new();
            let loader = || include!(concat!(env!("OUT_DIR"), "/loader.rs"));
            let library = LIBRARY.get_or_init(|| loader().load().map(Library::new));
            library.as_ref().map_err(Clone::clone)
        }

        /// What bindgen made of the headers that the build found. **This differs between machines.**
        ///
        /// It is the way to types and functions that are newer than this crate. Its `Library` holds
        /// only the functions that the crate's own lacks. Without the `bindgen` feature it has no
        /// declarations.
        #[allow(missing_docs, missing_debug_implementations, nonstandard_style, unused)]
        #[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
        pub mod installed {
            use ::core::ffi::*;

            include!(concat!(env!("OUT_DIR"), "/installed.rs"));

            /// Opens the library, as [`super::load`] does, with the functions that only its headers have.
            pub fn load() -> Result<Library, $crate::Error> {
                super::load().map(|library| Library::new($crate::Loaded::clone(library)))
            }
        }
    };
}

/// Defines `Library`, with an accessor for each listed C function.
///
/// An address is looked up at first use, so loading costs the same for 15 functions as for 1,500,
/// and later uses cost one load. The caller vouches that each signature is that of the C function.
#[doc(hidden)]
#[macro_export]
macro_rules! function_table {
    ($(
        [$major:literal, $minor:literal, $patch:literal]
        fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;
    )*) => {
        #[allow(non_camel_case_types)]
        enum Slot { $($name,)* __Count }

        /// The loaded library, with an accessor for each C function.
        ///
        /// An accessor fails if the loaded release lacks the function. `version`, `path`, `symbol`
        /// and `require` come from the [`Loaded`](::gpucomm_locate::Loaded) that it dereferences to.
        pub struct Library {
            loaded: $crate::Loaded,
            #[allow(dead_code)]
            slots: [::core::sync::atomic::AtomicPtr<::core::ffi::c_void>; Slot::__Count as usize],
        }

        #[allow(non_snake_case, clippy::type_complexity, clippy::missing_transmute_annotations)]
        impl Library {
            /// The name of each function in the table, with the least release that it needs.
            pub const FUNCTIONS: &'static [(&'static str, $crate::Version)] =
                &[$((stringify!($name), $crate::Version::new($major, $minor, $patch))),*];

            pub(crate) fn new(loaded: $crate::Loaded) -> Self {
                Self { loaded, slots: ::core::array::from_fn(|_| ::core::default::Default::default()) }
            }

            #[inline]
            #[allow(dead_code)]
            fn address(&self, slot: Slot) -> ::core::result::Result<*mut ::core::ffi::c_void, $crate::Error> {
                let index = slot as usize;
                // Every thread would store the same address, of code that was mapped before `self`
                // was shared, so no ordering is needed.
                let address = self.slots[index].load(::core::sync::atomic::Ordering::Relaxed);
                if address.is_null() { self.resolve(index) } else { Ok(address) }
            }

            #[cold]
            #[allow(dead_code)]
            fn resolve(&self, index: usize) -> ::core::result::Result<*mut ::core::ffi::c_void, $crate::Error> {
                let (name, since) = Self::FUNCTIONS[index];
                let address = self.loaded.function(name, since)?.as_ptr();
                self.slots[index].store(address, ::core::sync::atomic::Ordering::Relaxed);
                Ok(address)
            }

            $(
                #[doc = concat!("The C function of this name. Needs at least release ", $major, ".", $minor, ".", $patch, ".")]
                #[inline]
                pub fn $name(
                    &self,
                ) -> ::core::result::Result<unsafe extern "C" fn($($argument: $type),*) $(-> $output)?, $crate::Error> {
                    let address = self.address(Slot::$name)?;
                    // SAFETY: the address is that of the C function of this name and signature, in
                    // a library that is never closed.
                    Ok(unsafe { ::core::mem::transmute(address) })
                }
            )*
        }

        impl ::core::ops::Deref for Library {
            type Target = $crate::Loaded;

            #[inline]
            fn deref(&self) -> &$crate::Loaded {
                &self.loaded
            }
        }

        impl ::core::fmt::Debug for Library {
            fn fmt(&self, f: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {
                self.loaded.fmt(f)
            }
        }
    };
}
