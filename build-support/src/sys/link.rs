//! The `link` feature of `nvshmem-sys`.

use std::env;
use std::path::Path;

use anyhow::{Context, Result};

use crate::architecture::{self, Architecture};
use crate::{DeviceToolchain, cargo};

/// Compiles and device-links `shim`, and links what it needs.
pub(super) fn link(toolchain: &DeviceToolchain, shim: &Path) -> Result<()> {
    cargo::watch_file(shim);
    let libraries = cargo::out_dir()?.join("lib");
    cargo::mirror(toolchain.nvshmem.lib_dir(), "nvshmem", &libraries)?;

    let mut build = cc::Build::new();
    build
        .set_envs_snapshot(env::vars_os().chain([("NVCC".into(), toolchain.nvcc.clone().into())]))
        .cuda(true)
        .cudart("none")
        .debug(false)
        .warnings(false)
        .flag("-std=c++17")
        .includes(&toolchain.toolkit.include_dirs)
        .include(&toolchain.include_dir)
        .flag("-rdc=true")
        .flag(format!("-L{}", libraries.display()))
        .flag("-lnvshmem_device")
        .file(shim);
    let runtime = toolchain.toolkit.lib_dir.as_ref().with_context(|| {
        format!(
            "the CUDA toolkit at {} has no libcudart_static.a",
            toolchain.toolkit.root.display()
        )
    })?;
    build.flag(format!("-L{}", runtime.display()));
    let architectures = match architecture::requested()? {
        Some(architectures) => architectures,
        None => Vec::from_iter(
            toolchain
                .architectures()?
                .into_iter()
                .map(Architecture::from),
        ),
    };
    for arch in architectures {
        build.flag(arch.flag());
    }
    build
        .try_compile("gpucomm_nvshmem_shim")
        .context("nvcc could not build the NVSHMEM shim")?;

    let version = toolchain.version;
    println!("cargo::rustc-env=NVSHMEM_SYS_LINKED_VERSION={version}");
    println!("cargo::rustc-link-search=native={}", libraries.display());
    println!("cargo::rustc-link-search=native={}", runtime.display());
    for library in [
        "static=nvshmem_device",
        "nvshmem_host",
        "static=cudadevrt",
        "static=cudart_static",
    ] {
        println!("cargo::rustc-link-lib={library}");
    }
    // Before 3.0 the device archive calls the driver directly.
    if version.major < 3 {
        println!(
            "cargo::rustc-link-search=native={}/stubs",
            runtime.display()
        );
        println!("cargo::rustc-link-lib=cuda");
        println!("cargo::rustc-link-lib=nvidia-ml");
    }
    Ok(())
}
