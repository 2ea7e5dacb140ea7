//! Detection, from variables as the launchers set them.

use crate::{Launcher, Placement, Result, environment::Environment};

const HYDRA: &str = "PMI_RANK=3 PMI_SIZE=4 PMI_FD=6 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 \
                        OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2";
const SRUN: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=3 SLURM_NTASKS=64 \
                    SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1 SLURM_NODEID=1 \
                    SLURM_STEP_TASKS_PER_NODE=2(x2) SLURM_TASKS_PER_NODE=8(x8) \
                    SLURM_STEP_NODELIST=node[03-04] SLURM_JOB_NODELIST=node[01-08]";
const POD: &str = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=[fd00::1]";
const TORCHRUN: &str = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=alpha \
                        TORCHELASTIC_RUN_ID=none";
const PALS: &str = "PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PMI_RANK=3 PMI_SIZE=4";
const ONE_COMPONENT: &str = "SLURM_HET_SIZE=2 SLURM_NTASKS=4 SLURM_STEP_NUM_NODES=2";
const GPUCOMM: &str = "GPUCOMM_RANK=1 GPUCOMM_SIZE=2";

fn variables(texts: &[&str]) -> Environment {
    let words = texts.iter().flat_map(|text| text.split_whitespace());
    words.filter_map(|word| word.split_once('=')).collect()
}

fn detect(texts: &[&str]) -> Result<Placement> {
    Placement::detect(&variables(texts), std::iter::empty())
}

#[test]
fn each_launcher_is_read() {
    for (texts, launcher, root_host) in [
        (&[HYDRA][..], Launcher::Hydra, None),
        (&[OPEN_MPI], Launcher::OpenMpi, None),
        (&[SRUN], Launcher::Slurm, Some("node03")),
        (
            &[SRUN, "PMI_RANK=3 PMI_SIZE=4 PMI_FD=6 PMI_JOBID=7.0"],
            Launcher::Slurm,
            Some("node03"),
        ),
        (
            &[SRUN, "PMI_RANK=3 PMI_SIZE=4"],
            Launcher::Slurm,
            Some("node03"),
        ),
        (&[PALS], Launcher::Pals, None),
        (&[SRUN, ONE_COMPONENT], Launcher::Slurm, Some("node03")),
        (&[POD], Launcher::Env, Some("fd00::1")),
        (&[TORCHRUN], Launcher::Torchrun, Some("alpha")),
        (
            &[HYDRA, "GPUCOMM_ROOT=[::1]:29500"],
            Launcher::Hydra,
            Some("::1"),
        ),
    ] {
        let (local_rank, local_size, root_host) = (Some(1), Some(2), root_host.map(String::from));
        let expected = Placement {
            launcher,
            rank: 3,
            size: 4,
            local_rank,
            local_size,
            root_host,
        };
        assert_eq!(detect(texts).unwrap(), expected);
    }
}

#[test]
fn variables_that_start_no_rank_give_a_job_of_one() {
    let batch = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_NODELIST=node[01-08]";
    for texts in [
        &[][..],
        &[batch],
        &[batch, "SLURM_STEP_ID=4294967290"],
        &[batch, "WORLD_SIZE=8 RANK="],
        &["WORLD_SIZE=1 LOCAL_RANK=-1"],
        &["WORLD_SIZE=8 GPUCOMM_LAUNCHER=none"],
    ] {
        let placement = detect(texts).unwrap();
        assert_eq!(
            (placement.launcher, placement.size),
            (Launcher::None, 1),
            "{texts:?}"
        );
    }
}

#[test]
fn the_inner_of_any_two_launchers_counts() {
    let all = [HYDRA, OPEN_MPI, SRUN, POD, GPUCOMM];
    for (outer, inner) in all
        .iter()
        .flat_map(|&outer| all.map(|inner| (outer, inner)))
    {
        // A wrapper script, the inner launcher, and the outer one.
        let ancestors = [&[outer, inner][..], &[outer], &[]].map(variables);
        let found = Placement::detect(&variables(&[outer, inner]), ancestors.into_iter());
        assert_eq!(
            found.unwrap(),
            detect(&[inner]).unwrap(),
            "{inner} in {outer}"
        );
    }
}

#[test]
fn without_ancestors_the_usual_nesting_is_assumed_unless_the_user_chooses() {
    for inner in [HYDRA, OPEN_MPI, TORCHRUN, GPUCOMM] {
        assert_eq!(detect(&[SRUN, inner]).unwrap(), detect(&[inner]).unwrap());
    }
    assert_eq!(
        detect(&[SRUN, HYDRA, "GPUCOMM_LAUNCHER=slurm"])
            .unwrap()
            .launcher,
        Launcher::Slurm
    );
    assert_eq!(detect(&[SRUN, "GPUCOMM_LAUNCHER=none"]).unwrap().size, 1);
}

#[test]
fn a_bad_variable_is_named() {
    for (texts, name) in [
        (&[HYDRA, "PMI_RANK=4"][..], "PMI_RANK"),
        (&[HYDRA, "PMI_SIZE=0"], "PMI_SIZE"),
        (&[HYDRA, "MPI_LOCALRANKID=2"], "MPI_LOCALRANKID"),
        (&[POD, "RANK=-1"], "RANK"),
        (&[POD, "WORLD_SIZE="], "WORLD_SIZE"),
        (&[POD, "WORLD_SIZE=1000000000000"], "WORLD_SIZE"),
        (&["RANK=0"], "WORLD_SIZE"),
        (&["WORLD_SIZE=8"], "WORLD_SIZE"),
        (&["LOCAL_RANK=1"], "LOCAL_RANK"),
        (&["ALPS_APP_PE=0"], "ALPS_APP_PE"),
        (&["PALS_RANKID=0"], "PMI_SIZE"),
        (
            &[SRUN, ONE_COMPONENT, "SLURM_STEP_NUM_NODES=3"],
            "SLURM_HET_SIZE",
        ),
        (&[SRUN, ONE_COMPONENT, "SLURM_NTASKS=6"], "SLURM_HET_SIZE"),
        (&[SRUN, "SLURM_STEP_NODELIST=n[1-"], "SLURM_STEP_NODELIST"),
        (&[SRUN, "SLURM_NODEID=2"], "SLURM_STEP_TASKS_PER_NODE"),
        (&["GPUCOMM_LAUNCHER=lsf"], "GPUCOMM_LAUNCHER"),
        (&["GPUCOMM_LAUNCHER=hydra"], "GPUCOMM_LAUNCHER"),
        (&["GPUCOMM_ROOT=node1"], "GPUCOMM_ROOT"),
    ] {
        let message = detect(texts).unwrap_err().to_string();
        assert!(message.starts_with(&format!("{name}: ")), "{message}");
    }
}
