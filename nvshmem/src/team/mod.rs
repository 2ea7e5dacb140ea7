//! Teams, and their collectives.

mod barrier;
mod collective;
mod handle;
mod multicast;
mod operator;
mod reclaim;
mod reduce;
mod split;
mod submit;

pub use handle::Team;
pub use operator::{And, Max, Min, Operator, Or, Prod, Sum, Xor};
