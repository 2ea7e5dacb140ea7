//! Tests of the control plane from the inside.

mod admission;
mod departures;
mod messages;
mod network;
mod seeds;
mod stalls;
mod world;
