//! NVSHMEM's scenarios. They share one world, apart from those about its life.

mod collective;
mod fixture;
mod framework;
mod interop;
mod kernel;
mod lifecycle;
mod memory;
mod reduce;
mod refusal;
mod sample;
mod signal;
mod team;
mod transfer;

use anyhow::Result;

use self::fixture::Fixture;
use crate::harness::Suite;

pub fn run(suite: &mut Suite) -> Result<()> {
    let fixture = Fixture::new(suite.job())?;
    memory::run(suite, &fixture);
    transfer::run(suite, &fixture);
    signal::run(suite, &fixture);
    team::run(suite, &fixture);
    collective::run(suite, &fixture);
    reduce::run(suite, &fixture);
    refusal::run(suite, &fixture);
    interop::run(suite, &fixture);
    framework::run(suite, &fixture);
    kernel::run(suite, &fixture);
    fixture.world.finalize()?;
    lifecycle::run(suite);
    Ok(())
}
