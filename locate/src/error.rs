//! Why a library, or one of its functions, is not available.

use std::path::PathBuf;

use crate::{Component, Version};

/// Why a library, or one of its functions, is not available. Each message gives the remedy.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No copy of the library exists in any place that is searched.
    #[error("{component} was not found. {remedy}\nLooked in:{}", lines(tried))]
    #[non_exhaustive]
    NotFound {
        /// The library.
        component: Component,
        /// Every place that was searched.
        tried: Vec<String>,
        /// How to install it.
        remedy: String,
    },

    /// There is no CUDA compiler in any place that is searched.
    #[error(
        "nvcc was not found. Set CUDA_HOME to a CUDA toolkit, or run `pip install nvidia-cuda-nvcc \
         nvidia-nvvm nvidia-cuda-crt nvidia-cuda-runtime nvidia-cuda-cccl`.\nLooked in:{}",
        lines(tried)
    )]
    #[non_exhaustive]
    NoToolkit {
        /// Every place that was searched.
        tried: Vec<String>,
    },

    /// An explicit setting leads nowhere. That is never a reason to look elsewhere.
    #[error("{variable} is set to {}, but {problem}. Correct it, or unset it to search the usual places.", path.display())]
    #[non_exhaustive]
    BadSetting {
        /// The name of the environment variable.
        variable: String,
        /// Its value.
        path: PathBuf,
        /// What is missing there.
        problem: String,
    },

    /// A variable that turns something on or off has a value that means neither.
    #[error("{variable} is {value:?}, which is neither 1 nor 0. Correct it, or unset it.")]
    #[non_exhaustive]
    BadSwitch {
        /// The name of the environment variable.
        variable: &'static str,
        /// Its value.
        value: String,
    },

    /// The library is older than a version feature asks for.
    #[error(
        "this program needs {component} {needed:#} or newer, found {found} at {}. {}",
        path.display(),
        upgrade(*component)
    )]
    #[non_exhaustive]
    TooOld {
        /// The library.
        component: Component,
        /// The oldest release that would do.
        needed: Version,
        /// The release that was found.
        found: Version,
        /// Where it is.
        path: PathBuf,
    },

    /// The library is known not to work with this CUDA, driver or GPU.
    #[error("{component} at {} cannot be used: {reason}", path.display())]
    #[non_exhaustive]
    Incompatible {
        /// The library.
        component: Component,
        /// Where it is.
        path: PathBuf,
        /// What does not fit, and what would.
        reason: String,
    },

    /// The dynamic loader refused the file, or the file is some other library.
    #[error("{component} at {} cannot be loaded: {reason}. Reinstall it, or set {} to another copy.", path.display(), component.variable("HOME"))]
    #[non_exhaustive]
    Open {
        /// The library.
        component: Component,
        /// The file.
        path: PathBuf,
        /// The loader's message.
        reason: String,
    },

    /// The only copy is the one that the build saw, and another user could have replaced it.
    #[error(
        "{component} at {} is not loaded, because another user can change {}. If you trust it, set {} to its folder.",
        path.display(),
        part.display(),
        component.variable("LIB_DIR")
    )]
    #[non_exhaustive]
    Exposed {
        /// The library.
        component: Component,
        /// The file that the build saw.
        path: PathBuf,
        /// The folder, link or file that another user can change.
        part: PathBuf,
    },

    /// The loaded library lacks a function or a capability.
    #[error(
        "{what} {}, loaded {loaded} from {}. {}",
        if loaded < needed { format!("needs {component} {needed:#}") } else { format!("is missing from this build of {component}") },
        path.display(),
        upgrade(*component)
    )]
    #[non_exhaustive]
    Unsupported {
        /// The library.
        component: Component,
        /// The name of the C function or of the capability.
        what: &'static str,
        /// The first release that has it.
        needed: Version,
        /// The release that is loaded.
        loaded: Version,
        /// Where that came from.
        path: PathBuf,
    },

    /// Device code was compiled against an NVSHMEM that the loaded host library cannot serve.
    #[error(
        "device code from NVSHMEM {device} cannot run with host library {host}, which must have the \
         same major version and a minor version no older. Rebuild against NVSHMEM {host}, or set \
         NVSHMEM_HOME to an install of {device}."
    )]
    #[non_exhaustive]
    DeviceCode {
        /// The release that the device code was compiled against.
        device: Version,
        /// The release of the host library.
        host: Version,
    },

    /// The text is not a version.
    #[error("{text:?} is not a version; write it like 2.18 or 2.18.3")]
    #[non_exhaustive]
    InvalidVersion {
        /// The text.
        text: String,
    },

    /// The name is not that of a library.
    #[error("{name:?} is not one of nccl, nvshmem and gdrcopy")]
    #[non_exhaustive]
    UnknownComponent {
        /// The name.
        name: String,
    },
}

fn lines(items: &[String]) -> String {
    items.iter().flat_map(|item| ["\n  ", item]).collect()
}

fn upgrade(component: Component) -> String {
    let home = component.variable("HOME");
    match component {
        Component::Gdrcopy => format!("Build a newer GDRCopy and set {home} to it."),
        _ => format!(
            "Run `gpucomm install {}`, or set {home} to a newer one.",
            component.id()
        ),
    }
}
