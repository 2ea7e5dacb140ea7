//! Starting and stopping NVSHMEM, and the state that every handle shares.

mod agreement;
mod calls;
mod claim;
mod drain;
mod finalize;
mod heap;
mod init;
mod libraries;
mod overlap;
mod plugin;
mod registry;
mod release;
mod scratch;
mod settings;
mod slots;
mod state;
mod target;
pub(crate) mod team_state;
mod world;

pub(crate) use agreement::unanimous;
pub(crate) use calls::Calls;
pub(crate) use heap::MIN_ALIGN;
pub use overlap::{Work, WorkError};
pub(crate) use release::Release;
pub(crate) use state::{Runtime, SIGNALS};
pub(crate) use target::Target;
pub(crate) use team_state::{SplitTeam, TeamState};
pub use world::World;
