//! `gpucomm job`.

use std::process::{Command, Output};

use serde_json::{Value, json};

fn job(variables: &[(&str, &str)], arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpucomm"));
    command
        .env_clear()
        .envs(variables.iter().copied())
        .arg("job")
        .args(arguments);
    command.output().unwrap()
}

#[test]
fn without_a_launcher_there_is_one_rank() {
    let expected = "launcher none, rank 0 of 1, local rank 0 of 1, root host unknown\n";
    assert_eq!(String::from_utf8_lossy(&job(&[], &[]).stdout), expected);
}

#[test]
fn json_has_null_for_what_the_variables_do_not_tell() {
    let output = job(
        &[
            ("RANK", "2"),
            ("WORLD_SIZE", "8"),
            ("MASTER_ADDR", "localhost"),
        ],
        &["--json"],
    );
    let expected = json!({
        "launcher": "env", "rank": 2, "size": 8,
        "local_rank": null, "local_size": null, "root_host": "localhost",
    });
    assert_eq!(
        serde_json::from_slice::<Value>(&output.stdout).unwrap(),
        expected
    );
}

#[test]
fn a_malformed_variable_is_named_with_status_2() {
    let output = job(&[("RANK", "two"), ("WORLD_SIZE", "8")], &["--json"]);
    assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0));
    assert!(String::from_utf8_lossy(&output.stderr).contains("RANK: \"two\""));
}

#[test]
fn no_command_panics_when_its_reader_has_gone() {
    for line in [
        "job",
        "compat --table",
        "bench all-reduce --json",
        "find no-such-library",
        "install gdrcopy",
    ] {
        let (_, closed) = std::io::pipe().unwrap();
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_gpucomm"));
        command
            .args(line.split(' '))
            .stderr(closed.try_clone().unwrap())
            .stdout(closed);
        assert!(
            matches!(command.status().unwrap().code(), Some(0..=2)),
            "{line}"
        );
    }
}
