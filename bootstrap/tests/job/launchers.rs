//! Real launchers on loopback.

use std::{
    env,
    fs::File,
    io::{BufRead, BufReader, Write},
    os::fd::FromRawFd,
    process::Command,
};

use gpucomm_bootstrap::{Job, LocalLaunch, Placement};

use crate::{deaths::raise, support::*};

/// The path of a program that Debian does not package.
pub fn tool(variable: &str) -> String {
    env::var(variable).unwrap_or_else(|_| panic!("set {variable} to the program's path"))
}

pub fn open_mpi(mpirun: &str, ranks: &str) -> Command {
    let mut command = Command::new(mpirun);
    command.args([
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        "-np",
        ranks,
    ]);
    command
}

/// Without its key, Open MPI 4 is reached through PMIx, as it is across hosts.
fn open_mpi_4_with_pmix(ranks: &str) -> Command {
    let mut command = open_mpi("mpirun.openmpi", ranks);
    command.args(["env", "-u", "OMPI_MCA_orte_precondition_transports"]);
    command
}

fn hydra(ranks: &str) -> Command {
    let mut command = Command::new("mpiexec.hydra");
    command.args(["-n", ranks]);
    command
}

fn torchrun(ranks: &str) -> Command {
    let mut command = Command::new(tool("GPUCOMM_TEST_TORCHRUN"));
    command.args([
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]);
    command.args(["--nproc-per-node", ranks, "--no-python"]);
    command
}

/// The tour, a rendezvous that rank 1 stays away from, or one that it leaves by dying.
pub fn trial() {
    let rank = Placement::from_env().unwrap().rank;
    match env::var("TRIAL").as_deref() {
        Ok("absent") if rank == 1 => {
            // Launchers end the job at once when a rank exits without having used their channel.
            std::thread::sleep(std::time::Duration::from_secs(3));
        }
        Ok("absent") => println!("{}", Job::from_env().unwrap_err()),
        Ok("killed") => {
            let job = Job::from_env().unwrap();
            let _ = job.barrier();
            if rank == 1 {
                raise(libc::SIGKILL);
            }
            std::thread::sleep(std::time::Duration::from_secs(2));
        }
        _ => tour(),
    }
}

/// Runs each trial on three ranks.
pub fn assert_supported(program: &Program, name: &str, launcher: impl Fn() -> Command) {
    program.run_under(&mut launcher()).assert_toured(name, &[3]);
    let absent = program.run_under(
        launcher()
            .env("TRIAL", "absent")
            .env("GPUCOMM_TIMEOUT", "2"),
    );
    assert_contains(absent.output, ": rank 1 did not arrive");
    program
        .run_under(launcher().env("TRIAL", "killed"))
        .assert_failure("gpucomm[0]: rank 1 was killed");
}

#[test]
#[ignore = "needs mpich"]
fn hydra_starts_a_job() {
    assert_supported(&Program::new(trial), "hydra", || hydra("3"));
}

#[test]
#[ignore = "needs openmpi-bin"]
fn open_mpi_starts_a_job() {
    assert_supported(&Program::new(trial), "openmpi", || {
        open_mpi("mpirun.openmpi", "3")
    });
}

#[test]
#[ignore = "needs openmpi-bin"]
fn open_mpi_starts_a_job_through_pmix() {
    assert_supported(&Program::new(trial), "openmpi", || {
        open_mpi_4_with_pmix("3")
    });
}

#[test]
#[ignore = "needs Open MPI 5 in GPUCOMM_TEST_OPENMPI5"]
fn open_mpi_5_starts_a_job() {
    assert_supported(&Program::new(trial), "openmpi", || {
        open_mpi(&tool("GPUCOMM_TEST_OPENMPI5"), "3")
    });
}

#[test]
#[ignore = "needs torchrun in GPUCOMM_TEST_TORCHRUN"]
fn torchrun_starts_a_job() {
    assert_supported(&Program::new(trial), "torchrun", || torchrun("3"));
}

