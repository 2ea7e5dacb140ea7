//! Running a tool, unless what it would make is up to date.

use std::ffi::OsStr;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;
use std::{env, fs};

use anyhow::{Context, Result, bail};

use crate::architecture;

/// The variables that nvcc itself reads.
pub(super) const VARIABLES: [&str; 3] = ["NVCC_APPEND_FLAGS", "NVCC_CCBIN", "NVCC_PREPEND_FLAGS"];

/// What cargo is to be told.
#[derive(Debug, Default)]
pub(super) struct Outcome {
    pub inputs: Vec<PathBuf>,
    pub warnings: String,
    /// Each is the end of a `rustc-link-` instruction.
    pub links: Vec<String>,
}

impl Outcome {
    pub fn append(&mut self, other: Self) {
        self.inputs.extend(other.inputs);
        self.warnings += &other.warnings;
    }
}

/// Runs `command`, which writes `output`, unless it did so before and its `inputs` have not changed.
/// Those may be known only once it has run. The record of that is kept in the folder `work`.
pub(super) fn make(
    what: &str,
    command: &mut Command,
    (output, work): (&Path, &Path),
    inputs: impl Fn() -> Option<Vec<PathBuf>>,
) -> Result<Outcome> {
    let stamp = work
        .join(output.file_name().unwrap_or_default())
        .with_extension("stamp");
    let matters = |it: &&OsStr| !it.as_encoded_bytes().starts_with(b"--threads=");
    let arguments = Vec::from_iter(command.get_args().filter(matters));
    let recipe = format!("{arguments:?} {:?}\n", VARIABLES.map(env::var_os));
    let tool = PathBuf::from(command.get_program());
    let state = |inputs: &[PathBuf]| {
        let files = inputs.iter().map(AsRef::as_ref).chain([&*tool, output]);
        files.fold(recipe.clone(), |mut state, file: &Path| {
            let _ = writeln!(state, "{file:?} {:?}", modified(file));
            state
        })
    };
    let is_current =
        |inputs: &Vec<_>| fs::read_to_string(&stamp).is_ok_and(|it| it == state(inputs));
    if let Some(inputs) = inputs().filter(is_current) {
        return Ok(Outcome {
            inputs,
            ..Outcome::default()
        });
    }
    let start = Some(SystemTime::now());
    let warnings = run(what, command)?;
    let inputs = inputs().context("nvcc did not list the files that it read")?;
    // A file that was saved meanwhile may have been read before that.
    if inputs.iter().all(|input| modified(input) <= start) {
        fs::write(&stamp, state(&inputs))?;
    }
    Ok(Outcome {
        inputs,
        warnings,
        links: Vec::new(),
    })
}

fn modified(file: &Path) -> Option<SystemTime> {
    fs::metadata(file).and_then(|it| it.modified()).ok()
}

/// Runs a tool that is to do `what`, and returns all that it prints.
pub(super) fn run(what: &str, command: &mut Command) -> Result<String> {
    let tool = command.get_program().to_owned();
    let output = command.output();
    let output = output.with_context(|| format!("cannot run {tool:?} to {what}; install it"))?;
    let messages = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if !output.status.success() {
        let remedy = remedy(&tool, &messages).unwrap_or_default();
        bail!("cannot {what}: {remedy}\n{messages}\nThe command was {command:?}");
    }
    Ok(messages)
}

/// What to do about the failures of nvcc that are no fault of the source.
fn remedy(nvcc: &OsStr, messages: &str) -> Option<String> {
    let says = |text| messages.contains(text);
    let (nvcc, host) = (nvcc.display(), env::var("NVCC_CCBIN"));
    let host = host.as_deref().unwrap_or("gcc");
    let choose = "and name it with NVCC_PREPEND_FLAGS='-ccbin PATH'.";
    if says("unsupported GNU version") || says("unsupported clang version") {
        Some(format!(
            "{nvcc} does not support this release of its host compiler, {host} unless -ccbin names \
             another. Install one that it does support, {choose}"
        ))
    } else if says("host compiler properties") || says("cc1plus") && says("cannot execute") {
        Some(format!(
            "{nvcc} cannot run its host compiler for C++, {host} unless -ccbin names another. Install \
             g++ or clang++, {choose}"
        ))
    } else if says("Unsupported gpu architecture") {
        Some(format!(
            "{nvcc} lacks one of the architectures. Choose others with {} or `architectures`, or set \
             CUDA_HOME to a toolkit that has it.",
            architecture::VARIABLE
        ))
    } else {
        None
    }
}
