//! What cargo tells a build script, and what the script tells cargo.

use std::fmt::Display;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use gpucomm_locate::{ALLOW_INCOMPATIBLE, Component, Search, Version};

/// The variables, beside a library's own, whose change can change the choice. `PATH` is left out:
/// it differs between a shell and an editor, which would then undo each other's builds.
const SEARCH_VARIABLES: &[&str] = &[
    ALLOW_INCOMPATIBLE,
    "CMAKE_PREFIX_PATH",
    "CONDA_PREFIX",
    "CUDA_HOME",
    "CUDA_PATH",
    "GPUCOMM_PREFIX",
    "LD_LIBRARY_PATH",
    "NVHPC_ROOT",
    "PKG_CONFIG_PATH",
    "PYTHONPATH",
    "VIRTUAL_ENV",
];

/// A search for cargo's target, which also makes cargo run the build script again when a variable
/// that bears on `component` changes.
pub fn search(component: Component) -> Search {
    let own = ["HOME", "INCLUDE_DIR", "LIB_DIR"].map(|suffix| component.variable(suffix));
    own.iter()
        .map(String::as_str)
        .chain(component.foreign_variables())
        .chain(SEARCH_VARIABLES.iter().copied())
        .for_each(watch_variable);

    let mut search = Search::new();
    // A build script runs in its package's folder, but the user wrote paths from the shell's.
    if let Some(shell) = env::var_os("PWD") {
        search = search.working_dir(shell);
    }
    if let Ok(arch) = env::var("CARGO_CFG_TARGET_ARCH") {
        if arch != env::consts::ARCH {
            search = search.driver(None);
        }
        search = search.arch(arch);
    }
    search
}

/// The highest version feature that is on, such as `v2_28`.
pub(crate) fn minimum_version() -> Option<Version> {
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names
        .filter_map(|name| {
            name.strip_prefix("CARGO_FEATURE_V")?
                .replace('_', ".")
                .parse()
                .ok()
        })
        .max()
}

pub(crate) fn out_dir() -> Result<PathBuf> {
    env::var_os("OUT_DIR")
        .map(PathBuf::from)
        .context("OUT_DIR is not set: call this from a build script")
}

/// docs.rs turns every feature on, and has none of the libraries.
pub(crate) fn is_docs_rs() -> bool {
    watch_variable("DOCS_RS");
    env::var_os("DOCS_RS").is_some()
}

pub(crate) fn watch_variable(name: &str) {
    println!("cargo::rerun-if-env-changed={name}");
}

pub(crate) fn watch_file(path: &Path) {
    println!("cargo::rerun-if-changed={}", path.display());
}

pub(crate) fn warn(message: impl Display) {
    message
        .to_string()
        .lines()
        .for_each(|line| println!("cargo::warning={line}"));
}

/// Links the files of one `family` of libraries into `mirror`, adding the unversioned
/// name that the linker wants and wheels lack. `cargo run` and `cargo test` put such a folder on the
/// loader's path, so the plugins have to be there too.
pub(crate) fn mirror(lib_dir: &Path, family: &str, mirror: &Path) -> Result<()> {
    if mirror.exists() {
        fs::remove_dir_all(mirror)?;
    }
    fs::create_dir_all(mirror)?;
    for entry in fs::read_dir(lib_dir)? {
        let file = entry?.path();
        let Some(name) = file
            .file_name()
            .and_then(|name| name.to_str())
            .filter(|name| name.contains(family))
        else {
            continue;
        };
        let unversioned = name
            .find(".so.")
            .map_or(name, |at| &name[..at + ".so".len()]);
        for link in [name, unversioned].map(|name| mirror.join(name)) {
            if !link.is_symlink() {
                symlink(&file, &link)
                    .with_context(|| format!("cannot create {}", link.display()))?;
            }
        }
    }
    Ok(())
}

/// Makes this package's programs find the NVSHMEM that the `link` feature or a static library links,
/// with no `LD_LIBRARY_PATH`. Cargo lets only a package's own build script do that.
///
/// # Errors
///
/// If there is no usable NVSHMEM.
pub fn add_nvshmem_rpath() -> Result<()> {
    let nvshmem = search(Component::Nvshmem).find(Component::Nvshmem).chosen?;
    // `-Wl,` would split a folder's name at a comma.
    for argument in ["-rpath".as_ref(), nvshmem.lib_dir()] {
        println!("cargo::rustc-link-arg=-Xlinker");
        println!("cargo::rustc-link-arg={}", argument.display());
    }
    Ok(())
}
