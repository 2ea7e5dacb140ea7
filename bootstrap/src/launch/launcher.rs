//! The launchers that are known.

use std::fmt;

use crate::{Error, Result};

/// What started a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Launcher {
    /// `nvshmrun`, or the `mpirun` of MPICH and its relatives.
    Hydra,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// Slurm's `srun`.
    Slurm,
    /// PyTorch's `torchrun`.
    Torchrun,
    /// Anything that sets `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`.
    Env,
    /// `gpucomm run`.
    Gpucomm,
    /// No launcher: one rank, or ranks that were given in code.
    None,
    /// HPE's PALS, the `mpiexec` of Cray systems under PBS.
    Pals,
    /// Any other launcher that serves PMIx, such as `prterun` or `jsrun`.
    Pmix,
}

impl Launcher {
    /// Those that are more often started by another come first.
    pub(super) const ALL: [Self; 8] = [
        Self::Gpucomm,
        Self::Torchrun,
        Self::OpenMpi,
        Self::Hydra,
        Self::Env,
        Self::Pals,
        Self::Slurm,
        Self::Pmix,
    ];

    pub(super) fn named(name: &str) -> Result<Self> {
        let all = || Self::ALL.into_iter().chain([Self::None]);
        all().find(|it| it.to_string() == name).ok_or_else(|| {
            let names: Vec<_> = all().map(|launcher| launcher.to_string()).collect();
            let problem = format!("{name:?} is none of {}", names.join(", "));
            Error::setting("GPUCOMM_LAUNCHER", problem)
        })
    }

    /// The variables that this launcher gives to each rank. The first is the rank.
    pub(super) fn marks(self) -> &'static [&'static str] {
        match self {
            Self::Hydra => &[
                "PMI_RANK",
                "PMI_ID",
                "PMI_FD",
                "PMI_PORT",
                "MPI_LOCALRANKID",
            ],
            Self::OpenMpi => &[
                "OMPI_COMM_WORLD_RANK",
                "OMPI_COMM_WORLD_SIZE",
                "PMIX_NAMESPACE",
            ],
            Self::Slurm => &["SLURM_PROCID", "SLURM_STEP_ID", "SLURM_JOB_ID"],
            Self::Torchrun => &["RANK", "WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_RUN_ID"],
            Self::Env => &["RANK", "WORLD_SIZE"],
            Self::Gpucomm => &["GPUCOMM_RANK", "GPUCOMM_LAUNCH"],
            Self::Pals => &["PALS_RANKID", "PALS_APID"],
            Self::Pmix => &["PMIX_RANK", "PMIX_NAMESPACE"],
            Self::None => &[],
        }
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Hydra => "hydra",
            Self::OpenMpi => "openmpi",
            Self::Slurm => "slurm",
            Self::Torchrun => "torchrun",
            Self::Env => "env",
            Self::Gpucomm => "gpucomm",
            Self::Pals => "pals",
            Self::Pmix => "pmix",
            Self::None => "none",
        })
    }
}
