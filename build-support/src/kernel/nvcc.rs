//! Running nvcc.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::{Kernel, Outcome};
use crate::DeviceToolchain;

/// Compiles and links `kernel` into the fatbin `output`.
pub(super) fn build(
    toolchain: &DeviceToolchain,
    kernel: &Kernel,
    output: &Path,
) -> Result<Outcome> {
    let architectures = match &kernel.architectures {
        Some(architectures) => architectures.clone(),
        None => {
            // Code for one architecture also runs on the later ones of its generation.
            let mut all = toolchain.architectures()?;
            all.dedup_by_key(|architecture| *architecture / 10);
            all
        }
    };
    let target = |sm| format!("--generate-code=arch=compute_{sm},code=sm_{sm}");
    let targets: Vec<String> = architectures.iter().map(target).collect();
    let relocatable = output.with_extension("rdc.fatbin");
    let rule = output.with_extension("d");

    let mut compile = Command::new(&toolchain.nvcc);
    compile
        .args(["--fatbin", "--relocatable-device-code=true", "--std=c++17"])
        .args(&targets);
    let threads = env::var("NUM_JOBS").unwrap_or("1".to_owned());
    compile.arg(format!("--threads={threads}"));
    compile.arg("-I").arg(&toolchain.include_dir);
    for dir in &toolchain.toolkit.include_dirs {
        compile.arg("-I").arg(dir);
    }
    compile.args(["-MD", "-MF"]).arg(&rule).args(&kernel.flags);
    compile.arg(&kernel.source).arg("-o").arg(&relocatable);
    let mut warnings = run(&mut compile, "compile", &kernel.source)?;

    let mut link = Command::new(&toolchain.nvcc);
    link.args(["--device-link", "--fatbin"]).args(&targets);
    if let Some(dir) = &toolchain.toolkit.lib_dir {
        link.arg("-L").arg(dir);
    }
    link.arg(&relocatable)
        .arg(&toolchain.device_archive)
        .arg("-o")
        .arg(output);
    warnings += &run(&mut link, "link", &kernel.source)?;

    let inputs = fs::read_to_string(&rule)
        .ok()
        .as_deref()
        .and_then(prerequisites);
    let inputs = inputs.context("nvcc did not list the files that it read")?;
    Ok(Outcome { inputs, warnings })
}

/// The files that a make rule depends on.
pub(super) fn prerequisites(rule: &str) -> Option<Vec<PathBuf>> {
    let (_target, list) = rule.split_once(": ")?;
    // Make splits words as a shell does, except that quotes mean nothing to it.
    let words = shlex::split(&list.replace('\'', r"\'").replace('"', r#"\""#))?;
    let files = words.into_iter().filter(|word| !word.is_empty());
    Some(files.map(PathBuf::from).collect())
}

/// Runs nvcc, and returns its warnings.
fn run(command: &mut Command, step: &str, source: &Path) -> Result<String> {
    let output = command
        .output()
        .with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let messages = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let source = source.display();
    ensure!(
        output.status.success(),
        "nvcc cannot {step} {source}:\n{messages}\nIt ran as {command:?}"
    );
    Ok(messages)
}
