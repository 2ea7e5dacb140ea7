//! Finds and tries a bootstrap plugin, because NVSHMEM crashes on one that it cannot load.

use std::path::Path;

use gpucomm_bootstrap::Launcher;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use nvshmem_sys::Library as Nvshmem;

use super::settings::Variables;
use crate::{Bootstrap, Error, Result, Version};

const REMEDY: &str = "Bootstrap::UniqueId works under every launcher";

/// The variables that make NVSHMEM use `bootstrap`, with a plugin that is known to load.
pub(crate) fn select(
    bootstrap: Bootstrap,
    launcher: Launcher,
    library: &Nvshmem,
    variables: &Variables,
) -> Result<Variables> {
    const PMI: &[&str] = &["PMI_FD", "PMI_PORT"];
    let (name, mode, dialect, signs): (_, _, _, &[&str]) = match bootstrap {
        Bootstrap::UniqueId => ("uid", None, None, &[]),
        Bootstrap::Pmi => ("pmi", Some("PMI"), Some("PMI"), PMI),
        Bootstrap::Pmi2 => ("pmi2", Some("PMI"), Some("PMI-2"), PMI),
        Bootstrap::Pmix => ("pmix", Some("PMI"), Some("PMIX"), &["PMIX_RANK"]),
        Bootstrap::Mpi => ("mpi", Some("MPI"), None, &[]),
    };
    let variable = match library.version() >= Version::new(2, 9, 0) {
        true => format!("NVSHMEM_BOOTSTRAP_{}_PLUGIN", name.to_uppercase()),
        false => "NVSHMEM_BOOTSTRAP_PLUGIN".to_owned(),
    };
    let folder = library.path().parent().unwrap_or(Path::new(""));
    let plugin = match variables.get(&variable) {
        Some(file) => locate(folder, &[file]),
        // The 3.1 wheel has only the versioned name, and asks only for the other.
        None => {
            let plain = format!("nvshmem_bootstrap_{name}.so");
            locate(
                folder,
                &[&format!("{plain}.{}", library.version().major), &plain],
            )
        }
    };

    let is_set = |name| std::env::var_os(name).is_some();
    if !signs.is_empty() && !signs.iter().any(is_set) {
        let problem = format!("the launcher has not set {}; {REMEDY}", signs.join(" or "));
        return Err(Error::Bootstrap { plugin, problem });
    }
    if bootstrap == Bootstrap::Pmi2 && launcher == Launcher::Hydra {
        let problem =
            "Hydra's PMI-2 fence does not wait for the other ranks, and NVSHMEM takes it \
                       for a barrier; use Bootstrap::Pmi"
                .into();
        return Err(Error::Bootstrap { plugin, problem });
    }
    if let Err(reason) = open(&plugin) {
        let problem = match bootstrap {
            Bootstrap::UniqueId => format!("{reason}; reinstall NVSHMEM, or correct {variable}"),
            _ => format!("{reason}; install what it needs, or correct {variable}. {REMEDY}"),
        };
        return Err(Error::Bootstrap { plugin, problem });
    }

    let choices = [
        ("NVSHMEM_BOOTSTRAP", mode),
        ("NVSHMEM_BOOTSTRAP_PMI", dialect),
    ];
    let choices = choices
        .into_iter()
        .filter_map(|(name, value)| Some((name.into(), value?.into())));
    Ok(choices.chain([(variable, plugin)]).collect())
}

/// The first of `files` that is in `folder`, or else the first, for the dynamic loader to find.
fn locate(folder: &Path, files: &[&String]) -> String {
    let found = files
        .iter()
        .map(|file| folder.join(file))
        .find(|path| path.is_file());
    found.map_or_else(
        || files[0].clone(),
        |path| path.to_string_lossy().into_owned(),
    )
}

/// Binds every symbol now: one that is missing would otherwise abort the process at its first use.
fn open(plugin: &str) -> Result<(), String> {
    // SAFETY: NVSHMEM is about to load this very file, and its initializers have no preconditions.
    match unsafe { Library::open(Some(plugin), RTLD_NOW | RTLD_LOCAL) } {
        Ok(library) => {
            // What it links, such as MPI, may not survive being unloaded.
            std::mem::forget(library);
            Ok(())
        }
        Err(error) => Err(std::error::Error::source(&error)
            .unwrap_or(&error)
            .to_string()),
    }
}
