//! Compiles the ring example's kernel, where there is an nvcc.

fn main() -> anyhow::Result<()> {
    gpucomm_build::Kernel::new("../examples/kernels/ring.cu")
        .optional()
        .compile()
}
