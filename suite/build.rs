//! Compiles the kernels, where there is an nvcc.

use gpucomm_build::Kernel;

fn main() -> anyhow::Result<()> {
    let kernel = |path| Kernel::new(format!("{path}.cu")).optional();
    kernel("../examples/kernels/ring").compile()?;
    kernel("kernels/plain").nvshmem(false).compile()?;
    kernel("kernels/both").nccl(true).compile()?;
    kernel("kernels/idle").nvshmem(false).nccl(true).compile()?;
    let sum = kernel("../examples/kernels/device_all_reduce");
    sum.nvshmem(false).nccl(true).compile()?;
    if cfg!(feature = "launchers") {
        for name in ["first", "second"] {
            let library = kernel("kernels/launcher").name(name);
            library.define("LAUNCHER", name).compile_library()?;
        }
        gpucomm_build::add_nvshmem_rpath()?;
    }
    Ok(())
}
