//! The build scripts of the `-sys` crates, and the generator of their declarations.
//!
//! A crate's root holds checked-in declarations, so that its API is the same on every machine.
//! bindgen reads the installed headers, the C compiler confirms the layouts that it found, and the
//! build stops if the checked-in declarations would misuse that release.

#[cfg(feature = "bindgen")]
mod bindings;
mod link;
mod script;

#[cfg(feature = "bindgen")]
pub use bindings::*;
pub use script::build;
