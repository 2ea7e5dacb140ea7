//! Jobs of several ranks: as threads, as processes, and under real launchers.

mod admission;
mod collectives;
mod deadlines;
mod deaths;
mod exits;
mod hosts;
mod launchers;
mod launches;
mod leaving;
mod logging;
mod mismatches;
mod outages;
mod slurm;
mod support;
mod surviving;
