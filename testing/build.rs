//! Compiles the library that `gpucomm run --share-gpu` preloads under another launcher.

use std::env;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const SOURCE: &str = "src/launch/share_gpu_preload.c";

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let out_dir = env::var_os("OUT_DIR").context("cargo did not set OUT_DIR")?;
    let status = cc::Build::new()
        .debug(false)
        .try_get_compiler()?
        .to_command()
        .args(["-shared", "-fPIC", SOURCE, "-o"])
        .arg(Path::new(&out_dir).join("share_gpu_preload.so"))
        .status()
        .context("cannot run the C compiler")?;
    ensure!(status.success(), "cannot compile {SOURCE}");
    Ok(())
}