#[test]
#[ignore = "needs torchrun in GPUCOMM_TEST_TORCHRUN"]
fn a_torchrun_worker_can_run_two_programs_in_turn() {
    let program = Program::new(tour);
    let outcome = program.run_under(torchrun("2").args(["sh", "-c", r#""$@" && "$@""#, "-"]));
    outcome.assert_toured("torchrun", &[2]);
    assert_eq!(outcome.output.matches(" done").count(), 4);
}

#[test]
#[ignore = "needs torchrun in GPUCOMM_TEST_TORCHRUN"]
fn ranks_meet_whose_agents_count_other_restarts_and_past_an_earlier_address() {
    // Rank 0 posts an address and gives up. Rank 1 comes to that before the next is posted.
    let script = r#"export TORCHELASTIC_RESTART_COUNT=$RANK
        if [ "$RANK" = 0 ]; then GPUCOMM_TIMEOUT=0.5 "$@" >/dev/null 2>&1; sleep 3; else sleep 2; fi
        exec "$@""#;
    let outcome = Program::new(tour).run_under(torchrun("2").args(["sh", "-c", script, "-"]));
    outcome.assert_toured("torchrun", &[2]);
}

#[test]
#[ignore = "needs openmpi-bin"]
fn any_launcher_that_serves_pmix_starts_a_job() {
    for (name, variables) in [("pmix", ""), ("pals", "PALS_RANKID=$PMIX_RANK")] {
        let script = format!(r#"exec env -u OMPI_COMM_WORLD_RANK {variables} "$@""#);
        let mut launcher = open_mpi("mpirun.openmpi", "3");
        let outcome = Program::new(tour).run_under(launcher.args(["sh", "-c", &script, "-"]));
        outcome.assert_toured(name, &[3]);
    }
}

#[test]
fn a_program_typed_into_the_shell_of_srun_is_one_rank() {
    let program = Program::new(|| match Placement::from_env() {
        Ok(placement) => println!("{} ranks", placement.size),
        Err(error) => println!("{error}"),
    });
    let typed = r#"echo '"$PROGRAM" $ARGUMENTS; exit' | sh"#;
    for (step, script, expected) in [
        ("0", typed, "1 ranks"),
        ("1", r#""$PROGRAM" $ARGUMENTS; exit"#, "4 ranks"),
        ("0", r#""$PROGRAM" $ARGUMENTS; exit"#, "`srun --pty`"),
    ] {
        let script = format!(r#"export PROGRAM="$1"; shift; export ARGUMENTS="$*"; {script}"#);
        let mut task = Command::new("sh");
        task.args(["-c", &script, "-"]).envs([
            ("SLURM_JOB_NAME", "bash"),
            ("SLURM_STEP_ID", step),
            ("SLURM_PROCID", "0"),
            ("SLURM_NTASKS", "4"),
            ("SLURM_PTY_PORT", "40000"),
        ]);
        assert_contains(program.run_under(&mut task).output, expected);
    }
}

#[test]
#[ignore = "needs torchrun in GPUCOMM_TEST_TORCHRUN"]
fn the_store_of_torchrun_is_not_enough_to_join() {
    let program = Program::new(|| drop(Job::from_env().unwrap()));
    let homes = tempfile::tempdir().unwrap();
    let apart = r#"mkdir "$HOME/$RANK"; HOME=$HOME/$RANK exec "$@""#;
    let mut launcher = torchrun("2");
    launcher
        .env("HOME", homes.path())
        .args(["sh", "-c", apart, "-"]);
    (program.run_under(&mut launcher)).assert_failure("its token is not that of this launch");
}

#[test]
#[ignore = "needs mpich and openmpi-bin"]
fn the_inner_of_two_launchers_counts() {
    let program = Program::new(tour);
    let nest = |mut outer: Command, inner: Command| {
        program.run_under(outer.arg(inner.get_program()).args(inner.get_args()))
    };
    nest(hydra("1"), open_mpi("mpirun.openmpi", "2")).assert_toured("openmpi", &[2]);
    nest(open_mpi("mpirun.openmpi", "1"), hydra("2")).assert_toured("hydra", &[2]);

    let mut pod = hydra("2");
    pod.envs([("RANK", "0"), ("WORLD_SIZE", "1")]);
    LocalLaunch::new(1).unwrap().configure(0, &mut pod);
    program.run_under(&mut pod).assert_toured("hydra", &[2]);
}

#[test]
#[ignore = "needs mpich"]
fn a_wrapper_that_closes_the_channel_is_reported() {
    let program = Program::new(|| assert_contains(Job::from_env().unwrap_err(), "(PMI_FD)"));
    program
        .run_under(hydra("2").args(["env", "PMI_FD=999"]))
        .assert_success();
}

#[test]
#[ignore = "needs mpich"]
fn another_client_can_use_and_close_the_channel_between_two_jobs() {
    let program = Program::new(|| {
        let _first = Job::from_env().unwrap();
        // SAFETY: Hydra has opened the descriptor for this process, and a job keeps only a copy.
        let mut pmi = unsafe { File::from_raw_fd(env::var("PMI_FD").unwrap().parse().unwrap()) };
        for (request, reply) in [
            (
                "cmd=init pmi_version=1 pmi_subversion=1\n",
                "cmd=response_to_init",
            ),
            ("cmd=barrier_in\n", "cmd=barrier_out"),
            ("cmd=finalize\n", "cmd=finalize_ack"),
        ] {
            pmi.write_all(request.as_bytes()).unwrap();
            assert_contains(BufReader::new(&pmi).lines().next().unwrap().unwrap(), reply);
        }
        drop(pmi);
        tour();
    });
    program
        .run_under(&mut hydra("2"))
        .assert_toured("hydra", &[2]);
}
