//! Reading a process's place from its launcher's variables.

use super::{Launcher, Placement, ancestry, slurm};
use crate::{Error, Result, environment::Environment, net::Endpoint};

impl Placement {
    /// Reads the environment. It connects to nothing.
    ///
    /// # Errors
    ///
    /// If a launcher's variables are incomplete or contradict each other.
    pub fn from_env() -> Result<Self> {
        Self::of_this_process(&Environment::current())
    }

    pub(crate) fn of_this_process(env: &Environment) -> Result<Self> {
        Self::detect(env, ancestry::environments())
    }

    /// `ancestors` are the environments of the parent process, its parent and so on.
    pub(super) fn detect(
        env: &Environment,
        ancestors: impl Iterator<Item = Environment>,
    ) -> Result<Self> {
        let launcher = match env.get("GPUCOMM_LAUNCHER") {
            Some(name) => chosen(name, env)?,
            None => {
                let present = Launcher::ALL
                    .into_iter()
                    .filter(|launcher| launcher.is_present(env));
                ancestry::innermost(present.collect(), env, ancestors)
            }
        };
        let mut placement = Self::read(launcher, env)?;
        if let Some(root) = env.get("GPUCOMM_ROOT") {
            placement.root_host = Some(Endpoint::parse("GPUCOMM_ROOT", root, None)?.host);
        }
        Ok(placement)
    }

    fn read(launcher: Launcher, env: &Environment) -> Result<Self> {
        let from = |[rank, size, local_rank, local_size]: [&'static str; 4]| {
            Self::new(
                launcher,
                (rank, env.required(rank, size)?),
                (size, env.required(size, rank)?),
            )?
            .on_host(
                (local_rank, env.number(local_rank)?),
                (local_size, env.number(local_size)?),
            )
        };
        match launcher {
            Launcher::Hydra if !env.has("PMI_RANK") => Err(Error::setting(
                "PMI_PORT",
                "Hydra's port mode is not supported; start mpirun without -pmi-port",
            )),
            Launcher::Hydra => from(["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]),
            Launcher::OpenMpi => from([
                "OMPI_COMM_WORLD_RANK",
                "OMPI_COMM_WORLD_SIZE",
                "OMPI_COMM_WORLD_LOCAL_RANK",
                "OMPI_COMM_WORLD_LOCAL_SIZE",
            ]),
            Launcher::Slurm => slurm::placement(env),
            Launcher::Torchrun | Launcher::Env => {
                let placement = from(["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"])?;
                let master = env
                    .get("MASTER_ADDR")
                    .map(|host| Endpoint::parse("MASTER_ADDR", host, Some(1)));
                Ok(Self {
                    root_host: master.transpose()?.map(|master| master.host),
                    ..placement
                })
            }
            Launcher::Gpucomm => {
                let placement = from([
                    "GPUCOMM_RANK",
                    "GPUCOMM_SIZE",
                    "GPUCOMM_RANK",
                    "GPUCOMM_SIZE",
                ])?;
                Ok(Self {
                    root_host: Some("127.0.0.1".into()),
                    ..placement
                })
            }
            Launcher::None => Self::new(launcher, ("rank", 0), ("size", 1)),
        }
    }
}

impl Launcher {
    pub(super) fn is_present(self, env: &Environment) -> bool {
        match self {
            // `srun --mpi=pmi2` sets PMI_RANK too, but not the local rank.
            Self::Hydra => {
                (env.has("PMI_RANK") || env.has("PMI_ID"))
                    && (env.has("MPI_LOCALRANKID") || !slurm::is_task(env))
            }
            Self::OpenMpi => env.has("OMPI_COMM_WORLD_RANK"),
            Self::Slurm => slurm::is_task(env),
            Self::Torchrun => env.has("TORCHELASTIC_RUN_ID") && env.has("RANK"),
            // A batch script often exports WORLD_SIZE for ranks that it has yet to start.
            Self::Env => env.has("RANK"),
            Self::Gpucomm => env.has("GPUCOMM_RANK"),
            Self::None => true,
        }
    }
}

fn chosen(name: &str, env: &Environment) -> Result<Launcher> {
    let all = || Launcher::ALL.into_iter().chain([Launcher::None]);
    let problem = match all().find(|launcher| launcher.to_string() == name) {
        Some(launcher) if launcher.is_present(env) => return Ok(launcher),
        Some(launcher) => format!("{launcher} did not start this process"),
        None => {
            let names: Vec<_> = all().map(|launcher| launcher.to_string()).collect();
            format!("{name:?} is none of {}", names.join(", "))
        }
    };
    Err(Error::setting("GPUCOMM_LAUNCHER", problem))
}
