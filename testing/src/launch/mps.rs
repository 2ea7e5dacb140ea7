//! A private MPS daemon.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process_group};

use super::sink::note;

const CONTROL: &str = "nvidia-cuda-mps-control";
const STOP_DEADLINE: Duration = Duration::from_secs(15);

/// Waits for its input to close, which happens even if the launcher is killed outright, and then
/// stops the daemon and removes its folder. `quit` returns once all clients have gone.
const KEEPER: &str = r#"read -r _; echo quit | "$1"; rm -rf -- "$2""#;

/// A daemon that only processes given [`Mps::env`] can reach. Dropping it stops it.
pub(super) struct Mps {
    keeper: Child,
    env: Vec<(OsString, OsString)>,
}

impl Mps {
    /// Starts a daemon for `gpu`, with its sockets and logs in `folder`, which it later removes.
    pub(super) fn start(folder: &Path, gpu: &str) -> Result<Self> {
        let subfolder = |name| -> Result<PathBuf> {
            let path = folder.join(name);
            fs::create_dir(&path).with_context(|| format!("cannot create {}", path.display()))?;
            Ok(path)
        };
        let env: Vec<(OsString, OsString)> = vec![
            ("CUDA_MPS_PIPE_DIRECTORY".into(), subfolder("pipe")?.into()),
            ("CUDA_MPS_LOG_DIRECTORY".into(), subfolder("log")?.into()),
        ];
        let detached = |program| {
            let mut command = Command::new(program);
            command
                .envs(env.iter().cloned())
                .env("CUDA_VISIBLE_DEVICES", gpu)
                .env_remove("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .process_group(0);
            command
        };

        // A file, not a pipe: the daemon would hold a pipe open for as long as it runs.
        let messages = folder.join("start.log");
        let log = fs::File::create(&messages)?;
        let mut daemon = detached(CONTROL);
        daemon.arg("-d").stdout(log.try_clone()?).stderr(log);
        let status = match daemon.status() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!("{CONTROL} is not on PATH; it comes with the driver's compute utilities")
            }
            status => status.with_context(|| format!("cannot run {CONTROL}"))?,
        };
        ensure!(
            status.success(),
            "{CONTROL} failed ({status}): {}",
            fs::read_to_string(messages).unwrap_or_default().trim()
        );

        let keeper = detached("/bin/sh")
            .args(["-c", KEEPER, "gpucomm-mps-keeper", CONTROL])
            .arg(folder)
            .stdin(Stdio::piped())
            .spawn()
            .context("cannot run /bin/sh")?;
        Ok(Self { keeper, env })
    }

    /// What makes a process a client of this daemon.
    pub(super) fn env(&self) -> &[(OsString, OsString)] {
        &self.env
    }
}

impl Drop for Mps {
    fn drop(&mut self) {
        drop(self.keeper.stdin.take());
        let began = Instant::now();
        while matches!(self.keeper.try_wait(), Ok(None)) {
            if began.elapsed() > STOP_DEADLINE {
                note("the MPS daemon does not answer; killing it");
                let _ = kill_process_group(Pid::from_child(&self.keeper), Signal::KILL);
                let _ = self.keeper.wait();
                return;
            }
            thread::sleep(Duration::from_millis(10));
        }
    }
}
