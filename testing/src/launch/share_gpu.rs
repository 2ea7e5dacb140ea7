//! The environment in which several ranks use one GPU.

use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::gpus;
use super::mps::Mps;

const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/share_gpu_preload.so"));
const PRELOAD_NAME: &str = "libgpucomm_share_gpu.so";
const PLUGIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/share_gpu_plugin.so"));
const PLUGIN_VARIABLE: &str = "NCCL_ENV_PLUGIN";

pub(super) struct SharedGpu {
    gpu: String,
    /// The library that takes NCCL off its sockets.
    plugin: Option<PathBuf>,
    // Declared before `folder`: the daemon can only be stopped through the sockets in there.
    mps: Result<Mps, String>,
    folder: TempDir,
}

impl SharedGpu {
    pub(super) fn prepare(with_mps: bool, with_sockets: bool) -> Result<Self> {
        let gpu = gpus::first()
            .context("--share-gpu needs a GPU (to run without one, use --simulate)")?;
        let folder = tempfile::Builder::new()
            .prefix("gpucomm-")
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(gpucomm_simulator::temp_dir())
            .context("cannot create a temporary folder; set TMPDIR to a writable one")?;
        // NCCL takes one plugin, and the user's own comes first.
        let plugin = (!with_sockets && env::var_os(PLUGIN_VARIABLE).is_none())
            .then(|| write(folder.path(), "libnccl-env-gpucomm.so", PLUGIN))
            .transpose()?;
        let mps = if with_mps {
            Mps::start(folder.path(), &gpu).map_err(|error| format!("{error:#}"))
        } else {
            Err("as asked".into())
        };
        Ok(Self {
            gpu,
            plugin,
            mps,
            folder,
        })
    }

    /// What does not work, if there is no MPS.
    pub(super) fn restrictions(&self) -> Option<String> {
        let reason = self.mps.as_ref().err()?;
        Some(format!(
            "sharing the GPU without MPS ({reason}). Ranks take turns on it, so calls are slow, and \
             NVSHMEM's reductions, broadcast, collect, all-to-all, teams and waits return errors"
        ))
    }

    /// Configures one of `ranks` ranks. Older NCCL refuses two ranks on a GPU unless it takes them
    /// for different hosts; NVSHMEM's collectives need MPS shares that add up to 100 at most.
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
        write(self.folder.path(), PRELOAD_NAME, PRELOAD)?;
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
            .env("NCCL_IB_DISABLE", "1")
            .envs(self.plugin.iter().map(|path| (PLUGIN_VARIABLE, path)));
        if let Ok(mps) = &self.mps {
            command.envs(mps.env().iter().cloned());
        }
    }
}

fn write(folder: &Path, name: &str, library: &[u8]) -> Result<PathBuf> {
    let path = folder.join(name);
    fs::write(&path, library).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

fn prepend(command: &mut Command, list: &str, mut entry: OsString) {
    if let Some(rest) = env::var_os(list).filter(|rest| !rest.is_empty()) {
        entry.push(":");
        entry.push(rest);
    }
    command.env(list, entry);
}
