//! The doctor on the machine that runs the tests, with libraries that the tests put in its way.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use gpucomm_simulator::Simulator;

use crate::software::nccl;
use crate::*;

fn doctor_with(variable: &str, value: impl AsRef<OsStr>) -> Report {
    Report::of(gpucomm().arg("doctor").env(variable, value))
}

fn compile(machine: &Machine, library: &str, source: &str) {
    machine.file(library, "").file("source.c", source);
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-o"])
        .args([machine.path(library), machine.path("source.c")]);
    assert!(cc.status().unwrap().success());
}

#[test]
fn both_copies_are_listed_with_the_winner() {
    let machine = Machine::empty();
    let library = |text: &str, code| {
        format!(
            "const char text[] = {text:?}; int ncclGetVersion(int *v) {{ *v = {code}; return 0; }}"
        )
    };
    let wheel = "venv/lib/python3.12/site-packages/nvidia/nccl/lib/libnccl.so.2";
    compile(
        &machine,
        "old/libnccl.so.2",
        &library(&nccl("2.16.2", "12.0"), 21602),
    );
    compile(&machine, wheel, &library(&nccl("2.20.5", "12.4"), 22005));
    let mut command = gpucomm();
    command
        .arg("doctor")
        .env("LD_LIBRARY_PATH", machine.path("old"))
        .env("VIRTUAL_ENV", machine.path("venv"));
    Report::of(&mut command).expect(
        "nccl",
        "pass",
        &[
            "2.16.2 for CUDA 12 loads, from LD_LIBRARY_PATH",
            "2.20.5 for CUDA 12 is not used",
        ],
    );
}

#[test]
fn a_library_that_crashes_or_exits_becomes_a_finding() {
    for (ending, detail) in [
        ("abort()", "killed by SIGABRT"),
        ("exit(0)", "ended the process"),
    ] {
        let machine = Machine::empty();
        compile(
            &machine,
            "libnccl.so.2",
            &format!(
                "#include <stdlib.h>\n__attribute__((constructor)) void start(void) {{ {ending}; }}"
            ),
        );
        let report = doctor_with("NCCL_LIB_DIR", machine.path(""));
        report.expect("nccl", "fail", &["does not load", detail]);
        assert_eq!(report.code, 1);
    }
}

#[test]
fn a_library_that_hangs_becomes_a_finding() {
    let machine = Machine::empty();
    compile(
        &machine,
        "libnccl.so.2",
        "#include <unistd.h>\n__attribute__((constructor)) void start(void) { pause(); }",
    );
    let report = Report::of(
        gpucomm()
            .arg("doctor")
            .env("NCCL_LIB_DIR", machine.path(""))
            .env("GPUCOMM_TIMEOUT", "0.5"),
    );
    report.expect("nccl", "fail", &["did not finish within 500ms"]);
}

#[test]
fn a_setting_that_leads_nowhere_fails() {
    let report = doctor_with("NVSHMEM_HOME", "/no/such/folder");
    report.expect(
        "nvshmem",
        "fail",
        &["NVSHMEM_HOME is set to /no/such/folder"],
    );
}

#[test]
fn faults_in_the_library_path_warn() {
    let machine = Machine::empty();
    let stubs = machine.file("stubs/libcuda.so", "").path("stubs");
    for (path, detail) in [
        (stubs.to_str().unwrap(), "in place of the driver"),
        ("/usr/lib:", "current folder"),
        ("lib", "relative"),
    ] {
        doctor_with("LD_LIBRARY_PATH", path).expect("ld-library-path", "warn", &[detail]);
    }
}

#[test]
fn colour_is_for_terminals_and_yields_to_no_color() {
    let has_colour = |variables: &[&str]| {
        let output = gpucomm()
            .arg("doctor")
            .envs(variables.iter().map(|name| (name, "1")))
            .output()
            .unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("Ready for"));
        output.stdout.contains(&0x1b)
    };
    assert!(!has_colour(&[]));
    assert!(has_colour(&["CLICOLOR_FORCE"]));
    assert!(!has_colour(&["CLICOLOR_FORCE", "NO_COLOR"]));
}

fn verify(variables: &[(&str, &str)]) -> Report {
    let simulator = Simulator::install().unwrap();
    Report::of(
        gpucomm()
            .args(["doctor", "--verify"])
            .envs(simulator.env())
            .envs(variables.iter().copied()),
    )
}

#[test]
fn verify_runs_both_libraries_on_two_gpus_or_shares_one() {
    for (devices, how) in [
        ("2", "on two simulated GPUs"),
        ("1", "sharing one simulated GPU"),
    ] {
        verify(&[("GPUCOMM_SIM_DEVICES", devices)])
            .expect("put", "pass", &[how])
            .expect("all-reduce", "pass", &[how]);
    }
}

#[test]
fn verify_reports_the_library_that_fails() {
    verify(&[("GPUCOMM_SIM_FAULT", "ncclAllReduce=2")])
        .expect("put", "pass", &[])
        .expect("all-reduce", "fail", &["ncclAllReduce"]);
}

#[test]
fn verify_without_a_gpu_passes_nothing() {
    verify(&[("CUDA_VISIBLE_DEVICES", "")])
        .expect("put", "unknown", &["no GPU"])
        .expect("all-reduce", "unknown", &["no GPU"]);
}

#[test]
#[ignore = "needs the wheels in GPUCOMM_TEST_WHEELS"]
fn real_wheels_load() {
    let wheels = std::env::var_os("GPUCOMM_TEST_WHEELS").unwrap();
    let home = |folder| Path::new(&wheels).join(folder);
    let newest = gpucomm_locate::Component::Nvshmem.releases().wheels[2];
    let (cuda, release) = newest["nvidia-nvshmem-cu".len()..].split_once('-').unwrap();
    let mut command = gpucomm();
    command
        .arg("doctor")
        .env("NCCL_HOME", home("nvidia-nccl-cu12-2.18.3/nvidia/nccl"))
        .env("NVSHMEM_HOME", home(newest).join("nvidia/nvshmem"));
    Report::of(&mut command)
        .expect(
            "nccl",
            "pass",
            &["2.18.3 for CUDA 12", "loads, from NCCL_HOME"],
        )
        .expect(
            "nvshmem",
            "pass",
            &[
                &format!("{release} for CUDA {cuda}"),
                "loads, from NVSHMEM_HOME",
            ],
        )
        .expect("nvshmem-build", "pass", &["ibrc transport"]);
}

#[test]
#[ignore = "needs Open MPI and Hydra"]
fn real_launchers_are_recognized() {
    let machine = Machine::empty();
    for (name, program) in [
        ("mpirun", "/usr/bin/mpirun.openmpi"),
        ("nvshmrun", "/usr/bin/mpiexec.hydra"),
    ] {
        std::os::unix::fs::symlink(program, machine.path(name)).unwrap();
    }
    let report = doctor_with("PATH", machine.path(""));
    report.expect(
        "launchers",
        "pass",
        &["mpirun: Open MPI ", "speaks PMIX", "nvshmrun: Hydra "],
    );
}
