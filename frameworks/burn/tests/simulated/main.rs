//! The crate on the simulator, with burn's CPU back end.

mod collectives;
mod failures;
mod gradients;
#[cfg(feature = "train")]
mod learner;
mod support;
mod weights;
