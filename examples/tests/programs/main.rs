//! The example programs, on the simulator and under real launchers.

mod bench;
mod outputs;
mod recover;
mod rendezvous;
mod run;

use run::simulate;

const A_PROGRAM: &str = env!("CARGO_BIN_EXE_hello");
