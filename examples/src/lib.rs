//! What the examples share. Each example is a binary in `src/bin`.

pub mod dense;
#[cfg(doctest)]
mod manual;

use gpucomm_bootstrap::Job;

/// Prints `PASSED` once, when every rank has come this far.
pub fn pass(job: &Job) -> anyhow::Result<()> {
    job.barrier()?;
    if job.rank() == 0 {
        println!("PASSED");
    }
    Ok(())
}

/// Prints the libraries' `tracing` events on standard error.
pub fn log_to_stderr() {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .init();
}

/// Ends this process as the out-of-memory killer would.
pub fn kill_self() -> ! {
    use rustix::process::{Signal, getpid, kill_process};
    let refused = kill_process(getpid(), Signal::KILL);
    unreachable!("a process outlived its own SIGKILL: {refused:?}")
}
