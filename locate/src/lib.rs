//! Finds, judges and opens installs of NCCL, NVSHMEM and GDRCopy.
//!
//! A [`Search`] reads files to list the copies of a library, and a [`Combination`] asks the
//! compatibility matrix. The `load` function of each `-sys` crate opens the copy that a process is
//! to use, as a [`Loaded`].
//!
//! ```
//! use gpucomm_locate::{Component, Search};
//!
//! let report = Search::new().find(Component::Nccl);
//! match &report.chosen {
//!     Ok(install) => println!("{}: {}", install.library.display(), install.reason),
//!     Err(error) => println!("{error}"),
//! }
//! for other in &report.others {
//!     println!("not {}: {}", other.library.display(), other.reason);
//! }
//! ```

mod binary;
mod component;
mod driver;
mod error;
mod header;
mod loaded;
mod loader;
mod macros;
mod matrix;
mod search;
#[doc(hidden)]
pub mod shared;
mod trust;
mod version;

pub use component::Component;
pub use driver::Driver;
pub use error::Error;
pub use header::Include;
pub use loaded::Loaded;
pub use loader::Loader;
#[doc(hidden)]
pub use matrix::matrix_table;
pub use matrix::{ALLOW_INCOMPATIBLE, Combination, Finding, Status, check_device_code};
pub use search::{Capability, Install, Origin, Report, Search, Toolkit};
pub use version::Version;
