//! A static library with host launchers.
//!
//! NVSHMEM's device archive has host code that belongs to one device link. A program may hold several
//! such links, so each library gets a private copy: all is merged into one object, in which only the
//! symbols of the kernel's own files stay global.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::nvcc::{Form, Nvcc};
use super::step::{self, Outcome};
use crate::cargo;

pub(super) fn build(nvcc: &Nvcc<'_>) -> Result<Outcome> {
    let (tools, work, name) = (nvcc.tools, &nvcc.work, &nvcc.kernel.name);
    ensure!(
        name.chars()
            .all(|it| it.is_ascii_alphanumeric() || "_-.".contains(it)),
        "{name:?} cannot name a library; give the kernel another with `name`"
    );
    let runtime = tools.toolkit.lib_dir.as_ref().with_context(|| {
        let root = tools.toolkit.root.display();
        format!("the CUDA toolkit at {root} has no libcudart_static.a; install its runtime")
    })?;
    let shim = tools.nvshmem.as_ref().map(|_| {
        let text = format!("#define NAME \"{name}\"\n{}", include_str!("library.cu"));
        nvcc.own_source("gpucomm_library.cu", &text)
    });
    let (mut parts, mut outcome) = nvcc.compile(Form::Object, shim.transpose()?)?;
    let (own, linked) = (nvcc.kernel.sources.len(), work.join("linked.o"));
    outcome.append(nvcc.link(Form::Object, &parts, &linked)?);

    parts.push(linked);
    parts.extend(nvcc.kernel.link_files());
    parts.extend(tools.nvshmem.iter().map(|it| it.device_archive.clone()));
    parts.extend(Some(runtime.join("libcudadevrt.a")).filter(|it| it.is_file()));
    archive(&parts, own, work, name)?;

    outcome.links = vec![
        format!("search=native={}", work.display()),
        format!("search=native={}", runtime.display()),
        format!("lib=static={name}"),
    ];
    let nvshmem = (tools.nvshmem.iter()).map(|it| (&it.nvshmem, "nvshmem", "nvshmem_host"));
    let nccl = tools.nccl.iter().map(|(nccl, _)| (nccl, "nccl", "nccl"));
    for (install, family, library) in nvshmem.chain(nccl) {
        let mirror = work.join(family);
        cargo::mirror(install.lib_dir(), family, &mirror)?;
        let search = format!("search=native={}", mirror.display());
        outcome.links.extend([search, format!("lib={library}")]);
    }
    (outcome.links).extend(["lib=static=cudart_static", "lib=stdc++"].map(String::from));
    Ok(outcome)
}

/// Merges `parts` into `libNAME.a`, which exports what the first `own` of them define.
fn archive(parts: &[PathBuf], own: usize, work: &Path, name: &str) -> Result<()> {
    let [merged, exports, renames] = ["merged.o", "exports", "renames"].map(|it| work.join(it));
    let what = format!("make the library {name}");
    let run = |command: &mut Command| step::run(&what, command);
    let symbols = |objects: &[PathBuf], kinds: &[char]| {
        let options = ["--extern-only", "--defined-only", "--portability"];
        let listed = run(tool("nm").args(options).args(objects))?;
        let lines = listed.lines().filter_map(|line| line.split_once(' '));
        let wanted = lines.filter(|(_, kind)| kind.starts_with(kinds));
        anyhow::Ok(Vec::from_iter(wanted.map(|(symbol, _)| symbol.to_owned())))
    };
    let options = ["--relocatable", "--force-group-allocation", "-o"];
    run(tool("ld").args(options).arg(&merged).args(parts))?;

    // The others are weak copies of what headers define, or nvcc's own.
    let mut strong = symbols(&parts[..own], &['T', 'D', 'B', 'R'])?;
    strong.retain(|symbol| !symbol.starts_with("__"));
    // objcopy takes an empty list for none.
    fs::write(&exports, strong.join("\n") + "\n_\n")?;
    // GCC's unique symbols cannot be made local.
    let unique = symbols(std::slice::from_ref(&merged), &['u'])?;
    let lines = unique
        .iter()
        .map(|symbol| format!("{symbol} {symbol}.{name}\n"));
    fs::write(&renames, String::from_iter(lines))?;
    let mut objcopy = tool("objcopy");
    objcopy.arg("--keep-global-symbols").arg(exports);
    run(objcopy.arg("--redefine-syms").arg(renames).arg(&merged))?;

    let library = work.join(format!("lib{name}.a"));
    run(tool("ar").arg("crsD").args([library, merged])).map(drop)
}

/// One of the binutils, for cargo's target.
fn tool(name: &str) -> Command {
    let target = std::env::var("CARGO_CFG_TARGET_ARCH").ok();
    match target.filter(|arch| arch != std::env::consts::ARCH) {
        Some(arch) => Command::new(format!("{arch}-linux-gnu-{name}")),
        None => Command::new(name),
    }
}
