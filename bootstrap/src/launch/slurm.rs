//! The variables of `srun`.

use super::{ancestry, hostlist};
use crate::{Error, Launcher, Placement, Result, environment::Environment};

/// Step numbers from here on stand for the batch script, the shell of `salloc` and the like.
const SPECIAL_STEPS: u32 = 0xffff_fff0;

/// Whether `srun` started this process. A batch script has `SLURM_PROCID` too, but no step.
pub(super) fn is_task(env: &Environment) -> bool {
    let step = env.get("SLURM_STEP_ID").or(env.get("SLURM_STEPID"));
    let special = |step: &str| !step.parse().is_ok_and(|step: u32| step < SPECIAL_STEPS);
    env.has("SLURM_PROCID")
        && step.map_or(
            env.has("SLURM_STEP_NODELIST") || env.has("SLURM_STEP_NUM_TASKS"),
            |step| !special(step),
        )
}

/// Whether this process was typed into the shell of `srun --pty`. The step's other tasks have no
/// terminal, and never run it.
pub(super) fn is_typed_into_shell(env: &Environment) -> Result<bool> {
    if !env.has("SLURM_PTY_PORT") || env.get("SLURM_PROCID") != Some("0") {
        return Ok(false);
    }
    let is_shell = |program: &str| {
        let name = program.rsplit(['/', '-']).next().unwrap_or_default();
        ["sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"].contains(&name)
    };
    let is_interactive = |words: Vec<String>| {
        (words.split_first()).is_some_and(|(program, rest)| {
            is_shell(program) && rest.iter().all(|word| word.starts_with('-'))
        })
    };
    if ancestry::commands_within(Launcher::Slurm, env).any(is_interactive) {
        return Ok(true);
    }
    // A later step inherits the variables of the shell that starts it.
    if env.get("SLURM_STEP_ID") == Some("0") && env.get("SLURM_JOB_NAME").is_some_and(is_shell) {
        let problem = "this is the first task of a shell that `srun --pty` started, and the \
                       others may never run this program. Set GPUCOMM_LAUNCHER=none for a job of \
                       one rank, or GPUCOMM_LAUNCHER=slurm if they all do";
        return Err(Error::setting("SLURM_PTY_PORT", problem));
    }
    Ok(false)
}

/// Each component of a heterogeneous step has its own job id and hosts, so its tasks would look for
/// rank 0 in another place than the rest.
fn refuse_heterogeneous(env: &Environment) -> Result<()> {
    let number = |name| env.number::<usize>(name).ok().flatten();
    let hosts = env.get("SLURM_STEP_NODELIST").map(hostlist::count_hosts);
    let differ = |(a, b): (Option<usize>, Option<usize>)| a.zip(b).is_some_and(|(a, b)| a != b);
    let counts = [
        (hosts, number("SLURM_STEP_NUM_NODES")),
        (number("SLURM_STEP_NUM_TASKS"), number("SLURM_NTASKS")),
    ];
    if number("SLURM_HET_SIZE") > Some(1) && counts.into_iter().any(differ) {
        let problem = "a heterogeneous step is not supported. In each task, set RANK to \
                       $SLURM_PROCID, and set WORLD_SIZE, MASTER_ADDR, MASTER_PORT and \
                       GPUCOMM_LAUNCH_ID";
        return Err(Error::setting("SLURM_HET_SIZE", problem));
    }
    Ok(())
}

pub(super) fn placement(env: &Environment) -> Result<Placement> {
    refuse_heterogeneous(env)?;
    // The step's values beat the job's.
    let first_set =
        |names: &[&'static str]| names.iter().find_map(|&name| Some((name, env.get(name)?)));
    let malformed = |name, text: &str| {
        let excerpt: String = text.chars().take(80).collect();
        move |why| Error::setting(name, format!("cannot read {excerpt:?}: {why}"))
    };

    let size = first_set(&["SLURM_STEP_NUM_TASKS"]).map_or("SLURM_NTASKS", |(name, _)| name);
    let size = (size, env.required(size, "SLURM_PROCID")?);
    let rank = ("SLURM_PROCID", env.required("SLURM_PROCID", size.0)?);
    let counts = first_set(&["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"]);
    let local_size = match (counts, env.number("SLURM_NODEID")?) {
        (Some((name, list)), Some(node)) => (
            name,
            Some(hostlist::tasks_on_node(list, node).map_err(malformed(name, list))?),
        ),
        _ => ("SLURM_STEP_TASKS_PER_NODE", None),
    };
    let root_host = first_set(&[
        "SLURM_STEP_NODELIST",
        "SLURM_JOB_NODELIST",
        "SLURM_NODELIST",
    ])
    .map(|(name, list)| hostlist::first_host(list).map_err(malformed(name, list)))
    .transpose()?;
    let placement = Placement::new(Launcher::Slurm, rank, size)?
        .on_host(("SLURM_LOCALID", env.number("SLURM_LOCALID")?), local_size)?;
    Ok(Placement {
        root_host,
        ..placement
    })
}

/// Whether the step runs under `--mpi=pmi2`, and its channel is free.
///
/// Slurm serves only one client for each task, so it is left to NVSHMEM if a variable shows that
/// NVSHMEM's own bootstrap is in use.
pub(super) fn offers_pmi(env: &Environment) -> bool {
    let claimed = env.has("NVSHMEM_BOOTSTRAP") || env.has("NVSHMEM_BOOTSTRAP_PMI");
    env.has("PMI_FD") && env.get("PMI_JOBID") == Some(&step_id(env)) && !claimed
}

/// Whether the step runs under `--mpi=pmix`.
pub(super) fn offers_pmix(env: &Environment) -> bool {
    env.get("PMIX_NAMESPACE") == Some(&format!("slurm.pmix.{}", step_id(env)))
}

/// Tells this step from every other on the cluster.
pub(super) fn step_name(env: &Environment) -> String {
    format!(
        "slurm {}.{}",
        step_id(env),
        env.get("SLURM_RESTART_COUNT").unwrap_or("0")
    )
}

/// Tells this job from every other on the cluster.
pub(super) fn job_name(env: &Environment) -> Option<String> {
    let job = env.get("SLURM_JOB_ID").or(env.get("SLURM_JOBID"))?;
    Some(format!("slurm {job:.64}"))
}

/// The number of tasks, if `srun` started this process.
pub(super) fn step_size(env: &Environment) -> Option<usize> {
    let tasks = env.get("SLURM_STEP_NUM_TASKS").filter(|_| is_task(env));
    tasks?.parse().ok()
}

fn step_id(env: &Environment) -> String {
    let part = |names: [&str; 2]| {
        names
            .into_iter()
            .find_map(|name| env.get(name))
            .unwrap_or("0")
    };
    format!(
        "{}.{}",
        part(["SLURM_JOB_ID", "SLURM_JOBID"]),
        part(["SLURM_STEP_ID", "SLURM_STEPID"])
    )
}
