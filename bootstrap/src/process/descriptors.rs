//! Time to name a killed rank before Hydra ends the job.
//!
//! Hydra sends SIGKILL to every rank as soon as one's PMI socket or output closes, and its own
//! message gives only a process id. It nearly always beats the rank that would print the name. So
//! each rank starts a shell that inherits those descriptors, and holds them for a second longer
//! if the rank dies.

use std::{
    io::{self, PipeReader, PipeWriter, Write},
    process::{Child, Command},
};

use parking_lot::Mutex;

/// Keeping the read end too means that a write raises no SIGPIPE if the shell is gone.
static HOLDER: Mutex<Option<(Child, PipeReader, PipeWriter)>> = Mutex::new(None);

/// Starts the shell, once. A job works without it, as in an image that has no `/bin/sh`.
pub(crate) fn hold_descriptors() {
    let mut holder = HOLDER.lock();
    if holder.is_some() || !super::Effect::ChildProcess.is_enabled() {
        return;
    }
    let start = || {
        let (reader, writer) = io::pipe()?;
        let mut shell = Command::new("/bin/sh");
        shell
            .args(["-c", "read -r _ || exec sleep 1", "gpucomm-holder"])
            .env_clear();
        io::Result::Ok((shell.stdin(reader.try_clone()?).spawn()?, reader, writer))
    };
    match start() {
        Ok(started) => {
            *holder = Some(started);
            super::at_exit(release);
        }
        Err(error) => {
            tracing::debug!("Hydra may end the job before a killed rank is named: {error}")
        }
    }
}

/// Ends the shell at once, because this rank exits in order.
fn release() {
    if let Some((mut shell, _reader, mut writer)) = HOLDER.lock().take()
        && writer.write_all(b"\n").is_ok()
    {
        let _ = shell.wait();
    }
}
