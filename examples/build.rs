//! Compiles the kernels, where there is an nvcc.

use gpucomm_build::Kernel;

fn main() -> anyhow::Result<()> {
    let kernel = |name| Kernel::new(format!("kernels/{name}.cu")).optional();
    kernel("ring").compile()?;
    kernel("device_all_reduce")
        .nvshmem(false)
        .nccl(true)
        .compile()
}
