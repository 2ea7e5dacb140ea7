//! The launchers on `PATH`.

use std::os::unix::fs::PermissionsExt;
use std::{env, fs};

use serde::{Deserialize, Serialize};

use super::probe::output_of;
use crate::terminal::plain;

#[derive(Serialize, Deserialize)]
pub(crate) struct Launcher {
    pub command: String,
    pub product: String,
    /// Spelled as for `NVSHMEM_BOOTSTRAP_PMI`.
    pub dialects: Vec<String>,
}

pub(crate) fn find() -> Vec<Launcher> {
    let path = env::var_os("PATH").unwrap_or_default();
    let is_program =
        |file| fs::metadata(file).is_ok_and(|m| m.is_file() && m.permissions().mode() & 0o111 != 0);
    let launcher = |command: &str| {
        env::split_paths(&path).find(|folder| is_program(folder.join(command)))?;
        let (product, dialects): (String, &[&str]) = match command {
            // Neither is asked: torchrun takes seconds to start, and srun may call its controller.
            "torchrun" => ("PyTorch".into(), &[]),
            "srun" => ("Slurm".into(), &["PMI", "PMI-2", "PMIX"]),
            _ => identify(&output_of(command, &["--version"]).unwrap_or_default()),
        };
        Some(Launcher {
            command: command.into(),
            product,
            dialects: dialects.iter().map(|&d| d.into()).collect(),
        })
    };
    ["mpirun", "mpiexec.hydra", "nvshmrun", "srun", "torchrun"]
        .into_iter()
        .filter_map(launcher)
        .collect()
}

fn identify(version: &str) -> (String, &'static [&'static str]) {
    let number = version
        .split_whitespace()
        .find(|word| word.contains('.') && word.starts_with(|c: char| c.is_ascii_digit()));
    let named = |name: &str| plain(format!("{name} {}", number.unwrap_or_default()).trim_end());
    if version.contains("Open MPI") || version.contains("OpenRTE") {
        (named("Open MPI"), &["PMIX"])
    } else if version.contains("HYDRA") {
        (named("Hydra"), &["PMI", "PMI-2"])
    } else if version.contains("Intel") {
        (named("Intel MPI"), &["PMI"])
    } else {
        ("not recognized".into(), &[])
    }
}
