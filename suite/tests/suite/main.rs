//! The suite's programs on the simulator.

mod both_libraries;
mod faults;
#[path = "../../../examples/tests/programs/run.rs"]
mod run;
mod scenarios;

use run::simulate;

const A_PROGRAM: &str = env!("CARGO_BIN_EXE_scenarios");

#[test]
fn create_use_and_drop_leaves_nothing_behind() {
    simulate("-n 2", "leaks 100").printed(&["PASSED"]);
}
