//! Invented programs on the simulator. They fill the machine, so no other test shares this binary.

use std::process::Command;

/// Whether all programs have passed, and the report.
fn invent(arguments: &[&str], fault: &str) -> (bool, String) {
    // The deadline leaves a loaded machine time to get every healthy rank as far as it can go.
    let output = Command::new(env!("CARGO_BIN_EXE_invent"))
        .args(["--simulate", "--jobs", "8", "--deadline", "6"])
        .args(arguments)
        .env("GPUCOMM_SIM_FAULT", fault)
        .output()
        .unwrap();
    let report = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.success(), report)
}

#[test]
fn the_first_seeds_pass() {
    let (has_passed, report) = invent(&["0..400"], "");
    let rest = Vec::from_iter(report.lines().filter(|it| !it.starts_with("ok:")));
    assert!(has_passed, "{}", rest.join("\n"));
    assert!(report.contains("400 passed"), "{report}");
}

#[test]
fn a_failing_seed_prints_a_program_that_can_be_run_again() {
    const UNPLANNED: &str = "cuDevicePrimaryCtxRetain@1=kill";
    let (has_passed, report) = invent(&["10"], UNPLANNED);
    assert!(
        !has_passed && report.contains("FAILED: seed 10"),
        "{report}"
    );

    let (_, rest) = report.split_once("a file with this program:\n").unwrap();
    let program = Vec::from_iter(rest.lines().take_while(|it| it.starts_with(' ')));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, program.join("\n")).unwrap();
    for (fault, passes) in [(UNPLANNED, false), ("", true)] {
        let (has_passed, report) = invent(&[file.path().to_str().unwrap()], fault);
        assert_eq!(has_passed, passes, "{report}");
    }
}
