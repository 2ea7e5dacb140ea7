//! `gpucomm run`, with shell scripts for ranks.

mod ending;
mod output;
mod share_gpu;

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

const GPUCOMM: &str = env!("CARGO_BIN_EXE_gpucomm");

/// `gpucomm run OPTIONS -- sh -c SCRIPT`, with any real GPUs hidden.
fn run(options: &str, script: &str) -> Command {
    let mut command = Command::new(GPUCOMM);
    command
        .arg("run")
        .args(options.split_whitespace())
        .args(["--", "sh", "-c", script]);
    command.env("CUDA_VISIBLE_DEVICES", "").stdin(Stdio::null());
    // The launcher keeps to `nohup`, under which the tests themselves may run.
    // SAFETY: `signal` may be called between a fork and an exec.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGHUP, libc::SIG_DFL);
            Ok(())
        })
    };
    command
}

/// The exit code, the sorted lines of standard output, and standard error.
fn finish(command: &mut Command) -> (i32, Vec<String>, String) {
    summarize(command.output().unwrap())
}

fn summarize(output: Output) -> (i32, Vec<String>, String) {
    let stdout = String::from_utf8(output.stdout).unwrap();
    let mut lines: Vec<_> = stdout.lines().map(String::from).collect();
    lines.sort();
    (
        output.status.code().unwrap(),
        lines,
        String::from_utf8(output.stderr).unwrap(),
    )
}

/// Starts a job and waits until it has printed `count` lines.
fn start(command: &mut Command, count: usize) -> (Child, Vec<String>) {
    let mut job = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = BufReader::new(job.stdout.as_mut().unwrap()).lines();
    let lines: Vec<_> = lines.take(count).map(Result::unwrap).collect();
    assert_eq!(lines.len(), count, "{:?}", job.wait_with_output());
    (job, lines)
}

fn signal(job: &Child, signal: Signal) {
    kill_process(Pid::from_child(job), signal).unwrap();
}

fn is_running(pid: &str) -> bool {
    assert!(pid.parse::<u32>().is_ok(), "{pid} is no process id");
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

fn is_empty(folder: &Path) -> bool {
    fs::read_dir(folder).unwrap().next().is_none()
}

#[track_caller]
fn eventually(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "it never came true");
        thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn each_rank_learns_its_place() {
    let (code, lines, _) = finish(&mut run("-n 3", "echo $GPUCOMM_RANK of $GPUCOMM_SIZE"));
    assert_eq!(code, 0);
    assert_eq!(lines, ["0 of 3", "1 of 3", "2 of 3"]);
}

#[test]
fn a_bad_number_of_ranks_is_refused() {
    for (ranks, advice) in [
        ("0", "at least 1 rank"),
        ("-1", "from 1 to"),
        ("two", "from 1 to"),
        ("1000000", "from 1 to"),
    ] {
        let (code, lines, errors) = finish(&mut run(&format!("-n {ranks}"), "echo started"));
        assert_eq!((code, lines.len()), (2, 0));
        assert!(errors.contains(advice), "{errors}");
    }
}

#[test]
fn a_program_that_cannot_start_is_named_with_the_cause() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("train"), "").unwrap();
    for (program, cause) in [
        ("no-such-program", "not found on PATH"),
        ("./missing", "no such file"),
        ("train", "write ./train"),
        ("./train", "chmod +x"),
    ] {
        let mut command = Command::new(GPUCOMM);
        let (code, _, errors) = finish(
            command
                .args(["run", "-n", "2", "--simulate", program])
                .current_dir(&folder),
        );
        assert_eq!(code, 2);
        assert!(
            errors.contains(&format!("`{program}`")) && errors.contains(cause),
            "{errors}"
        );
    }
}

#[test]
fn more_ranks_than_gpus_is_refused_before_any_starts() {
    let on_two_gpus = |ranks| {
        let mut command = run(
            "--simulate",
            &format!("'{GPUCOMM}' run -n {ranks} echo started"),
        );
        finish(command.env("CUDA_VISIBLE_DEVICES", "0,1"))
    };
    assert_eq!(on_two_gpus(2).1, ["started", "started"]);
    let (code, lines, errors) = on_two_gpus(3);
    assert_eq!((code, lines.len()), (2, 0));
    assert!(
        errors.contains("3 ranks need 3 GPUs, but only 2") && errors.contains("--share-gpu"),
        "{errors}"
    );
}

#[test]
fn a_failure_without_any_gpu_points_to_the_simulator() {
    let (_, _, errors) = finish(&mut run("-n 1", "exit 1"));
    assert!(
        errors.contains("no GPU is visible") && errors.contains("--simulate"),
        "{errors}"
    );
}

#[test]
fn the_simulator_is_announced_and_never_a_fallback() {
    let script = "echo ${GPUCOMM_SIMULATED:-no} ${GPUCOMM_RANK:-once}";
    let (_, lines, errors) = finish(&mut run("--simulate", script));
    assert_eq!(lines, ["1 once"]);
    assert!(errors.contains(gpucomm_simulator::NOTICE));
    assert_eq!(finish(&mut run("-n 1", script)).1, ["no 0"]);
}

#[test]
fn an_empty_tmpdir_counts_as_unset() {
    let folder = TempDir::new().unwrap();
    let mut command = run("-n 1 --simulate --keep-going", "ls -A; echo ran");
    let (code, lines, _) = finish(command.env("TMPDIR", "").current_dir(&folder));
    assert_eq!((code, lines), (0, vec!["ran".to_owned()]));
}

#[test]
fn the_launcher_raises_its_limit_on_descriptors_or_else_names_it() {
    let under = |limit| {
        let script = format!("ulimit {limit} 64; '{GPUCOMM}' run -n 100 echo started");
        finish(&mut run("", &script))
    };
    assert_eq!(under("-Sn").1, ["started"; 100]);
    let (code, lines, errors) = under("-n");
    assert_eq!((code, lines.len()), (2, 0));
    assert!(errors.contains("the hard limit is 64"), "{errors}");
}
