//! Compiles the two libraries that `gpucomm run --share-gpu` puts into the ranks.

use std::env;
use std::path::Path;

use anyhow::{Context, Result, ensure};

fn main() -> Result<()> {
    let out_dir = env::var_os("OUT_DIR").context("cargo did not set OUT_DIR")?;
    for name in ["share_gpu_preload", "share_gpu_plugin"] {
        let source = format!("src/launch/{name}.c");
        println!("cargo::rerun-if-changed={source}");
        let status = cc::Build::new()
            .debug(false)
            .try_get_compiler()?
            .to_command()
            .args(["-shared", "-fPIC", &source, "-o"])
            .arg(Path::new(&out_dir).join(name).with_extension("so"))
            .status()
            .context("cannot run the C compiler")?;
        ensure!(status.success(), "cannot compile {source}");
    }
    Ok(())
}
