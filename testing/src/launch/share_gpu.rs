//! The environment in which several ranks use one GPU.

use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::gpus;
use super::mps::Mps;

const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/share_gpu_preload.so"));
const PRELOAD_NAME: &str = "libgpucomm_share_gpu.so";

pub(super) struct SharedGpu {
    gpu: String,
    // Declared before `folder`: the daemon can only be stopped through the sockets in there.
    mps: Result<Mps, String>,
    folder: TempDir,
}

impl SharedGpu {
    pub(super) fn prepare(with_mps: bool) -> Result<Self> {
        let gpu = gpus::first()
            .context("--share-gpu needs a GPU (to run without one, use --simulate)")?;
        let folder = tempfile::Builder::new()
            .prefix("gpucomm-")
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir()
            .context("cannot create a temporary folder; set TMPDIR to a writable one")?;
        let mps = if with_mps {
            Mps::start(folder.path(), &gpu).map_err(|error| format!("{error:#}"))
        } else {
            Err("as asked".into())
        };
        Ok(Self { gpu, mps, folder })
    }

    /// What does not work, if there is no MPS.
    pub(super) fn restrictions(&self) -> Option<String> {
        let reason = self.mps.as_ref().err()?;
        Some(format!(
            "sharing the GPU without MPS ({reason}). Ranks take turns on it, so calls are slow, and \
             NVSHMEM's reductions, broadcast, collect, all-to-all, teams and waits return errors"
        ))
    }

    /// Configures one of `ranks` ranks. NCCL refuses two ranks on a GPU unless it takes them for
    /// different hosts; NVSHMEM's collectives need MPS shares that add up to 100 at most.
    pub(super) fn configure_rank(&self, rank: usize, ranks: usize, command: &mut Command) {
        self.configure(command);
        let share = (100 / ranks).max(1);
        command
            .env("NCCL_HOSTID", format!("gpucomm-rank-{rank}"))
            .env("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", share.to_string());
    }

    /// Configures another launcher, so that each process it starts works out the same for itself.
    pub(super) fn configure_launcher(&self, command: &mut Command) -> Result<()> {
        self.configure(command);
        let library = self.folder.path().join(PRELOAD_NAME);
        fs::write(&library, PRELOAD)
            .with_context(|| format!("cannot write {}", library.display()))?;
        // LD_PRELOAD splits at spaces, which a temporary folder's path may hold.
        prepend(command, "LD_LIBRARY_PATH", self.folder.path().into());
        prepend(command, "LD_PRELOAD", PRELOAD_NAME.into());
        Ok(())
    }

    fn configure(&self, command: &mut Command) {
        command
            .env("GPUCOMM_SHARE_GPU", "1")
            .env("CUDA_VISIBLE_DEVICES", &self.gpu)
            .env("NCCL_SOCKET_IFNAME", "lo")
            .env("NCCL_IB_DISABLE", "1");
        if let Ok(mps) = &self.mps {
            command.envs(mps.env().iter().cloned());
        }
    }
}

fn prepend(command: &mut Command, list: &str, mut entry: OsString) {
    if let Some(rest) = env::var_os(list).filter(|rest| !rest.is_empty()) {
        entry.push(":");
        entry.push(rest);
    }
    command.env(list, entry);
}
