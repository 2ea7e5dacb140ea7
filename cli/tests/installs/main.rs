//! `gpucomm find`, `compat` and `install`.

mod compat;
mod find;
mod install;

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

/// The command, with nothing of this process's environment.
fn gpucomm(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpucomm"));
    command.env_clear().args(arguments.split_whitespace());
    command
}

/// Runs `command`, checks its exit status, and returns all that it printed.
#[track_caller]
fn text(command: &mut Command, status: i32) -> String {
    let Output { stdout, stderr, .. } = expect(command, status);
    String::from_utf8([stdout, stderr].concat()).unwrap()
}

/// Like [`text`], and checks that each of `parts` was printed.
#[track_caller]
fn prints(command: &mut Command, status: i32, parts: &[&str]) -> String {
    let text = text(command, status);
    assert_mentions(&text, parts);
    text
}

#[track_caller]
fn json(command: &mut Command, status: i32) -> Value {
    serde_json::from_slice(&expect(command.arg("--json"), status).stdout).unwrap()
}

#[track_caller]
fn expect(command: &mut Command, status: i32) -> Output {
    let output = command.output().unwrap();
    assert_eq!(
        output.status.code(),
        Some(status),
        "{command:?}: {output:?}"
    );
    output
}

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    parts
        .iter()
        .for_each(|part| assert!(text.contains(part), "no {part:?} in: {text}"));
}

fn write(path: &Path, contents: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}
