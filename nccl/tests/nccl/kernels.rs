//! The PTX that the crate ships is what its source compiles to.

/// The simulator knows this module by its first line.
const HEADER: &str = "// Made from kernels.cu.\n.version 6.0\n.target sm_60\n";

#[test]
#[ignore = "needs the nvcc that scripts/test installs"]
fn the_ptx_matches_its_source() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/src/kernels");
    gpucomm_testing::ptx::assert_matches_source(folder, HEADER);
}
