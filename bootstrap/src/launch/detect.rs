//! Reading a process's place from its launcher's variables.

use super::{Launcher, Placement, ancestry, pmix::Pmix, slurm};
use crate::{Error, Result, environment::Environment, net::Endpoint};

/// Variables that show several ranks from this value on, with no launcher that would explain them.
const SIGNS: [(&str, u64); 16] = [
    ("WORLD_SIZE", 2),
    ("LOCAL_WORLD_SIZE", 2),
    ("LOCAL_RANK", 1),
    ("PMI_SIZE", 2),
    ("OMPI_COMM_WORLD_SIZE", 2),
    ("GPUCOMM_SIZE", 2),
    ("PALS_LOCAL_SIZE", 2),
    ("MV2_COMM_WORLD_SIZE", 2),
    ("MPIRUN_NPROCS", 2),
    ("MP_PROCS", 2),
    ("JSM_NAMESPACE_SIZE", 2),
    ("FLUX_JOB_SIZE", 2),
    ("HOROVOD_SIZE", 2),
    ("PMIX_SIZE", 2),
    // These launchers give no size, so rank 0 is a sign too.
    ("ALPS_APP_PE", 0),
    ("LSF_PM_XTASKID", 0),
];

impl Placement {
    /// Reads the environment. It connects to no other rank, but under [`Launcher::Pmix`] and
    /// [`Launcher::Pals`] it may ask the launcher for the size.
    ///
    /// # Errors
    ///
    /// If a launcher's variables are incomplete or contradict each other, or show several ranks of
    /// a launcher that is not known.
    pub fn from_env() -> Result<Self> {
        Self::of_this_process(&Environment::current())
    }

    pub(crate) fn of_this_process(env: &Environment) -> Result<Self> {
        let placement = Self::detect(env, ancestry::environments())?;
        let is_in_step = placement.launcher == Launcher::Slurm && placement.size > 1;
        match is_in_step && !env.has("GPUCOMM_LAUNCHER") && slurm::is_typed_into_shell(env)? {
            true => Self::read(Launcher::None, env),
            false => Ok(placement),
        }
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
        if launcher == Launcher::None && !env.has("GPUCOMM_LAUNCHER") {
            refuse_signs(env)?;
        }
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
            Launcher::Pals => {
                let rank = ("PALS_RANKID", env.required("PALS_RANKID", "PALS_APID")?);
                let size = match env.has("PMIX_RANK") && !env.has("PMI_SIZE") {
                    true => ("PMIx's size", Pmix::sizes(env)?.0),
                    false => ("PMI_SIZE", env.required("PMI_SIZE", rank.0)?),
                };
                Self::new(launcher, rank, size)?.on_host(
                    ("PALS_LOCAL_RANKID", env.number("PALS_LOCAL_RANKID")?),
                    ("PALS_LOCAL_SIZE", env.number("PALS_LOCAL_SIZE")?),
                )
            }
            Launcher::Pmix => {
                let rank = ("PMIX_RANK", env.required("PMIX_RANK", "PMIX_NAMESPACE")?);
                let (size, local_rank, local_size) = Pmix::sizes(env)?;
                Self::new(launcher, rank, ("PMIx's size", size))?.on_host(
                    ("PMIx's local rank", local_rank),
                    ("PMIx's local size", local_size),
                )
            }
            Launcher::None => Self::new(launcher, ("rank", 0), ("size", 1)),
        }
    }
}

impl Launcher {
    pub(super) fn is_present(self, env: &Environment) -> bool {
        match self {
            // `srun --mpi=pmi2` and PALS set PMI_RANK too, but not Hydra's local rank.
            Self::Hydra => {
                (env.has("PMI_RANK") || env.has("PMI_ID"))
                    && (env.has("MPI_LOCALRANKID")
                        || !(slurm::is_task(env) || env.has("PALS_RANKID")))
            }
            Self::OpenMpi => env.has("OMPI_COMM_WORLD_RANK"),
            Self::Slurm => slurm::is_task(env),
            Self::Torchrun => env.has("TORCHELASTIC_RUN_ID") && env.has("RANK"),
            Self::Env => env.has("RANK"),
            Self::Gpucomm => env.has("GPUCOMM_RANK"),
            Self::Pals => env.has("PALS_RANKID"),
            Self::Pmix => {
                let others = [Self::OpenMpi, Self::Pals];
                env.has("PMIX_RANK")
                    && !slurm::offers_pmix(env)
                    && !others.iter().any(|other| other.is_present(env))
            }
            Self::None => true,
        }
    }
}

/// Each of the ranks would otherwise train alone, and report success.
fn refuse_signs(env: &Environment) -> Result<()> {
    // A batch script often exports WORLD_SIZE for ranks that it has yet to start.
    let is_batch_script = |name| name == "WORLD_SIZE" && env.has("SLURM_JOB_ID");
    let sign = SIGNS.into_iter().find_map(|(name, least)| {
        let value: u64 = env.get(name)?.parse().ok()?;
        (value >= least && !is_batch_script(name)).then_some((name, value))
    });
    let Some((name, value)) = sign else {
        return Ok(());
    };
    let problem = format!(
        "is {value}, as in a job of several ranks, but no known launcher has given this process a \
         rank. Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or GPUCOMM_LAUNCHER=none for a \
         job of one rank"
    );
    Err(Error::setting(name, problem))
}

fn chosen(name: &str, env: &Environment) -> Result<Launcher> {
    match Launcher::named(name)? {
        launcher if launcher.is_present(env) => Ok(launcher),
        launcher => {
            let problem = format!("{launcher} did not start this process");
            Err(Error::setting("GPUCOMM_LAUNCHER", problem))
        }
    }
}
