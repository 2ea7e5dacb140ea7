//! The launcher's side of a job on one machine.

use std::{
    env, fmt,
    fs::{self, OpenOptions},
    io::Write,
    path::PathBuf,
    process::Command,
};

use crate::{
    Result,
    net::{Credentials, Reservation, Scope},
};

const RECORD: &str = "GPUCOMM_SURVIVORS";

/// What a launcher gives the ranks that it starts on this machine, as `gpucomm run` does.
///
/// It holds a loopback port for rank 0, so keep it until the ranks have ended.
///
/// ```no_run
/// # use std::process::Command;
/// let launch = gpucomm_bootstrap::LocalLaunch::new(2)?;
/// let mut ranks = Vec::new();
/// for rank in 0..2 {
///     let mut command = Command::new("./train");
///     launch.configure(rank, &mut command);
///     ranks.push(command.spawn()?);
/// }
/// for mut rank in ranks {
///     assert!(rank.wait()?.success());
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct LocalLaunch {
    /// An empty file of the launcher's, in which the ranks note each recovery.
    pub record: Option<PathBuf>,
    size: usize,
    credentials: Credentials,
    reservation: Reservation,
}

impl LocalLaunch {
    /// Reserves a port and draws a token for `size` ranks.
    pub fn new(size: usize) -> Result<Self> {
        super::check_size("size", size)?;
        Ok(Self {
            record: None,
            size,
            credentials: Credentials::random()?,
            reservation: Reservation::new(Scope::LOCAL)?,
        })
    }

    /// Sets the variables that make `command` this rank.
    pub fn configure(&self, rank: usize, command: &mut Command) {
        let Credentials { name, token, .. } = &self.credentials;
        command
            .env("GPUCOMM_RANK", rank.to_string())
            .env("GPUCOMM_SIZE", self.size.to_string())
            .env(
                "GPUCOMM_LAUNCH",
                format!("{name} {token} 127.0.0.1:{}", self.reservation.port),
            );
        match &self.record {
            Some(path) => command.env(RECORD, path),
            None => command.env_remove(RECORD),
        };
    }

    /// The ranks that went on after the last recovery in the [`record`](Self::record).
    pub fn survivors(&self) -> Option<Vec<usize>> {
        let record = fs::read_to_string(self.record.as_ref()?).ok()?;
        let ranks = record.lines().last()?.split(' ');
        ranks.map(|rank| rank.parse().ok()).collect()
    }
}

/// Tells the launcher who has gone on. If that fails, it takes the job for one that did not recover.
pub(crate) fn record_survivors(ranks: &[usize]) {
    let line = Vec::from_iter(ranks.iter().map(usize::to_string)).join(" ") + "\n";
    let file = env::var_os(RECORD).map(|path| OpenOptions::new().append(true).open(path));
    if let Some(Err(error)) = file.map(|file| file?.write_all(line.as_bytes())) {
        tracing::warn!("cannot tell the launcher of the recovery: {error}");
    }
}

/// Leaves the token out.
impl fmt::Debug for LocalLaunch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalLaunch")
            .field("size", &self.size)
            .field("port", &self.reservation.port)
            .finish_non_exhaustive()
    }
}
