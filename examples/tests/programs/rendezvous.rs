//! The `rendezvous` example under real launchers.

use std::process::Command;

fn assert_sums(launcher: &[&str], size: usize) {
    let mut command = Command::new("timeout");
    command
        .arg("60")
        .args(launcher)
        .arg(env!("CARGO_BIN_EXE_rendezvous"));
    let output = command.output().unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
    let mut lines: Vec<_> = str::from_utf8(&output.stdout).unwrap().lines().collect();
    lines.sort_unstable();
    let sum = size * (size + 1) / 2;
    let expected: Vec<_> = (0..size)
        .map(|rank| format!("rank {rank} of {size}: sum {sum}"))
        .collect();
    assert_eq!(lines, expected);
}

#[test]
fn it_runs_alone() {
    assert_sums(&[], 1);
}

#[test]
#[ignore = "needs mpich"]
fn it_runs_under_hydra() {
    for size in [1, 2, 4] {
        assert_sums(&["mpiexec.hydra", "-n", &size.to_string()], size);
    }
}

#[test]
#[ignore = "needs openmpi-bin"]
fn it_runs_under_open_mpi() {
    for size in [1, 2, 4] {
        let size_text = size.to_string();
        assert_sums(
            &[
                "mpirun.openmpi",
                "--allow-run-as-root",
                "--oversubscribe",
                "-np",
                &size_text,
            ],
            size,
        );
    }
}

#[test]
fn ranks_with_different_releases_of_nccl_are_refused_with_both_named() {
    let script = "GPUCOMM_SIM_NCCL=2.$((27 + GPUCOMM_RANK / 2)).7 all_reduce";
    let run = crate::run::simulate_command("-n 3 --grace 60", ["sh", "-c", script]);
    let refusal = "Error: rank 0 has loaded NCCL 2.27.7 and rank 2 NCCL 2.28.7";
    assert_eq!(run.stderr.matches(refusal).count(), 3, "{run:?}");
}
