//! Launchers: what they say about a rank, and how rank 0's address travels under each.

mod ancestry;
mod detect;
mod fixed;
mod hostlist;
mod identity;
mod join;
mod launcher;
mod local;
mod placement;
mod pmi;
mod pmix;
mod secret;
mod slurm;
mod store;
#[cfg(test)]
mod tests;
mod torch_store;

pub(crate) use join::{Overrides, check_settings, meet};
pub use launcher::Launcher;
pub use local::LocalLaunch;
pub(crate) use local::record_survivors;
pub use placement::Placement;
pub(crate) use placement::check_size;
